"""A delivery, read from its PUBLISH packet as far as someone asks."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from ackwire.broker import Message
from ackwire_mqtt.properties import unpack

# The low bits of a PUBLISH packet's first byte.
RETAIN: Final = 1
QOS: Final = 6
DUP: Final = 8


class MqttMessage(Message):
    __slots__ = ()
    raw: tuple[int, bytes, bytes, bytes]
    """The packet's first byte, topic, packet id and properties."""

    @property
    def source(self) -> str:
        return self.raw[1].decode(errors="replace")

    @property
    def meta(self) -> Mapping[str, Any]:
        flags, _, packet_id, _ = self.raw
        return {
            "qos": (flags & QOS) >> 1,
            "retain": bool(flags & RETAIN),
            "packet_id": int.from_bytes(packet_id) or None,
        }

    def header_items(self) -> Iterable[tuple[str, Any]]:
        return unpack(self.raw[3])
