"""The loop that owns a connection: it fetches, sends answers and renews leases.

It runs no user code, so heartbeats and leases go on however long a handler takes. A subscriber
runs it on a thread and connects again when it fails; a look at dead letters runs it once.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

from ackwire.engine import RetryChanges
from ackwire.errors import BrokerError, ConnectionLost
from ackwire.model.message import Message
from ackwire.model.retries import RetryState
from ackwire.model.stream import Acks
from ackwire.model.verbs import Action
from ackwire.plugin.broker import Broker
from ackwire.plugin.consumer import Consumer
from ackwire.plugin.forks import close_in_forks
from ackwire.plugin.optional import Depth
from ackwire.plugin.subscription import Subscription
from ackwire.runtime.dispatcher import Confirmation, Dispatcher
from ackwire.runtime.link import RuntimeLink
from ackwire.runtime.transactions import Transactions
from ackwire.runtime.withheld_answers import WithheldAnswers

CLOSING_SECONDS = 5.0
_BUSY_SECONDS = 0.002
"""While messages flow, answers gather for this long and go out together."""
_UNINTERRUPTIBLE_SECONDS = 0.01
_IDLE_SECONDS = 1.0

Sift = Callable[["Driver", Consumer, list[Message]], list[Message]]


class Retries(Protocol):
    """What a subscriber's driver does for waiting messages; see `runtime/retries.py`."""

    @property
    def expecting(self) -> bool: ...

    def look(self, consumer: Consumer, now: float) -> None: ...

    def apply(self, changes: RetryChanges, consumer: Consumer | None) -> None: ...

    def note_action(
        self, consumer: Consumer, action: Action, messages: Sequence[Message]
    ) -> None: ...

    def confirm(self, consumer: Consumer, messages: Sequence[Message], timeout: float) -> None: ...

    def recall(
        self, consumer: Consumer, arrived: Sequence[Message]
    ) -> dict[Message, RetryState]: ...


@dataclass(frozen=True)
class DriverSettings:
    broker: Broker[Any]
    subscription: Subscription
    max_lease: float
    waits_for_acks: bool = False
    """Whether a worker usually waits for the driver to send its ack."""


