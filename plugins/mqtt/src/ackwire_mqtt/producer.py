"""Publishing, on a connection without a lasting session."""

import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Final

from ackwire.broker import KEY_HEADER, Outgoing, Producer, PublishError
from ackwire_mqtt import properties
from ackwire_mqtt.backlog import Packet
from ackwire_mqtt.connection import Connection
from ackwire_mqtt.options import MqttOptions
from ackwire_mqtt.topics import check_topic
from ackwire_mqtt.wire import PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL, sized, write_length

log = logging.getLogger("ackwire.mqtt")

_LARGEST_PACKET: Final = 2**28 - 1
_LARGEST_PREAMBLE: Final = 5
_MOST_UNSENT_BYTES: Final = 2**18
_MOST_UNCONFIRMED: Final = 1000
_MOST_UNCONFIRMED_AT_QOS_2: Final = 20
_NO_SUBSCRIBERS: Final = 0x10
_FIRST_FAILURE: Final = 0x80
_REASONS: Final = {
    _NO_SUBSCRIBERS: "no session subscribes to its topic",
    0x87: "not authorized",
    0x90: "the topic is invalid",
    0x95: "it is too large",
    0x97: "a quota is exceeded",
    0x99: "the body is not in its declared format",
}
# Tracing adds these to every publish. They are not the user's data.
_TRACE_HEADERS: Final = frozenset({"traceparent", "tracestate"})


class MqttProducer(Producer):
    def __init__(self, connection: Connection, options: MqttOptions, replaying: bool) -> None:
        self._connection = connection
        self._options = options
        self._replaying = replaying
        self._first_byte = PUBLISH | options.qos << 1 | options.retain
        self._unconfirmed: dict[bytes, int] = {}
        """Positions, by packet id."""
        self._refused: dict[int, PublishError] = {}
        self._warned = False
        limits = connection.limits
        assumed = _MOST_UNCONFIRMED_AT_QOS_2 if options.qos == 2 else _MOST_UNCONFIRMED
        self._window = min(getattr(limits, "ReceiveMaximum", assumed), _MOST_UNCONFIRMED)
        self._packet_ids = cycle([n.to_bytes(2) for n in range(1, 2 * _MOST_UNCONFIRMED)])
        self._largest = min(getattr(limits, "MaximumPacketSize", 2**32), _LARGEST_PACKET)
        self._unsupported = None
        if options.qos > getattr(limits, "MaximumQoS", 2):
            self._unsupported = f"the broker does not take QoS {options.qos}; lower options.qos"
        elif options.retain and not getattr(limits, "RetainAvailable", True):
            self._unsupported = "the broker does not retain messages"
        connection.wire.kinds = {PUBACK, PUBREC, PUBCOMP}
        connection.wire.deliver = self._on_answers

    def send(self, messages: Sequence[Outgoing]) -> Mapping[int, PublishError]:
        connection, options, unconfirmed = self._connection, self._options, self._unconfirmed
        unsent = connection.wire.unsent
        self._refused = refused = {}
        for position, message in enumerate(messages):
            packet_id = self._free_id() if options.qos else b""
            try:
                unsent += self._head(message, packet_id)
            except ValueError as error:
                refused[position] = PublishError(str(error))
                continue
            unsent += message.body
            if packet_id:
                unconfirmed[packet_id] = position
            if not self._has_room():
                connection.expect(self._has_room, options.timeout)
        # Nothing answers QoS 0, but the answer to a ping shows that the broker has read it.
        confirmed = (lambda: not unconfirmed) if options.qos else connection.ping()
        connection.expect(confirmed, options.timeout)
        return refused

    def keep_alive(self) -> None:
        self._connection.read()
        self._connection.keep_alive()

    def close(self) -> None:
        self._connection.close()

    def _has_room(self) -> bool:
        unsent = len(self._connection.wire.unsent)
        return len(self._unconfirmed) < self._window and unsent < _MOST_UNSENT_BYTES

    def _free_id(self) -> bytes:
        while (packet_id := next(self._packet_ids)) in self._unconfirmed:
            pass
        return packet_id

    def _head(self, message: Outgoing, packet_id: bytes) -> bytes:
        """All before the body. Raise `ValueError` where the broker would answer by hanging up."""
        if self._unsupported:
            raise ValueError(self._unsupported)
        head = _packed_topic(message.destination) + packet_id
        headers = message.headers_with_key()
        if self._options.version == 5:
            packed = properties.pack(headers) if headers else b""
            head += write_length(len(packed)) + packed
        elif headers and (names := {name for name, _ in headers} - _TRACE_HEADERS):
            self._leave_out(names, copy=message.origin is not None)
        size = len(head) + len(message.body)
        if size + _LARGEST_PREAMBLE > self._largest:
            raise ValueError(f"the message is over the broker's limit of {self._largest} bytes")
        return b"%c%b%b" % (self._first_byte, write_length(size), head)

    def _leave_out(self, names: set[str], copy: bool) -> None:
        if self._options.drop_headers or (copy and self._warned):
            return
        shown = ", ".join("the key" if name == KEY_HEADER else repr(name) for name in sorted(names))
        problem = f"MQTT 3.1.1 has no key or headers, so it cannot carry {shown}"
        remedy = "use options.version = 5, or set options.drop_headers = true"
        if not copy:
            raise ValueError(f"{problem}; {remedy}")
        self._warned = True
        log.warning("%s: only bodies are forwarded; %s", problem, remedy)

    def _on_answers(self, packets: list[Packet], size: int) -> None:
        for kind, data in packets:
            packet_id, code = data[:2], data[2] if len(data) > 2 else 0
            if packet_id not in self._unconfirmed:
                continue
            # A dead letter is deleted once it is replayed, so someone must have got it.
            if code >= _FIRST_FAILURE or (code == _NO_SUBSCRIBERS and self._replaying):
                reason = _REASONS.get(code, f"reason code {code}")
                error = PublishError(f"the broker did not take the message: {reason}")
                self._refused[self._unconfirmed[packet_id]] = error
            if kind == PUBREC and code < _FIRST_FAILURE:
                self._connection.wire.unsent += b"%c\x02%b" % (PUBREL, packet_id)
            else:
                del self._unconfirmed[packet_id]


@lru_cache(256)
def _packed_topic(topic: str) -> bytes:
    check_topic(topic)
    return sized(topic.encode())
