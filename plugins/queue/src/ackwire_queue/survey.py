"""One look at a queue. It costs a few index probes, however many messages there are."""

from dataclasses import dataclass

from ackwire.broker import ConnectionLost
from ackwire_queue.database import Database
from ackwire_queue.terms import DELAYED, EXCLUSIVE, GROUPS, LEASED

_GROUPS = range(len(GROUPS))
_AWAY = [(state, group) for state in (DELAYED, LEASED) for group in _GROUPS]
_PROBES = [
    f"""(SELECT id FROM ackwire_messages WHERE queue = :queue AND due_at IS NULL
    AND size_group = {group} ORDER BY priority, id LIMIT 1)"""
    for group in _GROUPS
] + [
    f"""(SELECT due_at FROM ackwire_messages WHERE queue = :queue AND due_at IS NOT NULL
    AND state = {state} AND size_group = {group} ORDER BY due_at LIMIT 1)"""
    for state, group in _AWAY
]
_SURVEY = f"SELECT $now, {', '.join(_PROBES)} FROM ackwire_queues WHERE id = :queue"


@dataclass(frozen=True)
class Survey:
    now: int
    waiting: set[int]
    """The groups in which a message waits."""
    due_at: dict[tuple[int, int], int]
    """By state and group, when the first delay or lease ends."""

    @classmethod
    def of(cls, database: Database, queue: int) -> "Survey":
        database.check_present()
        rows = database.query(_SURVEY, queue=queue)
        if not rows:
            raise ConnectionLost(f"the queue was deleted from {database.name}")
        now, *probes = rows[0]
        firsts, times = probes[: len(_GROUPS)], probes[len(_GROUPS) :]
        return cls(
            now,
            {group for group, first in enumerate(firsts) if first is not None},
            {place: time for place, time in zip(_AWAY, times, strict=True) if time is not None},
        )

    def groups(self, state: int) -> set[int]:
        return {group for its_state, group in self.due_at if its_state == state}

    @property
    def lapsed(self) -> list[tuple[int, int]]:
        """The states and groups with messages that should be waiting again."""
        return [place for place, time in self.due_at.items() if time <= self.now]

    @property
    def exclusive_is_next(self) -> bool:
        """One is waiting, and none is running."""
        return EXCLUSIVE in self.waiting and (LEASED, EXCLUSIVE) not in self.due_at

    @property
    def clear_for_exclusive(self) -> bool:
        """One is next, and no message of another group is waiting or running."""
        busy = self.waiting | self.groups(LEASED) | {group for _, group in self.lapsed}
        return self.exclusive_is_next and busy <= {EXCLUSIVE}
