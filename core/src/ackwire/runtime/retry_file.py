"""The attempts and due times of held messages, in a file that all who share `state_dir` map.

It is a hash table of fixed size. A message's mark picks a bucket of slots. If that is full, the
entry that was due first gives way, which is nearly always one that another replica has finished.
"""

import hashlib
import logging
import math
import mmap
import os
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from ackwire.model.message import Message
from ackwire.model.retries import RetryState
from ackwire.runtime.mapped_file import mapped

_log = logging.getLogger("ackwire")
_SLOT = struct.Struct("=16sIId")
_EMPTY = bytes(_SLOT.size)
_BUCKET_BYTES = 16 * _SLOT.size
_BUCKETS = 2**13
_TABLE_BYTES = _BUCKETS * _BUCKET_BYTES
_CHANGED = struct.Struct("=d")
"""Behind the table: when anyone last changed it."""
_DOUBLES = _SLOT.size // _CHANGED.size
_SCAN_SECONDS = 1.0
_MOST_COUNT = 2**32 - 1
_STALE_SECONDS = 30 * 86400


class RetryFile:
    def __init__(self, path: Path, subscriber: str, group: str) -> None:
        self._path = path
        self._subscriber, self._group = subscriber, group
        self._table: mmap.mmap | None = None
        self._scanned_for = self._scan_at = self._latest_due = 0.0

    def _open(self) -> mmap.mmap:
        if self._table is None:
            size = _TABLE_BYTES + _CHANGED.size
            try:
                self._table = mapped(self._path, size)
            except (OSError, ValueError) as error:
                _log.warning(
                    "[%s] cannot write %s (%s), so the retries of held messages start over after a"
                    " restart; set state_dir to a writable folder",
                    *(self._subscriber, self._path, error),
                )
                self._table = mmap.mmap(-1, size)
        return self._table

    def _changed_at(self) -> float:
        """0 if nothing has ever been saved. Asking creates no file."""
        # pathlib's raises for a folder that we may not look into.
        if self._table is None and not os.path.exists(self._path):  # noqa: PTH110
            return 0.0
        return float(_CHANGED.unpack_from(self._open(), _TABLE_BYTES)[0])

    def latest_due(self) -> float:
        """Of all entries; 0 if there is none, and infinite while they keep changing."""
        changed_at = self._changed_at()
        if changed_at != self._scanned_for:
            if time.monotonic() < self._scan_at:
                return math.inf
            self._scanned_for, self._scan_at = changed_at, time.monotonic() + _SCAN_SECONDS
            doubles = memoryview(self._open())[:_TABLE_BYTES].cast("d")
            self._latest_due = max(doubles[_DOUBLES - 1 :: _DOUBLES])
        return self._latest_due

    def _write(self, at: int, slot: bytes) -> None:
        self._open()[at : at + _SLOT.size] = slot
        _CHANGED.pack_into(self._open(), _TABLE_BYTES, time.time())

    def _place(self, message: Message) -> tuple[bytes, int]:
        """Its mark, and where its bucket starts. Without an id, only its content tells it apart."""
        name = message.position or message.id or sorted(message.headers.items())
        digest = hashlib.sha256(ascii((self._group, message.source, name)).encode())
        digest.update(message.body)
        mark = digest.digest()[:16]
        return mark, int.from_bytes(mark[:4]) % _BUCKETS * _BUCKET_BYTES

    def save(self, states: Mapping[Message, RetryState]) -> None:
        for message, (failures, calls, due) in states.items():
            table, (mark, start) = self._open(), self._place(message)
            if (at := table.find(mark, start, start + _BUCKET_BYTES)) < 0:
                dues = [slot[3] for slot in _SLOT.iter_unpack(table[start : start + _BUCKET_BYTES])]
                at = start + dues.index(min(dues)) * _SLOT.size
            counts = min(failures, _MOST_COUNT), min(calls, _MOST_COUNT)
            self._write(at, _SLOT.pack(mark, *counts, due))

    def recall(self, messages: Iterable[Message]) -> dict[Message, RetryState]:
        oldest = time.time() - _STALE_SECONDS
        states = {
            message: RetryState(*_SLOT.unpack_from(self._open(), at)[1:])
            for message, at in self._find(messages)
        }
        return {message: state for message, state in states.items() if state.due > oldest}

    def forget(self, messages: Iterable[Message]) -> None:
        for _, at in self._find(messages):
            self._write(at, _EMPTY)

    def _find(self, messages: Iterable[Message]) -> Iterable[tuple[Message, int]]:
        if self._changed_at():
            for message in messages:
                mark, start = self._place(message)
                if (at := self._open().find(mark, start, start + _BUCKET_BYTES)) >= 0:
                    yield message, at
