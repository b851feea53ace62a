"""What a subscriber knows about its session at the broker, from one connection to the next."""

import contextlib
import hashlib
import json
from pathlib import Path


class Session:
    def __init__(
        self, broker: str, client_id: str, group: str, filters: list[str], folder: Path | None
    ) -> None:
        """With a `folder`, `served` outlasts the process."""
        self.client_id = client_id
        self.group = group
        self.filters = filters
        self.seen = False
        """Whether this process has had the session."""
        self.served: list[str] = []
        """The filters whose retained messages have all been handled, which 3.1.1 cannot tell."""
        name = hashlib.sha256(f"{broker} {client_id}".encode()).hexdigest()[:32]
        self._record = folder and folder / f"mqtt-{name}.json"
        if self._record:
            with contextlib.suppress(OSError, ValueError, TypeError):
                self.served = [str(name) for name in json.loads(self._record.read_bytes())]

    def record(self, served: list[str]) -> None:
        """If it cannot be written, the worst that follows is a repeat."""
        if served != self.served:
            self.served = served
            if self._record:
                with contextlib.suppress(OSError):
                    self._record.parent.mkdir(parents=True, exist_ok=True)
                    self._record.write_text(json.dumps(served))
