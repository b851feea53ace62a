"""Consuming streams as a member of a consumer group.

One connection waits in XREADGROUP, and another carries everything else. A pending entry's idle
time is its lease: any member claims what has been idle for too long.
"""

import contextlib
import heapq
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ackwire.broker import (
    Acks,
    Action,
    BrokerError,
    BrokerRefused,
    ConnectionLost,
    Consumer,
    Depth,
    Link,
    Message,
    Stream,
    Subscription,
)
from ackwire_redis import scripts
from ackwire_redis.connection import Connection

BODY = b"body"
# Longer than any lease, so that a member with other options takes it too.
_OVERDUE_MS = 2 * 365 * 86_400_000
_UNUSED_NAME_MS = 3_600_000
_CLAIM_EVERY_SECONDS = 1.0
_REPLY_SECONDS = 0.002
_MOST_IN_A_READ = 1000
# Redis builds a whole reply before it sends any, and the handler would wait for all of it.
_MOST_BYTES_IN_A_READ = 2**20
_CLOCK_SLACK_SECONDS = 0.005


class Entry(Message):
    """`raw` is the id, the fields and values in turn, and for a claimed one the delivery count."""

    __slots__ = ()

    @property
    def source(self) -> str:
        return str(self.stream.label)

    @property
    def id(self) -> str:
        entry_id: bytes = self.raw[0]
        return entry_id.decode()

    @property
    def meta(self) -> Mapping[str, Any]:
        return {"deliveries": self.raw[2] if self.redelivered else 1}

    def header_items(self) -> Iterable[tuple[str, Any]]:
        fields = self.raw[1]
        body = _body_index(fields)
        return [
            (fields[index].decode(errors="surrogateescape"), fields[index + 1])
            for index in range(0, len(fields), 2)
            if index != body
        ]


def _body_index(fields: list[bytes]) -> int | None:
    """The last field of that name is the body, so that a header may have the name too."""
    for index in range(len(fields) - 2, -1, -2):
        if fields[index] == BODY:
            return index
    return None


def _body(fields: list[bytes]) -> bytes:
    index = _body_index(fields)
    return b"" if index is None else fields[index + 1]


def _entries(rows: list[Any], stream: Stream, redelivered: bool) -> list[Message]:
    return [
        Entry(row[1][-1] if row[1][-2] == BODY else _body(row[1]), row, stream, redelivered)
        for row in rows
    ]


