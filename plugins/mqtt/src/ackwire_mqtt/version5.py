"""Messages on version 5, by way of the mqtt5 codec.

paho is several times slower at it, the more so with each property. It also hangs up on U+FEFF
in a header, which MQTT allows, and takes a refusal at QoS 2 for a success.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Final

import mqtt5
from mqtt5 import PubAckPacket, PubCompPacket, PublishPacket, PubRecPacket, PubRelPacket, QoS
from paho.mqtt.client import Client
from paho.mqtt.packettypes import PacketTypes

from ackwire_mqtt.message import Delivery
from ackwire_mqtt.properties import as_headers
from ackwire_mqtt.traffic import Traffic
from ackwire_mqtt.wire import Wire

FIRST_REFUSAL: Final = 0x80
"""Reason codes from here on are failures."""
_LEVELS: Final = (QoS.AT_MOST_ONCE, QoS.AT_LEAST_ONCE, QoS.EXACTLY_ONCE)
_FIRST_BYTES: Final = frozenset(range(PacketTypes.PUBLISH << 4, PacketTypes.SUBSCRIBE << 4))
"""Of PUBLISH and the four packets that answer it."""
# paho numbers its own few requests from 1.
_FIRST_ID: Final = 2**15


class Version5(Traffic):
    def __init__(self, client: Client, wire: Wire) -> None:
        super().__init__(client, wire)
        self._published = 0
        self._unreleased: dict[int, Delivery] = {}
        self._paho_is_reading = True
        """Until its CONNACK has come, and while a packet of its own is unfinished."""

    def take_in(self) -> None:
        wire = self._wire
        while wire.position < len(wire.received):
            if self._paho_is_reading or wire.received[wire.position] not in _FIRST_BYTES:
                self._let_paho_read()
                self._paho_is_reading = wire.missing > 0
                continue
            try:
                self._read_a_run()
            except IndexError:
                return  # The end of what has arrived, maybe in the middle of a packet.
            except BaseException as error:
                # mqtt5 panics on text that is not UTF-8, with a class that cannot be imported.
                if type(error).__name__ == "PanicException":
                    raise ValueError("it has text that is not UTF-8") from error
                raise

    def _read_a_run(self) -> None:
        wire, arrived = self._wire, self.arrived
        with memoryview(wire.received) as received:
            while received[wire.position] in _FIRST_BYTES:
                packet, size = mqtt5.read(received[wire.position :])
                wire.position += size
                if not isinstance(packet, PublishPacket):
                    self._on_reply(packet)
                    continue
                qos, packet_id = int(packet.qos), packet.packet_id or 0
                delivery = (
                    packet.topic,
                    packet.payload,
                    qos,
                    packet_id,
                    packet.retain,
                    packet.duplicate,
                    as_headers(packet),
                    packet.subscription_ids,
                )
                if qos < 2:
                    arrived.append(delivery)
                else:
                    self._unreleased[packet_id] = delivery
                    wire.send(PubRecPacket(packet_id).write())

    def _on_reply(self, packet: Any) -> None:
        packet_id, code = packet.packet_id, packet.reason_code
        if isinstance(packet, PubRelPacket):
            if delivery := self._unreleased.pop(packet_id, None):
                self.arrived.append(delivery)
            self._wire.send(PubCompPacket(packet_id).write())
        elif isinstance(packet, PubRecPacket) and code.value < FIRST_REFUSAL:
            self._wire.send(PubRelPacket(packet_id).write())
        else:
            self.on_answer(packet_id, code if code.value else None)

    def ack(self, packet_ids: Iterable[int]) -> None:
        self._wire.send(b"".join(map(PubAckPacket.write, map(PubAckPacket, packet_ids))))

    def publish(
        self, topic: str, body: bytes, qos: int, retain: bool, properties: Mapping[str, Any]
    ) -> int:
        self._published += 1
        packet_id = _FIRST_ID + self._published % _FIRST_ID
        packet = PublishPacket(
            topic,
            body,
            qos=_LEVELS[qos],
            retain=retain,
            packet_id=packet_id if qos else None,
            **properties,
        )
        self._wire.send(packet.write())
        return packet_id
