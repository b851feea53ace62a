"""The retry policy: what follows a call that failed, a refusal, or a dead letter that failed."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from ackwire.engine.breaker import Breaker
from ackwire.engine.counters import Counters
from ackwire.engine.dead_letters import DeadLetters, Letter
from ackwire.engine.lanes import Lanes
from ackwire.engine.ledger import Ledger
from ackwire.engine.outcomes import Outcomes
from ackwire.engine.schedule import RetrySettings
from ackwire.engine.states import (
    BACK_OFF,
    BACKING_OFF,
    DELAY_REQUEUE,
    REDELIVER,
    REFUSED_RUNNING,
    RUNNING,
    history_of,
)
from ackwire.engine.timers import Timers
from ackwire.engine.waits import Waits
from ackwire.errors import AckwireError
from ackwire.model.message import Message
from ackwire.model.retries import SHORT_WAIT_SECONDS, RetryState
from ackwire.model.stream import Acks
from ackwire.model.verbs import Action, Effect

_REMEMBERED_REFUSALS = 50_000
# Even with `retry.delay = 0`, a message that is refused for ever must not spin.
_LEAST_BACKOFF = 0.05
_LONGEST_RESEND_BACKOFF = 5.0
_LETTER_BACKOFF_AT_A_STOP = 0.5
_PARK_AGAIN_SECONDS = 15.0


class Cause(Enum):
    """Why a message's call did not succeed."""

    ERROR = auto()
    """Uses an attempt."""
    PERMANENT = auto()
    """Uses all attempts."""
    OUTAGE = auto()
    """Uses none, and pauses all calls."""
    NOT_CALLED = auto()
    """Uses none. The message may run again at once."""
    ISOLATE = auto()
    """As `NOT_CALLED`, but the message must not be in a batch again."""


class Failure(NamedTuple):
    cause: Cause
    error: str = ""
    exception: BaseException | None = None
    """Kept only if the message is given up."""
    retry_after: float | None = None
    """With `OUTAGE`: the pause, in place of the back-off."""


NOT_CALLED = Failure(Cause.NOT_CALLED)


class Verdict(NamedTuple):
    """What follows for a message whose call failed."""

    attempt: int = 0
    """The number of the attempt that was used, or 0 if none was."""
    retry_in: float | None = 0.0
    """Seconds until it may run again. None means that it has been given up."""


class GivenUp(NamedTuple):
    message: Message
    failure: Failure
    rejected: bool
    """Whether it was left to the broker's own dead-lettering."""


