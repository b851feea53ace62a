"""One queue on disk. A message is a file, and every change of state is one atomic rename."""

import re
from pathlib import Path
from typing import Self

from ackwire.broker import BrokerRefused


class Queue:
    def __init__(self, root: Path, name: str) -> None:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError(f"{name!r} is no queue name: use letters, digits, '_', '-' and '.'")
        self.name = name
        self.folder = root / name
        self.new = self.folder / "new"
        self.again = self.folder / "again"
        """Delivered before, and waiting once more."""
        self.taken = self.folder / "taken"
        """Named `DEADLINE-NAME`, so that an old delivery's path leads nowhere."""
        self.archive = self.folder / "archive"
        self.headers = self.folder / "headers"
        """JSON, under the name of the message, if that has any."""

    def create(self) -> Self:
        try:
            for folder in (self.new, self.again, self.taken, self.archive, self.headers):
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BrokerRefused(f"cannot use {self.folder}: {error.strerror}") from error
        return self