class Driver:
    """Other threads read its public attributes, each of which is only ever replaced whole."""

    def __init__(
        self,
        settings: DriverSettings,
        dispatcher: Dispatcher,
        link: RuntimeLink,
        near_limit: Sift | None = None,
        transactions: Transactions | None = None,
        retries: Retries | None = None,
    ) -> None:
        """With a delivery limit, `near_limit` gets each fetch and returns what to admit."""
        self.consumer: Consumer | None = None
        """While it is connected."""
        self.in_session = False
        """From connecting until the connection is closed."""
        self.was_ready = False
        """Whether it has ever been subscribed."""
        self.turned_at = time.monotonic()
        self.depth = Depth()
        self.sampled_at: float | None = None
        """When `depth` was read, on this connection."""
        self.watch_depth = threading.Event()
        self._sample_once = threading.Event()
        self.link = link
        self._settings = settings
        self._dispatcher = dispatcher
        self._near_limit = near_limit
        self._transactions = transactions
        self._retries = retries
        self._closing = threading.Event()
        self._withheld = WithheldAnswers()
        self._renew_at = 0.0
        link.send_answers = self._send_while_draining

    def end_session(self) -> None:
        """From any thread: send the last answers, give back the rest, and disconnect."""
        self._closing.set()
        self.link.doorbell.ring()

    def sample_depth(self) -> None:
        """From any thread: read the depth once, as soon as the last reading is old enough."""
        self._sample_once.set()
        if (consumer := self.consumer) and self._depth_is_old(consumer, time.monotonic()):
            self.link.doorbell.ring()

    def _depth_is_old(self, consumer: Consumer, now: float) -> bool:
        return (
            sampled_at := self.sampled_at
        ) is None or now - sampled_at >= consumer.depth_interval

    def run_session(self, on_connected: Callable[[], None] = lambda: None) -> None:
        """Connect, and go round until `end_session`. After an error, all that was held is lost."""
        settings, dispatcher, link = self._settings, self._dispatcher, self.link
        consumer, link.lost_a_stream = None, False
        try:
            consumer = settings.broker.consumer(settings.subscription, link)
            close_in_forks(consumer)
            self.in_session = True
            with dispatcher.changing() as (engine, now):
                engine.open_intake(consumer.longest_delay, now, consumer.delays_freely)
            self.turned_at, self.consumer = now, consumer
            on_connected()
            self._go_round(consumer)
            self._commit_if_due(consumer, at_once=True)
            with dispatcher.changing() as (engine, _):
                engine.release_the_rest()
            self.send_answers(consumer)
            self._outlast_fetches(consumer)
            consumer.confirm((), CLOSING_SECONDS)
        finally:
            self.consumer, self.depth, self.sampled_at = None, Depth(), None
            self._disconnect(consumer)

    def _outlast_fetches(self, consumer: Consumer) -> None:
        """A fetch that nobody waited for would keep what it takes from all, for a whole lease."""
        while consumer.fetcher and (left := consumer.fetcher.seconds_left):
            self.link.doorbell.clear()
            timeout = min(left, _IDLE_SECONDS)
            self.turned_at = now = time.monotonic()
            if consumer.lease:
                timeout = min(timeout, self._renew_leases(consumer, consumer.lease, now))
            self._admit(consumer, consumer.poll(0, timeout))
            self.send_answers(consumer)
        self._withheld.send_due(consumer, math.inf)

    def _disconnect(self, consumer: Consumer | None) -> None:
        if consumer is not None:
            with contextlib.suppress(BrokerError, OSError):  # Only its fetches may have failed.
                self._withheld.send_acks(consumer, math.inf)
        self.link.report_unsent(self._withheld.drop())
        with self._dispatcher.reading() as engine:
            streams = engine.streams
        self.link.retire(streams)
        self.collect_offline()
        if self._transactions:
            self._transactions.forget_session()
        _fail(self._dispatcher.take_confirmations())
        try:
            if consumer is not None:
                with contextlib.suppress(BrokerError, OSError):
                    consumer.close()
        finally:
            self.in_session = False
            with self._dispatcher.changing() as (engine, now):
                engine.close_intake(now)

    def collect_offline(self) -> None:
        """Without a connection: let go of what needs no ack, and save what waits for a retry."""
        due, confirmations, _ = self._dispatcher.collect(may_sleep=True)
        _fail(confirmations)
        if due.retries and self._retries:
            self._retries.apply(due.retries, None)

    def _go_round(self, consumer: Consumer) -> None:
        dispatcher, link = self._dispatcher, self.link
        arrived: list[Message] = []
        fetching = intake_open = True
        while True:
            link.doorbell.clear()
            closing = self._closing.is_set()
            if fetching and dispatcher.stopping:
                fetching = False
                self._admit(consumer, consumer.stop())
            if intake_open and not (fetching or self._may_fetch_an_only_copy(consumer)):
                intake_open = False
                with dispatcher.changing() as (engine, now):
                    engine.close_intake(now)
            if closing:
                return
            gathers = self._commit_if_due(consumer)
            gathers = gathers or bool(arrived and not consumer.awaits_answers)
            may_sleep = self.send_answers(consumer, may_sleep=not gathers)
            self.turned_at = now = time.monotonic()
            timeout = _IDLE_SECONDS if may_sleep else _BUSY_SECONDS
            if may_sleep and self._transactions:  # A call may have ended just before that.
                timeout = min(timeout, self._transactions.due_in(consumer))
            if consumer.lease:
                timeout = min(timeout, self._renew_leases(consumer, consumer.lease, now))
            if consumer.ack_batch > 1:
                timeout = min(timeout, max(self._withheld.next_due - now, 0.0))
            is_watched = self.watch_depth.is_set() or self._sample_once.is_set()
            if is_watched and self._depth_is_old(consumer, now):
                self._sample_once.clear()
                self.depth, self.sampled_at = consumer.depth(), now
            if self._retries and fetching and consumer.ready:
                self._retries.look(consumer, now)
            self.was_ready = self.was_ready or consumer.ready
            arrived = self._poll(consumer, timeout, now)
            if link.lost_a_stream:
                link.admit([message for message in arrived if message.stream.live])
                raise ConnectionLost("a message was taken from us, and no later ack may pass it")
            self._admit(consumer, arrived)

    def _may_fetch_an_only_copy(self, consumer: Consumer) -> bool:
        """Such a message cannot be given back, so the workers have to wait for it."""
        if not (consumer.fetcher and consumer.fetcher.seconds_left):
            return False
        with self._dispatcher.reading() as engine:
            return any(stream.acks is Acks.NONE for stream in engine.streams)

    def _admit(self, consumer: Consumer, arrived: list[Message]) -> None:
        if arrived and consumer.delivery_limit and self._near_limit:
            arrived = self._near_limit(self, consumer, arrived)
        retries = self._retries
        self.link.admit(arrived, retries.recall(consumer, arrived) if retries and arrived else None)

    def _poll(self, consumer: Consumer, timeout: float, now: float) -> list[Message]:
        has_copies = self._retries and self._retries.expecting
        with self._dispatcher.reading() as engine:
            if not consumer.ready or consumer.expecting or (has_copies and engine.room):
                engine.last_work = now
            room, held, has_work = engine.room, engine.held, engine.may_have_work
            has_surplus = engine.prefetch.has_surplus
        if has_surplus and consumer.releases_at_once:
            self.link.release_surplus(self.link.window - 1)
        if consumer.interruptible:
            return consumer.poll(room, timeout)
        # This poll will not hear the doorbell. So either the wait is ours, or it is short.
        waits_for_acks = self._settings.waits_for_acks
        if not room or (has_work and waits_for_acks):
            self.link.doorbell.wait(min(timeout, _IDLE_SECONDS / 10))
            return consumer.poll(room, 0.0)
        if not held:
            return consumer.poll(room, _IDLE_SECONDS / 4)
        short = _BUSY_SECONDS if waits_for_acks else min(timeout, _UNINTERRUPTIBLE_SECONDS)
        return consumer.poll(room, short)

    def send_answers(self, consumer: Consumer, *, may_sleep: bool = False) -> bool:
        """Returns whether the next poll may wait long, because an answer will ring the doorbell."""
        due, confirmations, may_sleep = self._dispatcher.collect(may_sleep=may_sleep)
        withheld, stopping, now = self._withheld, self._dispatcher.stopping, time.monotonic()
        try:
            if due.retries and self._retries:
                self._retries.apply(due.retries, consumer)
            for action, messages in due.actions.items():
                if self._retries:
                    self._retries.note_action(consumer, action, messages)
                withheld.apply(consumer, action, messages, stopping)
            for messages, contiguous in due.acks:
                withheld.ack(consumer, messages, contiguous, now)
            withheld.send_due(consumer, math.inf if stopping or confirmations else now)
            for messages in due.early:
                consumer.finished_early(messages)
            if due.renewals:
                consumer.renew(due.renewals)
            if confirmations:
                self._confirm(consumer, confirmations)
        except Exception:
            batches = [*due.actions.values(), *(acked for acked, _ in due.acks), withheld.drop()]
            self.link.report_unsent(list(dict.fromkeys(chain.from_iterable(batches))))
            raise
        finally:
            _fail(confirmations)
        return may_sleep

    def _commit_if_due(self, consumer: Consumer, *, at_once: bool = False) -> bool:
        """Returns whether calls are gathering for the next transaction."""
        if not self._transactions:
            return False
        if seconds := self._transactions.due_in(consumer, at_once=at_once):
            return seconds <= consumer.commit_interval
        self._transactions.commit(consumer, self.send_answers)
        return False

    def _send_while_draining(self) -> bool:
        if consumer := self.consumer:
            self._commit_if_due(consumer, at_once=True)
            self.send_answers(consumer)
            self._withheld.send_acks(consumer, math.inf)
        return consumer is not None and not self._closing.is_set()

    def _confirm(self, consumer: Consumer, confirmations: Sequence[Confirmation]) -> None:
        messages = [message for one in confirmations for message in one.messages]
        failure, timeout = None, min(max(one.timeout for one in confirmations), 3600.0)
        try:
            if self._retries:
                self._retries.confirm(consumer, messages, timeout)
            else:
                consumer.confirm(messages, timeout)
        except BrokerError as error:
            if type(error) is not BrokerError:
                raise
            failure = error
        with self._dispatcher.reading() as engine:
            lost = [engine.any_lost(one.messages) for one in confirmations]
        for one, is_lost in zip(confirmations, lost, strict=True):
            if failure or is_lost:
                one.future.set_exception(failure or BrokerError("it is no longer ours"))
            else:
                one.future.set_result(None)

    def _renew_leases(self, consumer: Consumer, lease: float, now: float) -> float:
        """If it is time. Returns the seconds until it is time again."""
        if now >= self._renew_at:
            longest = self._settings.max_lease
            with self._dispatcher.reading() as engine:
                kept, overdue = engine.leases(longest, now)
            if overdue:
                self.link.lose(overdue)
                reason = f"held for over max_lease ({longest:g} s): {len(overdue)} will be"
                self.link.report(BrokerError(f"{reason} delivered again"), overdue[0])
            if kept := [
                message for message in kept + self._withheld.releases if message.stream.live
            ]:
                consumer.renew(kept)
            self._renew_at = now + lease / 3
        return self._renew_at - now


def _fail(confirmations: Iterable[Confirmation]) -> None:
    for confirmation in confirmations:
        if not confirmation.future.done():
            confirmation.future.set_exception(ConnectionLost("the connection was lost"))
