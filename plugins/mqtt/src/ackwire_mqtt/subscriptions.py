# mypy: allow-untyped-calls
"""Makes a session deliver today's sources, each message once, whatever it subscribed to before.

MQTT cannot list a session's filters. On version 5 each filter gets a subscription id, which marks
its messages; on 3.1.1 there is only the topic to go by.
"""

import contextlib
import json
import time
import zlib
from functools import lru_cache
from itertools import cycle, islice
from typing import Any, Final

from paho.mqtt.client import Client
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from ackwire import Permanent
from ackwire.broker import BrokerRefused, Link
from ackwire_mqtt.connection import Connection
from ackwire_mqtt.message import RETAIN, MqttMessage
from ackwire_mqtt.options import MqttOptions
from ackwire_mqtt.properties import SUBSCRIPTION_ID
from ackwire_mqtt.session import Session
from ackwire_mqtt.topics import SHARE, Filters, check_filter, filters_matching, unshared
from ackwire_mqtt.wire import write_length

_RETAIN_HANDLING: Final = {"always": 0, "once": 1, "never": 2}
_SWEEP_BYTES: Final = 2**17


class Subscriptions:
    def __init__(
        self, connection: Connection, options: MqttOptions, session: Session, link: Link
    ) -> None:
        self.refusal: BrokerRefused | None = None
        self.unanswered: dict[int | None, list[str]] = {}
        """Filters, by the packet id of their SUBSCRIBE."""
        self._connection = connection
        self._options = options
        self._filters = session.filters
        self._link = link
        self._mark = b""
        """How these filters' subscription ids start, in a message's properties."""
        self._may_overlap = len(session.filters) > 1
        self._latest: object = None
        self._latest_ids: set[bytes] = set()
        sources = Filters(session.filters)
        self._wanted = lru_cache(4096)(lambda topic: topic.decode(errors="replace") in sources)
        self._served = Filters(session.served)
        prefixes = {name.removesuffix(unshared(name)) for name in session.filters}
        self._prefixes = prefixes | {"", f"{SHARE}{session.group}/"}
        self._swept: set[bytes] = set()
        self._since = time.monotonic()

    def subscribe(self) -> None:
        connection, options = self._connection, self._options
        connection.client.on_subscribe = self._on_answer
        if options.version == 3:
            # In one packet, so that all the retained messages come before the live ones.
            _, packet_id = connection.client.subscribe(
                [(n, int(options.qos)) for n in self._filters]
            )
            self.unanswered[packet_id] = self._filters
        else:
            self._subscribe_with_ids()
        if connection.resumed:
            # Left from before sharing began, these would bring each replica every message.
            self._unsubscribe([unshared(name) for name in self._filters])

    def screen(self, message: MqttMessage) -> None:
        """Dismiss it if it is not for the handler."""
        flags, topic, _, properties = message.raw
        if self._mark and self._mark in properties:
            if self._may_overlap and self._is_copy(message):
                self._link.dismiss(message)
        elif flags & RETAIN and self._options.version == 3 and self._is_repeat(message):
            self._link.dismiss(message)
        elif self._connection.resumed:
            wanted = self._wanted(topic)
            if self._mark or not wanted:
                self._sweep(message)
            if not wanted:
                reason = f"the session held this from {message.source!r}, which is no source now"
                self._link.dismiss(message, Permanent(reason))

    def _subscribe_with_ids(self) -> None:
        """An id's first two bytes stand for the set of filters, and its last two for the filter."""
        connection, options = self._connection, self._options
        how = SubscribeOptions(options.qos, retainHandling=_RETAIN_HANDLING[options.retained])
        common = zlib.crc32(json.dumps(self._filters).encode()) % 2**14
        for number, name in zip(cycle(range(2**7, 2**14)), self._filters):
            properties = Properties(PacketTypes.SUBSCRIBE)
            if getattr(connection.limits, "SubscriptionIdentifierAvailable", True):
                properties.SubscriptionIdentifier = subscription_id = number << 14 | common
                self._mark = bytes([SUBSCRIPTION_ID]) + write_length(subscription_id)[:2]
            _, packet_id = connection.client.subscribe(name, options=how, properties=properties)
            self.unanswered[packet_id] = [name]

    def _is_copy(self, message: MqttMessage) -> bool:
        """Whether it is the message before it again, by way of another filter."""
        before, _, after = message.raw[3].partition(self._mark)
        content, filter_id = (message.raw[1], message.body, before, after[2:]), after[:2]
        if content == self._latest and filter_id not in self._latest_ids:
            self._latest_ids.add(filter_id)
            return True
        self._latest, self._latest_ids = content, {filter_id}
        return False

    def _is_repeat(self, message: MqttMessage) -> bool:
        """3.1.1 sends the retained messages again for each SUBSCRIBE."""
        if self._options.retained == "never":
            return True
        return not message.redelivered and message.source in self._served

    def _sweep(self, message: MqttMessage) -> None:
        """Unsubscribe every filter of an earlier run that could have brought it."""
        topic = message.raw[1]
        if topic in self._swept:
            return
        # A backlog may have any number of topics. A filter that is missed shows itself again.
        if len(self._swept) < min(100 + 10 * (time.monotonic() - self._since), 10_000):
            self._swept.add(topic)
            names = islice(filters_matching(message.source), _SWEEP_BYTES // (len(topic) + 100))
            self._unsubscribe([prefix + name for name in names for prefix in self._prefixes])

    def _unsubscribe(self, names: list[str]) -> None:
        for name in set(names).difference(self._filters):
            with contextlib.suppress(ValueError):
                check_filter(name)
                self._connection.client.unsubscribe(name)

    def _on_answer(
        self, _: Client, __: Any, packet_id: int, codes: list[ReasonCode], ___: Any
    ) -> None:
        for name, code in zip(self.unanswered.pop(packet_id, ()), codes, strict=False):
            if code.is_failure:
                reason = code if self._options.version == 5 else "3.1.1 gives no reason"
                self.refusal = BrokerRefused(f"the subscription to {name!r} was refused: {reason}")
            elif code.value == 0 and self._options.qos:
                self.refusal = BrokerRefused(
                    f"the broker grants only QoS 0 for {name!r}, at which messages can be lost; "
                    "set options.qos = 0 to accept that"
                )