class StreamConsumer(Consumer):
    interruptible = False
    lease: float

    def __init__(
        self,
        commands: Connection,
        reader: Connection,
        subscription: Subscription,
        link: Link,
        member: str,
    ) -> None:
        self._commands, self._reader, self._link = commands, reader, link
        self._options = commands.options
        self._group, self._member = subscription.group, f"ackwire-{member}"
        self.lease = self.longest_delay = self._options.lease
        self._streams = {
            source.encode(): link.open_stream(Acks.ANY_ORDER, source)
            for source in subscription.sources
        }
        self._read_overdue_at: float | None = None
        """Set while a read is outstanding."""
        self._claim_at = self._ping_at = 0.0
        self._delays_end: list[float] = []
        self._entry_bytes = 1
        self._stopped = self._may_leave = False
        try:
            commands.open()
            reader.open()
            for key in self._streams:
                self._join(key)
        except BaseException:
            self.close()
            raise

    def _join(self, key: bytes) -> None:
        try:
            self._commands.call("XGROUP", "CREATE", key, self._group, "0", "MKSTREAM")
        except BrokerRefused as error:
            if "BUSYGROUP" not in str(error):
                raise
        self._leave(key)  # An earlier connection's deliveries need not wait out their lease.
        # A read is limited by count alone, so guess how many would fit before the first.
        for _, fields in self._commands.call("XREVRANGE", key, "+", "-", "COUNT", 1):
            self._entry_bytes = max(self._entry_bytes, sum(map(len, fields)))

    def _script(self, script: str, key: bytes, *arguments: str | bytes | int) -> Any:
        return self._commands.call("EVAL", script, 1, key, self._group, self._member, *arguments)

    def _leave(self, key: bytes) -> None:
        self._report_trimmed(key, self._script(scripts.LEAVE, key, _OVERDUE_MS, _UNUSED_NAME_MS))

    def _report_trimmed(self, key: bytes, ids: list[bytes], message: Message | None = None) -> None:
        if ids:
            named = b", ".join(ids[:10]).decode() + (", ..." if len(ids) > 10 else "")
            text = f"{len(ids)} unacknowledged entries were trimmed from {key.decode()}: {named}"
            self._link.report(BrokerError(text), message)

    def poll(self, room: int, timeout: float) -> list[Message]:
        now = time.monotonic()
        if room > 0 and not self._stopped:
            if claimed := self._claim(room, now):
                return claimed
            if self._read_overdue_at is None:
                self._start_read(room, now)
                timeout = max(timeout, _REPLY_SECONDS)
        elif now >= self._ping_at:
            self._ping_at = now + self._options.heartbeat
            self._commands.call("PING")
        if self._read_overdue_at is None:
            self._link.doorbell.wait(timeout)
            return []
        replies: list[Any] = []
        self._reader.read_into(replies, 1, timeout)
        if not replies:
            if now > self._read_overdue_at:
                raise ConnectionLost("Redis has gone silent")
            return []
        self._read_overdue_at = None
        messages: list[Message] = []
        for key, rows in replies[0] or ():
            messages += _entries(rows, self._streams[key], False)
        if messages:
            self._entry_bytes = len(messages[-1].body) + 1
        return messages

    def _start_read(self, room: int, now: float) -> None:
        keys, heartbeat = list(self._streams), self._options.heartbeat
        budget = min(self._link.room_bytes, _MOST_BYTES_IN_A_READ)
        fitting = min(room, _MOST_IN_A_READ, budget // self._entry_bytes)
        count = max(1, fitting // len(keys))
        group = ("GROUP", self._group, self._member)
        limits = ("COUNT", count, "BLOCK", round(heartbeat * 1000) + 1)
        self._reader.send(("XREADGROUP", *group, *limits, "STREAMS", *keys, *[">"] * len(keys)))
        self._read_overdue_at = now + 3 * heartbeat

    def _claim(self, room: int, now: float) -> list[Message]:
        while self._delays_end and self._delays_end[0] <= now:
            self._claim_at = heapq.heappop(self._delays_end)
        if now < self._claim_at:
            return []
        self._claim_at = now + min(_CLAIM_EVERY_SECONDS, self.lease / 2)
        self.expecting = bool(self._delays_end)
        messages: list[Message] = []
        share = max(1, room // len(self._streams))
        for key, stream in self._streams.items():
            limits = round(self.lease * 1000), share, self._link.room_bytes
            rows, trimmed, more = self._script(scripts.CLAIM, key, *limits)
            messages += _entries(rows, stream, True)
            self._report_trimmed(key, trimmed)
            if more:
                self._claim_at = now
        return messages

    def ack(self, messages: Sequence[Message], contiguous: bool) -> None:
        ids = [message.raw[0] for message in messages]
        self._commands.call("XACK", messages[0].source, self._group, *ids)

    def apply(self, action: Action, messages: Sequence[Message]) -> None:
        idle_ms = round((self.lease - action.delay) * 1000) if action.delay else _OVERDUE_MS
        for message in self._hand_over(messages, scripts.RETURNED, idle_ms)[1]:
            self._report_trimmed(message.source.encode(), [message.raw[0]], message)
        if not self._stopped:
            delay = action.delay and action.delay + _CLOCK_SLACK_SECONDS
            heapq.heappush(self._delays_end, time.monotonic() + delay)
            self.expecting = True

    def renew(self, messages: Sequence[Message]) -> None:
        # A trimmed one stays ours: this process has the only copy.
        if taken := self._hand_over(messages, self._member, 0)[0]:
            self._link.lose(taken)

    def _hand_over(
        self, messages: Sequence[Message], owner: str, idle_ms: int
    ) -> tuple[list[Message], list[Message]]:
        """Those that another member has taken, and those that were trimmed."""
        by_source: defaultdict[str, dict[bytes, Message]] = defaultdict(dict)
        for message in messages:
            by_source[message.source][message.raw[0]] = message
        taken: list[Message] = []
        trimmed: list[Message] = []
        for source, by_id in by_source.items():
            outcome = self._script(scripts.HAND_OVER, source.encode(), owner, idle_ms, *by_id)
            taken += [by_id[entry_id] for entry_id in outcome[0]]
            trimmed += [by_id[entry_id] for entry_id in outcome[1]]
        return taken, trimmed

    def stop(self) -> list[Message]:
        # Only a disconnect ends a blocked read. What it had just taken goes back in `close`.
        self._stopped = True
        self._reader.close()
        self._read_overdue_at = None
        return []

    def confirm(self, messages: Sequence[Message], timeout: float) -> None:
        """Every command has been answered already."""
        self._may_leave = self._stopped

    def depth(self) -> Depth:
        backlog: int | None = 0
        pending = 0
        for key in self._streams:
            for row in self._commands.call("XINFO", "GROUPS", key):
                group = dict(zip(row[::2], row[1::2], strict=True))
                if group[b"name"] == self._group.encode():
                    lag = group.get(b"lag")
                    backlog = None if backlog is None or lag is None else backlog + lag
                    pending += group[b"pending"]
        return Depth(backlog, {"unacknowledged": pending})

    def close(self) -> None:
        self._reader.close()
        if self._may_leave:
            with contextlib.suppress(BrokerError):
                for key in self._streams:
                    self._leave(key)
        self._commands.close()
