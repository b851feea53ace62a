"""Messages on 3.1.1, by way of paho."""

from collections.abc import Iterable, Mapping
from typing import Any

from paho.mqtt.client import Client, MQTTMessage

from ackwire_mqtt.traffic import Traffic
from ackwire_mqtt.wire import Wire


class Version3(Traffic):
    def __init__(self, client: Client, wire: Wire, qos: int) -> None:
        super().__init__(client, wire)
        self._qos = qos
        client.on_message = self._on_message
        client.max_inflight_messages = 0  # The producer keeps its own window.
        if qos:
            client.on_publish = lambda _, __, packet_id, *___: self.on_answer(packet_id, None)

    def take_in(self) -> None:
        client, wire = self._client, self._wire
        # With manual acks paho never answers a PUBREL from an earlier connection, which then keeps
        # its place in the window for good. So at QoS 2 they are on only for a QoS 1 message.
        manual = self._qos < 2
        while wire.position < len(wire.received):
            client.manual_ack_set(manual)
            self._let_paho_read()

    def ack(self, packet_ids: Iterable[int]) -> None:
        client = self._client
        client.manual_ack_set(True)  # Or `ack` would send nothing.
        # With this callback set, paho queues packets in place of writing each at once.
        client.on_socket_register_write = lambda *_: None
        for packet_id in packet_ids:
            client.ack(packet_id, 1)
        client.on_socket_register_write = None
        client.loop_write()

    def publish(
        self, topic: str, body: bytes, qos: int, retain: bool, properties: Mapping[str, Any]
    ) -> int:
        return self._client.publish(topic, body, qos, retain).mid

    def _on_message(self, client: Client, _: Any, got: MQTTMessage) -> None:
        client.manual_ack_set(got.qos == 1)
        body = bytes(got.payload)
        self.arrived.append((got.topic, body, got.qos, got.mid, got.retain, got.dup, (), ()))
