# mypy: allow-untyped-calls
"""A subscription on a persistent session.

Memory is bounded by not reading the socket, never by the broker's window: some brokers overshoot
a window, and all drop what does not fit behind a small one.
"""

import contextlib
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, Final

from paho.mqtt.client import Client
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from ackwire import Permanent
from ackwire.broker import Acks, BrokerError, BrokerRefused, Consumer, Link, Message
from ackwire_mqtt.backlog import Packet
from ackwire_mqtt.connection import Connection
from ackwire_mqtt.message import DUP, QOS, RETAIN, MqttMessage
from ackwire_mqtt.options import MOST_IN_FLIGHT, MqttOptions
from ackwire_mqtt.properties import SUBSCRIPTION_ID
from ackwire_mqtt.session import Filters, Session
from ackwire_mqtt.topics import LONGEST, SHARE, filters_matching, unshared
from ackwire_mqtt.wire import PUBACK, PUBREC, read_length, write_length

# By a packet's QoS bits: how its answer starts. After a PUBREC, paho finishes the exchange.
_ANSWERS: Final = {2: bytes([PUBACK, 2]), 4: bytes([PUBREC, 2])}
_RETAIN_HANDLING: Final = {"always": 0, "once": 1, "never": 2}
_BLOCKED_WRITE_SECONDS: Final = 0.005
_STOP_SECONDS: Final = 2.0
_QUIET_SECONDS: Final = 0.5
_SWEEP_BYTES: Final = 2**17


