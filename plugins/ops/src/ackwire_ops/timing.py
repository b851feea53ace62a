"""Times handler calls. This is all that metrics add to a message's way, so it takes no lock."""

from bisect import bisect_left
from collections.abc import Callable
from operator import add
from time import perf_counter
from typing import Any, NamedTuple

Call = Callable[[Any], Any]
BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
_QUICK = BOUNDS[0]


class Timing(NamedTuple):
    calls: tuple[int, ...] = (0,) * (len(BOUNDS) + 1)
    """For each bound, the calls that took longer than the one before; last, all beyond."""
    seconds: float = 0.0

    def plus(self, other: "Timing") -> "Timing":
        return Timing(tuple(map(add, self.calls, other.calls)), self.seconds + other.seconds)


class Timer:
    """The two wrappers repeat a few lines, to spare each message one more call."""

    __slots__ = ("_calls", "_seconds")

    def __init__(self) -> None:
        self._calls = list(Timing().calls)
        self._seconds = 0.0

    def read(self) -> Timing:
        return Timing(tuple(self._calls), self._seconds)

    def wrap(self, call: Call) -> Call:
        def timed(subject: Any) -> Any:
            began = perf_counter()
            try:
                return call(subject)
            finally:
                took = perf_counter() - began
                self._seconds += took
                self._calls[0 if took <= _QUICK else bisect_left(BOUNDS, took)] += 1

        return timed

    def wrap_async(self, call: Call) -> Call:
        async def timed(subject: Any) -> Any:
            began = perf_counter()
            try:
                return await call(subject)
            finally:
                took = perf_counter() - began
                self._seconds += took
                self._calls[0 if took <= _QUICK else bisect_left(BOUNDS, took)] += 1

        return timed
