"""Messages that were read from the socket before there was room for them."""

import marshal
import os
import tempfile
from collections import deque
from typing import IO, Final

from ackwire_mqtt.message import Delivery

_READ_AHEAD_BYTES: Final = 256 * 2**10
_MEMORY_BYTES: Final = 4 * 2**20


class Backlog:
    """A queue that stays small in memory.

    Reading normally stops once it is `full`. But an answer from the broker comes behind all that
    the broker sent before, so waiting for one means reading on. The excess goes to a file.
    """

    def __init__(self) -> None:
        self._reads: deque[tuple[list[Delivery] | int, int]] = deque()
        """Each read's deliveries, or their place in the file; and their size."""
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def __bool__(self) -> bool:
        return bool(self._reads)

    @property
    def full(self) -> bool:
        return self._bytes >= _READ_AHEAD_BYTES

    def add(self, deliveries: list[Delivery], size: int) -> None:
        if self._bytes < _MEMORY_BYTES:
            self._reads.append((deliveries, size))
        else:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            place = self._file.seek(0, os.SEEK_END)
            marshal.dump(deliveries, self._file)
            self._reads.append((place, size))
        self._bytes += size

    def take(self, most: int) -> list[Delivery]:
        """The oldest deliveries, from one read."""
        deliveries, size = self._reads.popleft()
        if isinstance(deliveries, int):
            assert self._file
            self._file.seek(deliveries)
            deliveries = list(marshal.load(self._file))
        if len(deliveries) > most:
            self._reads.appendleft((deliveries[most:], size))
            return deliveries[:most]
        self._bytes -= size
        if not self._reads:
            self.close()
        return deliveries

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
