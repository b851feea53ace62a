"""How many messages to hold: enough for a fast handler, few enough to share with others."""

START = 100
MOST = 4096
_QUICK_SECONDS = 0.25
_SLOW_SECONDS = 2.0
_ASSUMED_BYTES = 2**19
_REMEMBERED = 256


class Window:
    def __init__(self, fixed: int | None, busy: int, max_bytes: int) -> None:
        """`busy` is how many messages all workers hold when each has a full call."""
        self.max_bytes = max_bytes
        self._least = fixed or max(START, 2 * busy)
        self.most = fixed or max(MOST, self._least)
        self._wanted = self._least
        # Until sizes are known, a first fetch of large bodies must not overrun the budget.
        self._fits = fixed or max(2 * busy, max_bytes // _ASSUMED_BYTES)
        self._seen = self._seen_bytes = 0.0
        self._lap_calls = 0
        self._lap_start = 0.0
        self.size = min(self._wanted, self._fits)

    @property
    def ceiling(self) -> int:
        """The most that it could grow to, with bodies like the recent ones."""
        return min(self.most, self._fits)

    def saw(self, count: int, size: int) -> None:
        keep = min(1.0, _REMEMBERED / (self._seen + count))
        self._seen = (self._seen + count) * keep
        self._seen_bytes = (self._seen_bytes + size) * keep
        fits = int(self.max_bytes * self._seen / max(self._seen_bytes, 1.0))
        # A power of two, so that a broker is not told of every small change.
        self._fits = 1 << max(fits.bit_length() - 1, 0)
        self.size = min(self._wanted, self._fits)

    def adapt(self, now: float, called: int, held: int, starved: bool) -> None:
        """Grow if a windowful went by quickly, or a worker has nothing though it is full."""
        lap = now - self._lap_start
        if starved and held >= self._wanted:
            wanted = self._wanted * 2
        elif called - self._lap_calls >= self._wanted:
            wanted = self._wanted * (4 if lap < _QUICK_SECONDS / 4 else 1 + (lap < _QUICK_SECONDS))
        elif lap > _SLOW_SECONDS:
            # A worker with nothing to do says nothing about the handler's speed.
            wanted = self._wanted if starved else self._wanted // 2
        else:
            return
        self._wanted = max(self._least, min(wanted, self.most))
        self._lap_calls, self._lap_start = called, now
        self.size = min(self._wanted, self._fits)
