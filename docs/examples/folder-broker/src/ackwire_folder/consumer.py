import heapq
import json
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ackwire.broker import Acks, Action, Consumer, Effect, Link, Message
from ackwire_folder.queue import Queue

_LOOK_SECONDS = 0.05


@dataclass
class Claim:
    source: str
    name: str
    path: Path
    headers: bytes


class FolderMessage(Message):
    __slots__ = ()

    @property
    def source(self) -> str:
        return str(self.raw.source)

    @property
    def id(self) -> str:
        return str(self.raw.name)

    def header_items(self) -> Iterable[tuple[str, Any]]:
        return [(name, value) for name, value in json.loads(self.raw.headers)]


class FolderConsumer(Consumer):
    lease: float

    def __init__(self, queue: Queue, lease: float, link: Link) -> None:
        self.lease = lease
        self._queue = queue
        self._link = link
        self._stream = link.open_stream(Acks.ANY_ORDER)
        self._held: dict[str, Message] = {}

    def poll(self, room: int, timeout: float) -> list[Message]:
        self._recover_expired()
        messages: list[Message] = []
        for folder in (self._queue.again, self._queue.new):
            for path in heapq.nsmallest(room - len(messages), folder.iterdir()):
                with suppress(FileNotFoundError):  # Another process was quicker.
                    messages.append(self._claim(path))
        if not messages:
            self._link.doorbell.wait(min(timeout, _LOOK_SECONDS))
        return messages

    def ack(self, messages: Sequence[Message], contiguous: bool) -> None:
        def remove(claim: Claim) -> None:
            claim.path.unlink()
            (self._queue.headers / claim.name).unlink(missing_ok=True)

        self._settle(messages, remove)

    def apply(self, action: Action, messages: Sequence[Message]) -> None:
        folder = self._queue.archive if action.effect is Effect.DISCARD else self._queue.again
        self._settle(messages, lambda claim: claim.path.rename(folder / claim.name))

    def renew(self, messages: Sequence[Message]) -> None:
        for message in messages:
            try:
                message.raw.path = message.raw.path.rename(self._leased(message.raw.name))
            except FileNotFoundError:
                self._held.pop(message.raw.name, None)
                self._link.lose([message])

    def close(self) -> None:
        """There is no connection. What the runtime has not given back waits out its lease."""

    def _leased(self, name: str) -> Path:
        return self._queue.taken / f"{time.time() + self.lease:.6f}-{name}"

    def _claim(self, waiting: Path) -> Message:
        name, headers = waiting.name, b"[]"
        path = waiting.rename(self._leased(name))
        with suppress(FileNotFoundError):
            headers = (self._queue.headers / name).read_bytes()
        if earlier := self._held.pop(name, None):
            self._link.lose([earlier])
        claim = Claim(self._queue.name, name, path, headers)
        redelivered = waiting.parent == self._queue.again
        self._held[name] = FolderMessage(path.read_bytes(), claim, self._stream, redelivered)
        return self._held[name]

    def _settle(self, messages: Sequence[Message], change: Callable[[Claim], object]) -> None:
        for message in messages:
            self._held.pop(message.raw.name, None)
            with suppress(FileNotFoundError):  # Its lease ran out, so it will come again.
                change(message.raw)

    def _recover_expired(self) -> None:
        for path in self._queue.taken.iterdir():
            deadline, _, name = path.name.partition("-")
            if float(deadline) < time.time():
                with suppress(FileNotFoundError):
                    path.rename(self._queue.again / name)
