"""Finds the message that kills the process, without blaming those fetched with it.

A broker's delivery count also rises for bystanders, for refusals and for clean stops, so it cannot
tell. Instead a redelivered message is written down while it runs. One whose entry is still there
was running at a death: it is a suspect, and runs alone. Only deaths during such a run count.
"""

import hashlib
import logging
import sqlite3
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from ackwire.message import Message
from ackwire.runtime.desk import Desk
from ackwire.runtime.venue import Seat, Venue

_log = logging.getLogger("ackwire")
_KEEP_SECONDS = 7 * 86400
_PATIENCE_SECONDS = 30.0
_NAP_SECONDS = 0.005

desks: weakref.WeakSet[Desk] = weakref.WeakSet()
"""All in this process: a death ends the calls of every subscriber."""
_floor = threading.Lock()


class Suspects:
    def __init__(self, folder: Path, subscriber: str, allowed: float) -> None:
        self.allowed = allowed
        self._path = folder / "suspects.db"
        self._subscriber = subscriber
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._usable = True

    def marks(self, job: Sequence[Message]) -> dict[Message, bytes]:
        return {message: self._mark(message) for message in job if message.redelivered}

    def _mark(self, message: Message) -> bytes:
        digest = hashlib.sha256(ascii((self._subscriber, message.source, message.id)).encode())
        digest.update(message.body)
        return digest.digest()

    def deaths(self, marks: Mapping[Message, bytes]) -> dict[Message, int]:
        """The suspects among them, each with the deaths that count against it."""
        query = "SELECT deaths FROM running WHERE mark = ?"
        found = {message: self._run(query, [(mark,)]) for message, mark in marks.items()}
        return {message: rows[0][0] for message, rows in found.items() if rows}

    @contextmanager
    def watching(self, marks: Mapping[Message, bytes], *, counts: bool) -> Iterator[None]:
        self._run(
            "INSERT INTO running VALUES (?, ?, ?) ON CONFLICT (mark)"
            " DO UPDATE SET deaths = deaths + excluded.deaths, at = excluded.at",
            [(mark, counts, time.time()) for mark in marks.values()],
        )
        try:
            yield
        finally:
            self._run("DELETE FROM running WHERE mark = ?", [(mark,) for mark in marks.values()])

    def _run(self, statement: str, rows: Sequence[tuple[object, ...]]) -> list[Any]:
        with self._lock:
            if not self._usable:
                return []
            try:
                with self._db or self._open() as db:
                    if len(rows) == 1:
                        return db.execute(statement, rows[0]).fetchall()
                    db.executemany(statement, rows)
            except (sqlite3.Error, OSError) as error:
                self._usable = False
                _log.warning(
                    "[%s] cannot use %s (%s), so a message that kills the process will not be"
                    " dead-lettered; set state_dir to a writable folder",
                    *(self._subscriber, self._path, error),
                )
            return []

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._db = db = sqlite3.connect(self._path, check_same_thread=False)
        # It has to outlive the process, not the machine.
        db.executescript(
            "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS running (mark BLOB PRIMARY KEY, deaths INTEGER, at REAL);"
        )
        db.execute("DELETE FROM running WHERE at < ?", (time.time() - _KEEP_SECONDS,))
        return db

    def close(self) -> None:
        with self._lock:
            self._usable = False
            if self._db:
                self._db.close()


@asynccontextmanager
async def alone(desk: Desk, seat: Seat, venue: Venue) -> AsyncIterator[bool]:
    """Hold back all other calls in the process. Yields False if a running one would not end."""
    seat.aside = True
    while not _floor.acquire(blocking=False):
        await venue.nap(_NAP_SECONDS)
    held = list(desks)
    try:
        for other in held:
            other.hold("suspect", True)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _others_run(held) and time.monotonic() < deadline and not desk.stopping:
            await venue.nap(_NAP_SECONDS)
        is_alone = not _others_run(held)
        seat.aside = False
        yield is_alone
    finally:
        seat.aside = False
        for other in held:
            other.hold("suspect", False)
        _floor.release()


def _others_run(held: Sequence[Desk]) -> bool:
    return any(seat.job and not seat.aside for desk in held for seat in desk.seats)
