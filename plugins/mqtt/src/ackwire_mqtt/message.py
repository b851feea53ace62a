"""A delivery, from paho's message to the handler's."""

from collections.abc import Iterable, Mapping
from typing import Any

from ackwire.broker import Message
from ackwire_mqtt.properties import as_headers

Delivery = tuple[str, bytes, int, int, bool, bool, dict[str, Any]]
"""Topic, body, QoS, packet id, the retain and dup flags, and properties.

paho's own object takes several kilobytes, and cannot be written to a file.
"""


class MqttMessage(Message):
    __slots__ = ()
    raw: Delivery

    @property
    def source(self) -> str:
        return self.raw[0]

    @property
    def meta(self) -> Mapping[str, Any]:
        _, _, qos, packet_id, retain, _, _ = self.raw
        return {"qos": qos, "retain": retain, "packet_id": packet_id or None}

    def header_items(self) -> Iterable[tuple[str, Any]]:
        return as_headers(self.raw[6])
