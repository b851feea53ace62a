# mypy: allow-untyped-calls
"""Publishing, on a connection without a lasting session."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Final

from paho.mqtt.client import Client
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from ackwire.broker import KEY_HEADER, Outgoing, Producer, PublishError
from ackwire_mqtt.connection import Connection
from ackwire_mqtt.options import MqttOptions
from ackwire_mqtt.properties import as_properties
from ackwire_mqtt.topics import check_topic

log = logging.getLogger("ackwire.mqtt")

_LARGEST_PACKET: Final = 268_435_455
_NO_SUBSCRIBERS: Final = 16
_MOST_UNSENT_BYTES: Final = 2**18
_MOST_UNCONFIRMED: Final = 1000
_MOST_UNCONFIRMED_AT_QOS_2: Final = 20
# Tracing adds these to every publish. They are not the user's data.
_TRACE_HEADERS: Final = frozenset({"traceparent", "tracestate"})


class MqttProducer(Producer):
    def __init__(self, connection: Connection, options: MqttOptions, replaying: bool) -> None:
        self._connection = connection
        self._options = options
        self._replaying = replaying
        self._unconfirmed: dict[int, int] = {}
        """Positions, by packet id."""
        self._refused: dict[int, PublishError] = {}
        self._warned = False
        limits = connection.limits
        assumed = _MOST_UNCONFIRMED_AT_QOS_2 if options.qos == 2 else _MOST_UNCONFIRMED
        self._window = min(getattr(limits, "ReceiveMaximum", assumed), _MOST_UNCONFIRMED)
        self._largest = getattr(limits, "MaximumPacketSize", _LARGEST_PACKET)
        self._unsupported = None
        if options.qos > getattr(limits, "MaximumQoS", 2):
            self._unsupported = f"the broker does not take QoS {options.qos}; lower options.qos"
        elif options.retain and not getattr(limits, "RetainAvailable", True):
            self._unsupported = "the broker does not retain messages"
        if options.qos:
            connection.client.on_publish = self._on_publish

    def send(self, messages: Sequence[Outgoing]) -> Mapping[int, PublishError]:
        connection, options, unconfirmed = self._connection, self._options, self._unconfirmed
        self._refused = refused = {}
        for position, message in enumerate(messages):
            try:
                properties = self._check(message)
            except ValueError as error:
                refused[position] = PublishError(str(error))
                continue
            sent = connection.client.publish(
                message.destination, message.body, options.qos, options.retain, properties
            )
            if options.qos:
                unconfirmed[sent.mid] = position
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

    def _check(self, message: Outgoing) -> Properties | None:
        """Raise `ValueError` for what the broker would answer by hanging up."""
        if self._unsupported:
            raise ValueError(self._unsupported)
        check_topic(message.destination)
        properties = None
        if headers := message.headers_with_key():
            if self._options.version == 5:
                properties = as_properties(headers)
            elif names := {name for name, _ in headers} - _TRACE_HEADERS:
                self._leave_out(names, copy=message.origin is not None)
        # With the most that the packet's type, lengths and id can add.
        size = 10 + len(message.destination.encode()) + len(message.body)
        if size + (len(properties.pack()) if properties else 0) > self._largest:
            raise ValueError(f"the message is over the broker's limit of {self._largest} bytes")
        return properties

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

    def _on_publish(self, _: Client, __: Any, packet_id: int, code: ReasonCode, ___: Any) -> None:
        position = self._unconfirmed.pop(packet_id)
        if code.is_failure:
            self._refused[position] = PublishError(f"the broker refused the message: {code}")
        elif self._replaying and code.value == _NO_SUBSCRIBERS:
            self._refused[position] = PublishError("no session subscribes to its topic any more")
