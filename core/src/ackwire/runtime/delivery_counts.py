"""Works out a message's failed calls, on a broker that counts only its deliveries.

A delivery may have ended without a failure: in a stop, a crash or a `nack`. So each one that this
`state_dir` sees is written down. One that it has not seen counts as a failure only if there has
been time for the wait that follows a failure.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from ackwire.engine import RetrySettings
from ackwire.model.message import Message
from ackwire.model.retries import RetryState
from ackwire.runtime.retry_file import RetryFile

_CLOCK_SKEW_SECONDS = 1.0


class DeliveryCounts:
    """In its records, `calls` is the number of the last delivery that was seen."""

    def __init__(self, folder: Path, subscriber: str, group: str, schedule: RetrySettings) -> None:
        self._file = RetryFile(folder / "deliveries", subscriber, group)
        self._schedule = schedule
        self._began = time.time()

    def arrived(self, messages: Sequence[Message], longest_fetch: float) -> dict[Message, int]:
        """Returns the failures so far. A fetch may stay open at the broker for that long."""
        now, records = time.time(), self._file.recall(one for one in messages if one.redelivered)
        failures = {}
        for message in messages:
            if record := records.get(message):
                # The last fetch of a process that was killed may have taken it.
                was_orphaned = bool(longest_fetch) and record.due < self._began + longest_fetch
                unseen = message.delivery_count - 1 - record.calls - was_orphaned
                failures[message] = self._failures(record.failures, unseen, now - record.due)
            else:
                # Without that time, every delivery may have been a failure.
                seconds = now - (message.first_delivered_at or 0.0)
                failures[message] = self._failures(0, message.delivery_count - 1, seconds)
        self._file.save(
            {one: RetryState(failures[one], one.delivery_count, now) for one in failures}
        )
        return failures

    def refused(self, messages: Sequence[Message], failures: int, delay: float) -> None:
        due = time.time() + delay
        self._file.save({one: RetryState(failures, one.delivery_count, due) for one in messages})

    def _failures(self, known: int, unseen: int, seconds: float) -> int:
        for failures in range(known, known + unseen):
            seconds -= self._schedule.least_after(failures + 1)
            if seconds < -_CLOCK_SKEW_SECONDS:
                return failures
        return known + max(unseen, 0)
