"""Finds the message that kills the process, without blaming those fetched with it.

A broker's delivery count also rises for bystanders, for refusals and for clean stops, so it cannot
tell. Instead a redelivered message is written down while it runs. One whose entry has outlived its
process was running at a death: it is a suspect, and runs alone. Only deaths in such a run count.
"""

import hashlib
import logging
import mmap
import struct
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property
from pathlib import Path

from ackwire.engine import Hold
from ackwire.model.message import Message
from ackwire.runtime.dispatcher import Dispatcher
from ackwire.runtime.executors import Executor, WorkerSlot
from ackwire.runtime.liveness import Processes
from ackwire.runtime.mapped_file import mapped

_log = logging.getLogger("ackwire")
_SLOT = struct.Struct("<12sII")
_SLOTS = 2**14
_PATIENCE_SECONDS = 30.0
_SLEEP_SECONDS = 0.005

Mark = tuple[int, bytes]
"""Where a message's slot is, and what stands in it."""
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
"""All in this process: a death ends the calls of every subscriber."""
_dispatchers_lock = threading.Lock()
_isolation = threading.Lock()
"""Held by the one worker that may isolate a message."""


class CrashGuard:
    """The entries are slots in a mapped file, which outlives the process and costs no system call.

    A slot holds a message's mark, its deaths and the process that wrote it. Two messages may want
    the same slot; the later takes it, which can only delay a verdict.
    """

    def __init__(self, folder: Path, subscriber: str, allowed: float) -> None:
        self.allowed = allowed
        self._path = folder / "suspects"
        self._subscriber = subscriber

    @cached_property
    def _processes(self) -> Processes:
        return Processes.sharing(self._path.parent)

    @cached_property
    def _slots(self) -> mmap.mmap:
        size = _SLOTS * _SLOT.size
        try:
            return mapped(self._path, size)
        except (OSError, ValueError) as error:
            _log.warning(
                "[%s] cannot write %s (%s), so a message that kills the process will not be"
                " dead-lettered; set state_dir to a writable folder",
                *(self._subscriber, self._path, error),
            )
            return mmap.mmap(-1, size)

    def marks(self, call: Sequence[Message]) -> dict[Message, Mark]:
        """Leaves out one whose equal is running now: a living process's entry stays its own."""
        marks = {message: self._mark(message) for message in call if message.redelivered}
        return {message: mark for message, mark in marks.items() if not self._is_running(*mark)}

    def _is_running(self, at: int, mark: bytes) -> bool:
        found, _, process = _SLOT.unpack_from(self._slots, at)
        return found == mark and self._processes.is_alive(process)

    def _mark(self, message: Message) -> Mark:
        digest = hashlib.sha256(f"{self._subscriber!a}{message.source!a}{message.id!a}".encode())
        digest.update(message.body)
        mark = digest.digest()[:12]
        return int.from_bytes(mark[:4]) % _SLOTS * _SLOT.size, mark

    def deaths(self, marks: Mapping[Message, Mark]) -> dict[Message, int]:
        """The suspects among them, each with the deaths that count against it."""
        slots = {one: _SLOT.unpack_from(self._slots, at) for one, (at, _) in marks.items()}
        return {
            message: deaths
            for message, (mark, deaths, process) in slots.items()
            if mark == marks[message][1] and not self._processes.is_alive(process)
        }

    @contextmanager
    def watching(self, marks: Mapping[Message, Mark], deaths_if_fatal: int) -> Iterator[None]:
        for at, mark in marks.values():
            _SLOT.pack_into(self._slots, at, mark, deaths_if_fatal, self._processes.ours)
        try:
            yield
        finally:
            self.clear(marks)

    def clear(self, marks: Mapping[Message, Mark]) -> None:
        for at, _ in marks.values():
            _SLOT.pack_into(self._slots, at, b"", 0, 0)


def register(dispatcher: Dispatcher) -> None:
    """From now on, its calls are held back while a suspect runs."""
    with _dispatchers_lock:
        _dispatchers.add(dispatcher)


def unregister(dispatcher: Dispatcher) -> None:
    with _dispatchers_lock:
        _dispatchers.discard(dispatcher)


@asynccontextmanager
async def isolated(own: Dispatcher, slot: WorkerSlot, executor: Executor) -> AsyncIterator[bool]:
    """Hold back all other calls in the process. Yields False if a running one would not end."""
    slot.awaits_isolation = True
    while not _isolation.acquire(blocking=False):
        await executor.sleep(_SLEEP_SECONDS)
    with _dispatchers_lock:
        held = list(_dispatchers)
    try:
        for dispatcher in held:
            dispatcher.hold(Hold.ISOLATION, True)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _others_run(held) and time.monotonic() < deadline and not own.stopping:
            await executor.sleep(_SLEEP_SECONDS)
        is_alone = not _others_run(held)
        slot.awaits_isolation = False
        yield is_alone
    finally:
        slot.awaits_isolation = False
        for dispatcher in held:
            dispatcher.hold(Hold.ISOLATION, False)
        _isolation.release()


def _others_run(dispatchers: Sequence[Dispatcher]) -> bool:
    slots = (slot for dispatcher in dispatchers for slot in dispatcher.slots())
    return any(slot.call and not slot.awaits_isolation for slot in slots)