class MqttConsumer(Consumer):
    def __init__(
        self, connection: Connection, options: MqttOptions, session: Session, group: str, link: Link
    ) -> None:
        self._connection = connection
        self._backlog = connection.backlog
        self._options = options
        self._session = session
        self._link = link
        self._acked = link.open_stream(Acks.IN_ORDER, window=options.in_flight)
        self._loose = link.open_stream(Acks.NONE)
        self._unacked = 0
        self._active_at = time.monotonic()
        self._subscribed = False
        self._failure: BrokerError | None = None

        self._mark = b""
        self._wanted = lru_cache(4096)(self._matches_a_source)
        self._sources = Filters(session.filters)
        self._swept: set[bytes] = set()
        self._connected_at = time.monotonic()
        self._prefixes = {"", f"{SHARE}{group}/"}
        self._prefixes |= {name.removesuffix(unshared(name)) for name in session.filters}

        self._recording = options.version == 3 and options.retained == "once"
        if self._recording and not connection.resumed:
            session.served = []
        self._served = Filters(session.served if self._recording else ())
        self._subscribe()
        if session.seen and not connection.resumed and options.session_expiry != 0:
            lost = f"the broker has lost the session {session.client_id!r} and all that it held"
            link.report(BrokerError(lost))
        session.seen = True

    def poll(self, room: int, timeout: float) -> list[Message]:
        if not self._failure:
            try:
                self._exchange(room, timeout)
            except BrokerError as error:
                self._failure = error
        if self._failure:
            if last := self._empty_the_backlog():
                return self._messages(last)
            raise self._failure
        if room and self._backlog:
            return self._messages(self._backlog.take(room))
        if self._recording and time.monotonic() - self._active_at > _QUIET_SECONDS:
            self._record_if_drained()
        return []

    def ack(self, messages: Sequence[Message], contiguous: bool) -> None:
        answers = [_ANSWERS[message.raw[0] & QOS] + message.raw[2] for message in messages]
        self._connection.wire.unsent += b"".join(answers)
        self._unacked -= len(messages)
        self._active_at = time.monotonic()
        # In a new session, live messages come behind all the retained ones.
        if self._recording and not (self._connection.resumed or messages[-1].raw[0] & RETAIN):
            self._record()

    def confirm(self, messages: Sequence[Message], timeout: float) -> None:
        try:
            self._connection.expect(self._connection.ping(), timeout)
        except BrokerError as error:
            if not self._backlog:
                raise
            # The next `poll` fails, once it has handed over what cannot come again.
            self._failure = error
            raise BrokerError(str(error)) from error
        if self._recording:
            self._record_if_drained()

    def stop(self) -> list[Message]:
        """Return the QoS 0 messages that the broker has sent so far. It keeps the others."""
        loose = self._empty_the_backlog()
        wire = self._connection.wire
        wire.deliver = lambda packets, size: loose.extend(self._sift(packets))
        with contextlib.suppress(BrokerError):
            self._connection.expect(self._connection.ping(), _STOP_SECONDS)
        wire.deliver = lambda packets, size: self._sift(packets)
        return self._messages(loose)

    def close(self) -> None:
        self._connection.close()

    def _exchange(self, room: int, timeout: float) -> None:
        connection, wire = self._connection, self._connection.wire
        listening = not self._backlog.full or wire.broken is not None
        timeout = min(timeout, connection.keep_alive(listening))
        if (room and self._backlog) or (listening and connection.read()):
            return
        if wire.unsent:
            timeout = min(timeout, _BLOCKED_WRITE_SECONDS)
        if not listening:
            self._link.doorbell.wait(timeout)
        elif self._link.doorbell.wait(timeout, wire):
            connection.read()

    def _sift(self, packets: list[Packet]) -> list[Packet]:
        """Keep those at QoS 0, and leave the others unacknowledged."""
        loose = [packet for packet in packets if not packet[0] & QOS]
        self._unacked += len(packets) - len(loose)
        return loose

    def _empty_the_backlog(self) -> list[Packet]:
        loose = []
        while self._backlog:
            loose += self._sift(self._backlog.take(MOST_IN_FLIGHT))
        return loose

    def _subscribe(self) -> None:
        """A resumed session subscribes too: its filters may not be today's."""
        connection, options, session = self._connection, self._options, self._session
        client = connection.client
        client.on_subscribe = self._on_subscribe
        if options.version == 3:
            client.subscribe([(name, int(options.qos)) for name in session.filters])
        else:
            properties = Properties(PacketTypes.SUBSCRIBE)
            if getattr(connection.limits, "SubscriptionIdentifierAvailable", True):
                properties.SubscriptionIdentifier = session.subscription_id
                self._mark = bytes([SUBSCRIPTION_ID]) + write_length(session.subscription_id)
            how = SubscribeOptions(options.qos, retainHandling=_RETAIN_HANDLING[options.retained])
            client.subscribe([(name, how) for name in session.filters], properties=properties)
        if connection.resumed:
            # Left from before sharing began, these would bring each replica every message.
            self._unsubscribe([unshared(name) for name in session.filters])
        # The answer comes behind a resumed session's backlog. If that is long, `poll` gets it.
        connection.expect(lambda: self._subscribed or self._backlog.full, options.timeout)
        if self._failure:
            raise self._failure

    def _on_subscribe(
        self, _: Client, __: Any, ___: int, codes: list[ReasonCode], ____: Any
    ) -> None:
        self._subscribed = True
        self._active_at = time.monotonic()
        for name, code in zip(self._session.filters, codes, strict=False):
            if code.is_failure:
                reason = code if self._options.version == 5 else "3.1.1 gives no reason"
                self._failure = BrokerRefused(f"the subscription to {name!r} was refused: {reason}")
            elif code.value == 0 and self._options.qos:
                self._failure = BrokerRefused(
                    f"the broker grants only QoS 0 for {name!r}, at which messages can be lost; "
                    "set options.qos = 0 to accept that"
                )

    def _messages(self, packets: list[Packet]) -> list[Message]:
        messages: list[Message] = []
        acked, loose, mark, resumed = self._acked, self._loose, self._mark, self._connection.resumed
        version_5 = self._options.version == 5
        properties = b""
        for flags, data in packets:
            at = 2 + (data[0] << 8 | data[1])
            topic = data[2:at]
            if flags & QOS:
                stream, packet_id = acked, data[at : at + 2]
                at += 2
                self._unacked += 1
            else:
                stream, packet_id = loose, b""
            if version_5:
                length, start = data[at], at + 1
                if length > 127:
                    length, start = read_length(data, at)
                at = start + length
                properties = data[start:at]
            raw = (flags, topic, packet_id, properties)
            message = MqttMessage(data[at:], raw, stream, flags & DUP != 0)
            messages.append(message)
            if resumed and not (mark in properties if mark else self._wanted(topic)):
                self._from_an_earlier_run(message)
            elif flags & RETAIN and not version_5 and self._is_repeat(message):
                self._link.dismiss(message)
        return messages

    # Sources that changed between runs.

    def _matches_a_source(self, topic: bytes) -> bool:
        return topic.decode(errors="replace") in self._sources

    def _from_an_earlier_run(self, message: MqttMessage) -> None:
        """MQTT cannot list a session's filters, so unsubscribe all that could have brought it."""
        topic = message.raw[1]
        if topic not in self._swept and self._may_sweep():
            self._swept.add(topic)
            names = islice(filters_matching(message.source), _SWEEP_BYTES // (len(topic) + 100))
            self._unsubscribe([prefix + name for name in names for prefix in self._prefixes])
        if not self._wanted(topic):
            reason = f"the session held this from {message.source!r}, which no source matches now"
            self._link.dismiss(message, Permanent(reason))

    def _may_sweep(self) -> bool:
        """A backlog may have any number of topics. A filter that is missed shows itself again."""
        return len(self._swept) < min(100 + 10 * (time.monotonic() - self._connected_at), 10_000)

    def _unsubscribe(self, names: list[str]) -> None:
        for name in names:
            if name not in self._session.filters and len(name.encode()) <= LONGEST:
                self._connection.client.unsubscribe(name)

    # Retained messages on 3.1.1, which sends them again for each SUBSCRIBE.

    def _is_repeat(self, message: Message) -> bool:
        if self._options.retained == "never":
            return True
        return not message.redelivered and message.source in self._served

    def _record_if_drained(self) -> None:
        if self._subscribed and not self._unacked and not self._backlog:
            self._record()

    def _record(self) -> None:
        self._recording = False
        self._session.served = self._session.filters