class RetryPolicy:
    def __init__(
        self,
        settings: RetrySettings,
        ledger: Ledger,
        lanes: Lanes,
        timers: Timers,
        dead_letters: DeadLetters,
        waits: Waits,
        counters: Counters,
    ) -> None:
        self.breaker = Breaker(0.0 if settings.outlasts_outages else settings.delay)
        self.outcomes = Outcomes(counters)
        self.stopping = False
        self.longest_delay = 0.0
        """The longest delay that the broker can wait out by itself."""
        self.delays_freely = True
        """Whether it does so at no cost to other messages."""
        self.paused_until = 0.0
        """No call may start before then. It is 0 when there is no pause."""
        self.expected_until = 0.0
        """When the last message that the broker delays for us is due."""
        self.given_up: list[GivenUp] = []
        """Not yet reported."""
        self.fatal: Exception | None = None
        """With `then = "stop"`: the error that fails the subscriber, until it is reported."""
        self._settings = settings
        self._ledger = ledger
        self._lanes = lanes
        self._timers = timers
        self._dead_letters = dead_letters
        self._waits = waits
        self._hands_back = settings.hands_back
        self._counters = counters
        self._refusals: OrderedDict[int, int] = OrderedDict()

    # Calls that went wrong

    def succeeded(self, count: int) -> None:
        self._counters.handled += count
        if count and self.breaker.is_open:
            self.breaker.close()

    def call_failed(
        self, call: Sequence[Message], failure: Failure, now: float
    ) -> dict[Message, Verdict]:
        """The call raised, and it is not known which of its messages is the reason."""
        unsettled = [message for message in call if message._state is RUNNING]
        if len(call) > 1 and failure.cause in (Cause.ERROR, Cause.PERMANENT):
            # Halving finds the one that fails, and costs the others no attempt.
            for message in unsettled:
                history_of(message).batch_limit = (len(unsettled) + 1) // 2
                self._call_again(message, 0.0, now)
            return dict.fromkeys(unsettled, Verdict())
        if failure.cause is not Cause.OUTAGE:
            return {message: self.message_failed(message, failure, now) for message in unsettled}
        self.outcomes.unavailable(now)
        for message in unsettled:
            history_of(message).outages += 1
            self._undo_call(message, now)
        outages = max((history_of(message).outages for message in unsettled), default=1)
        pause = self._backoff(outages) if failure.retry_after is None else failure.retry_after
        self._pause(pause := max(pause, _LEAST_BACKOFF), now)
        return dict.fromkeys(call, Verdict(0, pause))

    def message_failed(self, message: Message, failure: Failure, now: float) -> Verdict:
        """This running message failed for a reason of its own."""
        if failure.cause in (Cause.ERROR, Cause.PERMANENT):
            self.outcomes.failed()
        if failure.cause is Cause.ERROR:
            return self._use_attempt(message, failure, now)
        if failure.cause is Cause.PERMANENT:
            self._give_up(message, failure)
            return Verdict(message.attempt, None)
        if failure.cause is Cause.ISOLATE:
            history_of(message).batch_limit = 1
        self._undo_call(message, now)
        return Verdict()

    def _use_attempt(self, message: Message, failure: Failure, now: float) -> Verdict:
        history = history_of(message)
        history.batch_limit = 1
        pause = self.breaker.failed(message, failure.error, self._counters.handled)
        self._pause(pause, now)
        if pause and message is self.breaker.free_probe:
            self.breaker.free_probe = None
            self._undo_call(message, now)
            return Verdict(0, pause)
        history.failures += 1
        history.error = failure.error
        # During a stop, the stop itself may be why it failed.
        goes_back = self.stopping and not message._at_most_once
        if history.failures >= self._settings.attempts and not goes_back:
            self._give_up(message, failure)
            return Verdict(history.failures, None)
        self._counters.retries += 1
        delay = self._settings.after(history.failures)
        if goes_back:
            self._call_again(message, delay, now)
        elif self._hands_back and delay <= self.longest_delay and not message._at_most_once:
            self._delay_at_broker(message, Action(Effect.REQUEUE), delay, now)
        else:
            self._wait(message, delay, now, may_park=True)
        return Verdict(history.failures, max(delay, pause))

    def _undo_call(self, message: Message, now: float) -> None:
        message.attempt -= 1
        self._call_again(message, 0.0, now)

    def _give_up(self, message: Message, failure: Failure) -> None:
        then = self._settings.then
        if then == "reject" and self.is_returned(message):
            then = "dead_letter"
        rejects = then == "reject" and not message._at_most_once
        if then != "stop":
            self.given_up.append(GivenUp(message, failure, rejects))
        elif self.fatal is None:
            reason = f'{message!r} failed for good and retry.then is "stop": {failure.error}'
            self.fatal = AckwireError(reason)
            self.fatal.__cause__ = failure.exception
        if rejects:
            self._ledger.give_back(message, Action(Effect.DISCARD))
            self._counters.responses["*REJECT", 0] += 1
        elif then == "dead_letter" or message._at_most_once:
            self._dead_letters.add(message, failure.error, failure.exception)
        else:
            self._put_back(message)  # It holds up its key until the stop returns them all.

    def give_up_on_blockers(self, largest_prefetch: int) -> None:
        """On an in-order stream a waiting message stops the broker, which may then drop others."""
        for stream in self._ledger.streams:
            if stream.acks is not Acks.IN_ORDER or not stream.window:
                continue
            behind = stream.held - max(min(stream.window, largest_prefetch) // 2, 1)
            for message in list(islice(stream._held, max(behind, int(stream.full)))):
                if message._state not in BACKING_OFF or not self._timers.cancel(message):
                    continue
                if message.attempt == 1:  # Even so, it gets a second call: now.
                    self._lanes.wake(message)
                else:
                    self._lanes.remove(message)
                    self._give_up(message, Failure(Cause.ERROR, history_of(message).error))

    # Refusals

    def requeue(self, message: Message, action: Action, now: float) -> None:
        """Give it back to the broker, the later the more often it has been refused."""
        if self.is_returned(message) or (action.delay and self._settings.keeps_order):
            self.redeliver(message, Action(Effect.REDELIVER, delay=action.delay), now)
            return
        delay = max(action.delay, self._backoff(self._earlier_refusals(message)))
        failures = message._history.failures if message._history else 0
        broker_will_do = delay <= self.longest_delay and self.delays_freely and not failures
        if self._parks(message, action.delay) and not broker_will_do:
            self._waits.park(message, now + delay)
        elif delay <= self.longest_delay:
            self._delay_at_broker(message, action, delay, now)
        else:
            if action.delay:
                self._waits.save(message, now + delay, calls=failures)
            message._state = DELAY_REQUEUE[message._state]
            at_once = replace(action, delay=0.0, failures=failures)
            self._timers.set(now + delay, message, lambda: self._ledger.give_back(message, at_once))

    def discard(self, message: Message, action: Action) -> None:
        if self.is_returned(message) and self._settings.broker_rejects:
            self._dead_letters.add(message, "rejected by the handler after a long wait")
        else:
            self._ledger.give_back(message, action)

    def _delay_at_broker(self, message: Message, action: Action, delay: float, now: float) -> None:
        if delay != action.delay:  # Rounded, so that those refused together go back together.
            delay = min(math.ceil(delay * 100) / 100, self.longest_delay)
        failures = message._history.failures if message._history else 0
        self._ledger.give_back(message, replace(action, delay=delay, failures=failures))
        self.expected_until = max(self.expected_until, now + delay)
        if delay:
            self._waits.gave_away(now + delay, now)

    def _earlier_refusals(self, message: Message) -> int:
        """The broker hands it over anew each time, so it is recognised by what it holds."""
        mark = hash((message.source, message.id, message.body))
        full = len(self._refusals) >= _REMEMBERED_REFUSALS
        earlier = self._refusals.pop(mark, int(full))
        if not message.redelivered:
            earlier = 0
        if full and self._refusals:
            self._refusals.popitem(last=False)
        self._refusals[mark] = earlier + 1
        return earlier

    def redeliver(self, message: Message, action: Action, now: float) -> None:
        """Call the handler with it again, on a broker that cannot take it back."""
        message._state = REDELIVER[message._state]
        history_of(message).redelivery = action
        self._pause(action.pause, now)
        if message._state is not REFUSED_RUNNING:
            self.begin_redelivery(message, now)

    def begin_redelivery(self, message: Message, now: float) -> None:
        """The refused message is in no call any more."""
        history = history_of(message)
        action, history.redelivery = history.redelivery or Action(Effect.REDELIVER), None
        history.refusals += 1
        history.error = f"refused {history.refusals} times by the handler"
        history.failures += action.uses_attempt
        message.redelivered = True
        is_last = action.uses_attempt and history.failures >= self._settings.attempts
        if is_last and not self.stopping:
            self._give_up(message, Failure(Cause.ERROR, history.error))
        else:
            self._counters.retries += 1
            delay = max(action.delay, self._backoff(history.refusals - 1))
            if action.delay or action.uses_attempt:
                self._wait(message, delay, now, may_park=action.delay > SHORT_WAIT_SECONDS)
            else:
                self._call_again(message, delay, now)

    # Waits that outlive the process

    def is_returned(self, message: Message) -> bool:
        """Whether it is a parked copy, which its source's queue no longer has."""
        return message.stream is self._waits.returns

    def resume(self, message: Message, state: RetryState) -> None:
        """It has arrived with the state of an earlier delivery."""
        history = history_of(message)
        history.failures, message.attempt = state.failures, state.calls
        if state.failures:
            history.batch_limit, history.error = 1, "its last call failed"
        self._waits.recalled(message, state.due)

    def resume_wait(self, message: Message, due: float, now: float) -> None:
        self._lanes.queue_the_line()
        self._wait(message, due - now, now, may_park=not self.stopping)

    def _parks(self, message: Message, delay: float) -> bool:
        parks = self._settings.long_waits == "parked" and not message._at_most_once
        return parks and delay > SHORT_WAIT_SECONDS

    def _wait(self, message: Message, delay: float, now: float, *, may_park: bool) -> None:
        if may_park and self._parks(message, delay):
            self._waits.park(message, now + delay)
            return
        if delay:
            self._waits.save(message, now + delay, message.attempt)
        self._call_again(message, delay, now)

    def parking_ended(
        self, stored: Iterable[Message], failed: Iterable[Message], now: float
    ) -> None:
        for message, state in self._waits.end_parking(stored).items():
            self._ledger.ack(message)
            self.expected_until = max(self.expected_until, state.due)
            self._waits.gave_away(state.due, now, count=0)  # Its destination counts it.
        for message, state in self._waits.end_parking(failed).items():
            self._wait_unparked(message, state.due, now)

    def _wait_unparked(self, message: Message, due: float, now: float) -> None:
        left = max(due - now, 0.0)
        if 0 < left <= self.longest_delay and not self.is_returned(message):
            self._delay_at_broker(message, Action(Effect.REQUEUE), left, now)
            return
        self._call_again(message, left, now)

        def park_again() -> None:
            self._lanes.remove(message)
            self._waits.park(message, due)

        if left > _PARK_AGAIN_SECONDS + SHORT_WAIT_SECONDS:
            self._timers.set(now + _PARK_AGAIN_SECONDS, message, park_again)

    # Dead letters and outputs

    def resend_delay(self, failures: int) -> float:
        """The seconds to wait before the broker is tried again."""
        return min(self._backoff(failures), _LONGEST_RESEND_BACKOFF)

    def letter_failed(self, letter: Letter, now: float) -> None:
        if letter.message not in self._dead_letters.pending:
            return
        letter.failures += 1
        if not self.stopping:
            self._dead_letters.send_again(letter, now + self.resend_delay(letter.failures))
        elif letter.is_only_copy:
            self._dead_letters.send_again(letter, now + _LETTER_BACKOFF_AT_A_STOP)
        else:
            self._dead_letters.give_up(letter)

    # What they share

    def _backoff(self, repeats: int) -> float:
        return max(self._settings.backoff(repeats), _LEAST_BACKOFF) if repeats else 0.0

    def _pause(self, seconds: float, now: float) -> None:
        if seconds:
            self.paused_until = max(self.paused_until, now + seconds)

    def _call_again(self, message: Message, delay: float, now: float) -> None:
        self._put_back(message)
        if delay:
            self._timers.set(now + delay, message, lambda: self._lanes.wake(message))
        else:
            self._lanes.wake(message)

    def _put_back(self, message: Message) -> None:
        if message._state not in BACKING_OFF:
            message._state = BACK_OFF[message._state]
        self._lanes.put_back(message)
