"""Carries out what the engine decides about waiting messages, so that they outlive the process.

A held message's attempts and due time go into `state_dir`, and to a broker that can keep them. They
are recalled when it is delivered again. This is also where the engine's clock meets the wall clock.
"""

import math
import time
from collections.abc import Mapping, Sequence

from ackwire.config.plan import Plan
from ackwire.engine import RetryChanges
from ackwire.errors import describe
from ackwire.model.delivery import Responder
from ackwire.model.message import Message
from ackwire.model.retries import RetryState
from ackwire.model.verbs import Action, Effect
from ackwire.plugin.consumer import Consumer
from ackwire.plugin.optional import Depth
from ackwire.runtime.delivery_counts import DeliveryCounts
from ackwire.runtime.dispatcher import Dispatcher
from ackwire.runtime.hooks import Hooks
from ackwire.runtime.parking.format import Returned
from ackwire.runtime.parking.tiers import Tiers
from ackwire.runtime.retry_file import RetryFile

_RETURNING_SECONDS = 600.0
"""After a start or its due time, a broker has delivered a waiting message again within this."""


def _wall_clock_lead() -> float:
    return time.time() - time.monotonic()


def _by_wall_clock(states: Mapping[Message, RetryState]) -> dict[Message, RetryState]:
    lead = _wall_clock_lead()
    return {message: state.shifted(lead) for message, state in states.items()}


class Retries:
    def __init__(
        self,
        plan: Plan,
        dispatcher: Dispatcher,
        hooks: Hooks,
        responder: Responder[Message],
        process_number: int,
    ) -> None:
        self._dispatcher = dispatcher
        self._hooks = hooks
        self._began = time.time()
        self._responder = responder
        self._process_number = process_number
        folder, group, schedule = plan.state_dir, plan.subscription.group, plan.waiting.settings
        self._hands_back = schedule.hands_back
        self._deliveries = DeliveryCounts(folder, plan.name, group, schedule)
        self._file = RetryFile(folder / "retries", plan.name, group)
        self._tiers = plan.parking and Tiers(plan, plan.parking, dispatcher, hooks, self._admit)

    # For the driver

    @property
    def expecting(self) -> bool:
        return bool(self._tiers and self._tiers.expecting)

    def look(self, consumer: Consumer, now: float) -> None:
        if self._tiers:
            self._tiers.look(consumer, now)

    def apply(self, changes: RetryChanges, consumer: Consumer | None) -> None:
        self._file.save(saved := _by_wall_clock(changes.saved))
        if changes.finished:
            self._file.forget(changes.finished)
        if changes.returns and self._tiers and self._tiers.first:
            self._tiers.first.answered(changes.returns)
        ours = {
            one: saved[one] for one in saved if one.stream.live and not isinstance(one, Returned)
        }
        if ours and consumer:
            consumer.save_retries(ours)

    def note_action(self, consumer: Consumer, action: Action, messages: Sequence[Message]) -> None:
        if action.effect is Effect.REQUEUE and self._counts_deliveries(consumer):
            self._deliveries.refused(messages, action.failures, action.delay)

    def _counts_deliveries(self, consumer: Consumer) -> bool:
        return self._hands_back and not consumer.stores_failures

    def confirm(self, consumer: Consumer, messages: Sequence[Message], timeout: float) -> None:
        """`Consumer.confirm`, for messages among which there may be parked copies."""
        if self._tiers and self._tiers.first:
            if returned := [message for message in messages if isinstance(message, Returned)]:
                self._tiers.first.confirm(returned, timeout)
            messages = [one for one in messages if not isinstance(one, Returned)]
            if not messages:
                return
        consumer.confirm(messages, timeout)

    def recall(self, consumer: Consumer, arrived: Sequence[Message]) -> dict[Message, RetryState]:
        trusts_the_flag = consumer.flags_redelivery or not self._may_come_again()
        again = [one for one in arrived if one.redelivered] if trusts_the_flag else arrived
        if self._counts_deliveries(consumer):
            longest_fetch = consumer.fetcher.longest if consumer.fetcher else 0.0
            failures = self._deliveries.arrived(arrived, longest_fetch)
            known = {one: RetryState(failures[one], failures[one]) for one in again}
        else:
            known = {one: state for one in again if (state := consumer.retry_state(one))}
        return self._with_the_file(again, known) if again else {}

    def _may_come_again(self) -> bool:
        """Whether a saved message may be among the arrivals. Looking each one up takes time."""
        latest = self._file.latest_due()
        return bool(latest) and time.time() < max(latest, self._began) + _RETURNING_SECONDS

    def _with_the_file(
        self, messages: Sequence[Message], known: dict[Message, RetryState]
    ) -> dict[Message, RetryState]:
        """Either may be out of date, and counts and times only grow. By the engine's clock."""
        for message, saved in self._file.recall(messages).items():
            other = known.get(message, saved)
            known[message] = RetryState._make(map(max, saved, other))
        lead = _wall_clock_lead()
        return {message: state.shifted(-lead) for message, state in known.items() if any(state)}

    # For the others

    def _admit(self, returned: Sequence[Returned], errors: Mapping[Message, Exception]) -> None:
        known: dict[Message, RetryState] = {
            one: RetryState(one.original.failures, one.original.calls) for one in returned
        }
        resumed = self._with_the_file(returned, known)
        dismissed = {message: describe(error) for message, error in errors.items()}
        with self._dispatcher.changing() as (engine, now):
            engine.admit(list(returned), self._responder, dismissed, {}, now, resumed)
        for message, error in errors.items():
            self._hooks.report(error, message)

    def park(self, states: Mapping[Message, RetryState]) -> None:
        if states and self._tiers:
            self._tiers.park(_by_wall_clock(states))

    def tally(self, depth: Depth) -> tuple[int, float | None]:
        """How many messages wait, and when the first is due, as Unix time."""
        with self._dispatcher.reading() as engine:
            held, delayed, first = engine.waiting(time.monotonic())
        if depth.waiting is not None:  # It is for the whole source, so only one worker reports it.
            delayed = max(delayed, depth.waiting) if self._process_number == 1 else 0
        parked, parked_first = (
            self._tiers.tally(self._process_number) if self._tiers else (0, math.inf)
        )
        first = min(first + _wall_clock_lead(), parked_first, depth.next_due or math.inf)
        count = held + delayed + parked
        return count, first if count and first < math.inf else None

    def close(self, timeout: float) -> None:
        if self._tiers:
            self._tiers.close(timeout)
