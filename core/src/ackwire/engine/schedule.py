"""How often a failing message is called, how long it waits in between, and where."""

from dataclasses import dataclass
from typing import Literal

from ackwire.delays import JITTER, backoff
from ackwire.model.retries import SHORT_WAIT_SECONDS, LongWaits

_BRIEF_OUTAGE_SECONDS = 60.0


@dataclass(frozen=True)
class RetrySettings:
    attempts: float = 5
    delay: float = 1.0
    max_delay: float = 60.0
    then: Literal["dead_letter", "stop", "reject"] = "dead_letter"
    delays: tuple[float, ...] = ()
    """If given, the wait after each failure. `delay` and `max_delay` then space out the rest."""
    long_waits: LongWaits = "held"
    keeps_order: bool = False
    """Whether a message that is refused with a delay holds back its key."""
    broker_rejects: bool = False
    """Whether the broker has dead-lettering of its own, which a parked copy cannot reach."""

    def after(self, failures: int) -> float:
        """The seconds to wait after that many failures."""
        if self.delays:
            return self.delays[min(failures, len(self.delays)) - 1]
        return self.backoff(failures)

    def least_after(self, failures: int) -> float:
        """The least that `after` can give."""
        if self.delays:
            return self.after(failures)
        doubled = self.delay * 2.0 ** min(failures - 1, 64)
        return min(doubled, max(self.delay, self.max_delay) * (1 - JITTER))

    def backoff(self, repeats: int) -> float:
        return backoff(repeats, self.delay, max(self.delay, self.max_delay))

    @property
    def longest(self) -> float:
        """The most that `after` can give."""
        if self.delays or self.attempts == 1:
            return max(self.delays, default=0.0)
        doubled = self.delay * 2.0 ** min(self.attempts - 2, 64) * (1 + JITTER)
        return min(doubled, max(self.delay, self.max_delay))

    @property
    def hands_back(self) -> bool:
        """Whether the broker waits out every retry, so that its count of them is complete."""
        return self.long_waits == "delayed" and self.longest > SHORT_WAIT_SECONDS

    @property
    def outlasts_outages(self) -> bool:
        """Whether a first failure leaves the window for so long that no call need be slowed."""
        first = self.delays[0] if self.delays else self.delay
        return self.long_waits != "held" and self.attempts > 1 and first > _BRIEF_OUTAGE_SECONDS
