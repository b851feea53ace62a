"""What was read ahead of the handler. All but a little waits in temporary files."""

import io
import marshal
import tempfile
from collections import deque
from typing import IO, Any

_MEMORY_BYTES = 2**19
_FILE_BYTES = 16 * 2**20
# Counted on top of each message, so that the limit also bounds a flood of tiny ones.
_OVERHEAD_BYTES = 64


class Backlog:
    """A queue of chunks, each a list of replies."""

    def __init__(self) -> None:
        self.size = 0
        self.count = 0
        self._chunks: deque[tuple[IO[bytes], int, int]] = deque()
        """Each one's file, offset and length."""

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def put(self, replies: list[Any]) -> None:
        """It keeps them even when it raises `OSError` for a full or missing disk."""
        data = marshal.dumps(replies, 2)
        self.size += len(data) + _OVERHEAD_BYTES * len(replies)
        self.count += len(replies)
        place: tuple[IO[bytes], int] = io.BytesIO(data), 0
        try:
            if self.size > _MEMORY_BYTES:
                place = self._write(data)
        finally:
            self._chunks.append((*place, len(data)))

    def _write(self, data: bytes) -> tuple[IO[bytes], int]:
        file, offset, length = self._chunks[-1] if self._chunks else (io.BytesIO(), 0, 0)
        end = offset + length
        if isinstance(file, io.BytesIO) or end > _FILE_BYTES:
            file, end = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115
        file.seek(end)
        if file.write(data) != len(data):
            raise OSError("no space is left for temporary files")
        return file, end

    def take(self) -> list[Any]:
        file, offset, length = self._chunks.popleft()
        file.seek(offset)
        replies: list[Any] = marshal.loads(file.read(length))
        if not self._chunks or self._chunks[0][0] is not file:
            file.close()
        self.size -= length + _OVERHEAD_BYTES * len(replies)
        self.count -= len(replies)
        return replies
