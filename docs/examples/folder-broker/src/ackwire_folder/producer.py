import json
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from ackwire.broker import Outgoing, Producer, PublishError
from ackwire_folder.queue import Queue


class FolderProducer(Producer):
    def __init__(self, root: Path) -> None:
        self._root = root
        self._stamp = 0

    def send(self, messages: Sequence[Outgoing]) -> Mapping[int, PublishError]:
        refused = {}
        for position, message in enumerate(messages):
            try:
                self._store(message)
            except (ValueError, TypeError) as error:
                refused[position] = PublishError(str(error))
        return refused

    def close(self) -> None:
        """There is no connection."""

    def _store(self, message: Outgoing) -> None:
        queue = Queue(self._root, message.destination).create()
        # Names give the order, and the clock may stand still.
        self._stamp = max(self._stamp + 1, time.time_ns())
        name = f"{self._stamp}-{uuid.uuid4().hex}"
        if headers := message.headers_with_key():
            _write(queue, queue.headers / name, json.dumps(headers).encode())
        _write(queue, queue.new / name, message.body)


def _write(queue: Queue, path: Path, content: bytes) -> None:
    """The file appears whole or not at all, and is on the disk before `send` returns."""
    draft = queue.folder / path.name
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
