"""Times handler calls. This is all that metrics add to a message's way, so it takes no lock."""

from bisect import bisect_left
from collections.abc import Callable
from operator import add
from time import perf_counter
from typing import Any, NamedTuple

Call = Callable[[Any], Any]
BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Timing(NamedTuple):
    calls: tuple[int, ...] = (0,) * (len(BOUNDS) + 1)
    """For each bound, the calls that took longer than the one before; last, all beyond."""
    seconds: float = 0.0

    def plus(self, other: "Timing") -> "Timing":
        return Timing(tuple(map(add, self.calls, other.calls)), self.seconds + other.seconds)


class Timer:
    __slots__ = ("_quick", "_seconds", "_slow")

    def __init__(self) -> None:
        self._quick = 0
        self._slow = list(Timing().calls)
        self._seconds = 0.0

    def read(self) -> Timing:
        return Timing((self._quick, *self._slow[1:]), self._seconds)

    def wrap(self, call: Call) -> Call:
        def timed(subject: Any) -> Any:
            began = perf_counter()
            try:
                return call(subject)
            finally:
                took = perf_counter() - began
                self._seconds += took
                # Only where calls are quick does the cost of a search matter.
                if took <= 0.001:
                    self._quick += 1
                else:
                    self._slow[bisect_left(BOUNDS, took)] += 1

        return timed

    def wrap_async(self, call: Call) -> Call:
        async def timed(subject: Any) -> Any:
            began = perf_counter()
            try:
                return await call(subject)
            finally:
                took = perf_counter() - began
                self._seconds += took
                if took <= 0.001:
                    self._quick += 1
                else:
                    self._slow[bisect_left(BOUNDS, took)] += 1

        return timed
