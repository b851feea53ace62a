"""A publisher's connection. It opens on first use, and again when it is lost."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from ackwire.errors import ConnectionLost, HungUp, PublishError, as_broker_error
from ackwire.model.outgoing import Outgoing
from ackwire.plugin.broker import Broker
from ackwire.plugin.forks import close_in_forks
from ackwire.plugin.optional import Begun
from ackwire.plugin.producer import Producer
from ackwire.publishing.keywords import refusal_of
from ackwire.publishing.outcomes import Failures

# A socket with nothing else in it takes this much at once.
_SMALL_BYTES = 2**14
# No broker's size limit is lower.
_NEVER_TOO_LARGE = 2**10
_HANG_UPS_OF_AN_OUTAGE = 10


def _start_over() -> Failures:
    raise ConnectionLost("a publish was broken off")


_BROKEN_OFF = Begun(_start_over)
"""Is `begun` while an event loop is inside the producer. If that raises, the loop must not wait
for a disconnect, so this makes the next `send` disconnect and start over."""


class ProducerConnection:
    """For one thread at a time. Only `begin` and `confirmed` never wait."""

    def __init__(self, broker: Broker[Any], creates: bool) -> None:
        self.begun: Begun | None = None
        """The publish that `begin` started. Until `confirmed` or `send` ends it, no other may."""
        self._broker = broker
        self._creates = creates
        self._created: set[str] = set()
        self._producer: Producer | None = None
        self._fitting_bytes = _NEVER_TOO_LARGE
        """A size that the broker is known to take."""

    def send(self, messages: Sequence[Outgoing]) -> Failures:
        with_extras = [message for message in messages if message.keywords or message.properties]
        if any(message.keywords for message in with_extras):
            refusals = (refusal_of(message, self._broker) for message in messages)
            if refused := {at: error for at, error in enumerate(refusals) if error}:
                places = [at for at in range(len(messages)) if at not in refused]
                failures = self.send([messages[at] for at in places]) if places else {}
                return refused | {places[at]: error for at, error in failures.items()}
        if with_extras:
            messages = [*map(self._fitted, messages)]
        try:
            return self._send(messages)
        except HungUp:
            return self._send_singly(messages)

    def _fitted(self, message: Outgoing) -> Outgoing:
        return message.for_broker(self._broker.native_properties) if message.properties else message

    def _send_singly(self, messages: Sequence[Outgoing]) -> Failures:
        """Tell the messages that the broker hangs up on from a broker that hangs up on all.

        One is refused if the broker answers another between two hang-ups on it. Where there is no
        other, it must be larger than what the broker has taken so far.
        """
        outcomes: dict[int, PublishError | HungUp | None] = {}
        answered: Outgoing | None = None
        unexplained: list[HungUp] = []
        for at, message in enumerate(messages):
            outcome = self._try_alone(message)
            if isinstance(outcome, HungUp):
                outcome = self._try_alone(message)  # At once, so that one mishap keeps the order.
            outcomes[at] = outcome
            if not isinstance(outcome, HungUp):
                answered, unexplained = message, []
            elif len(message.body) <= self._fitting_bytes:
                unexplained.append(outcome)
                if len(unexplained) >= _HANG_UPS_OF_AN_OUTAGE:
                    raise outcome
        if unexplained:
            if answered is None:
                raise unexplained[-1]
            self._send([answered])  # One repeat, where giving up would repeat them all.
        failures = {}
        for at, outcome in outcomes.items():
            if isinstance(outcome, HungUp):
                outcome = self._last_try(messages[at])
            if outcome:
                failures[at] = outcome
        return failures

    def _try_alone(self, message: Outgoing) -> PublishError | HungUp | None:
        try:
            return self._send([message]).get(0)
        except HungUp as error:
            return error

    def _last_try(self, message: Outgoing) -> PublishError | None:
        outcome = self._try_alone(message)
        if not isinstance(outcome, HungUp):
            return outcome
        self._send(())  # Raises if the broker is gone.
        size = len(message.body)
        return PublishError(f"the broker hangs up on this message of {size} bytes: {outcome}")

    def _connect(self) -> Producer:
        close_in_forks(producer := self._broker.producer())
        return producer

    def _send(self, messages: Sequence[Outgoing]) -> Failures:
        while True:
            was_open, begun, self.begun = self._producer is not None, self.begun, None
            try:
                producer = self._producer = self._producer or self._connect()
                if self._creates:
                    for destination in {one.destination for one in messages} - self._created:
                        producer.create(destination)
                        self._created.add(destination)
                if not messages:
                    return {}
                if failures := begun.finish() if begun else producer.send(messages):
                    self._created.clear()  # It may have been deleted since.
                elif (size := len(messages[0].body)) > self._fitting_bytes:
                    self._fitting_bytes = size
                return failures
            except BaseException as raised:
                self.disconnect()
                if not isinstance(raised, Exception):
                    raise
                error = as_broker_error(raised, self._broker.url)
                # A connection that died while idle only shows now, so a new one gets one try.
                if not (was_open and isinstance(error, ConnectionLost)):
                    raise error from error.__cause__

    def begin(self, message: Outgoing) -> int | None:
        """Start to send a small message without waiting, if the producer can.

        Returns a descriptor that becomes readable when the broker answers. The caller closes it.
        """
        if self._producer is None or self._creates or message.keywords or not _is_small(message):
            return None
        self.begun = _BROKEN_OFF
        with contextlib.suppress(Exception):
            self.begun = begun = self._producer.begin(self._fitted(message))
            if begun and begun.descriptor is not None:
                # Another thread may close the original while it is watched.
                return os.dup(begun.descriptor)
        return None

    def confirmed(self) -> bool:
        """Whether the broker has confirmed the begun message. If not, `send` must finish it."""
        begun, self.begun = self.begun or _BROKEN_OFF, _BROKEN_OFF
        with contextlib.suppress(Exception):
            self.begun = None if begun.confirmed() else begun
        return self.begun is None

    def keep_alive(self) -> None:
        try:
            if self._producer:
                self._producer.keep_alive()
        except Exception:
            self.disconnect()  # The next publish connects again, or says why not.

    def disconnect(self) -> None:
        producer, self._producer = self._producer, None
        self._created.clear()
        if producer is not None:
            with contextlib.suppress(Exception):
                producer.close()


def _is_small(message: Outgoing) -> bool:
    extras = (message.destination, message.key, message.headers, message.properties)
    return len(message.body) + len(repr(extras)) <= _SMALL_BYTES
