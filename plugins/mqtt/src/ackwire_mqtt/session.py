# mypy: allow-untyped-calls
"""What a subscriber knows about its session at the broker, from one connection to the next."""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Iterable
from pathlib import Path

from paho.mqtt.matcher import MQTTMatcher

from ackwire_mqtt.topics import unshared


class Filters:
    """Tells whether a topic matches any of some sources."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._matcher = MQTTMatcher()
        for source in sources:
            self._matcher[unshared(source)] = True

    def __contains__(self, topic: str) -> bool:
        return any(self._matcher.iter_match(topic))


class Session:
    def __init__(
        self, broker: str, client_id: str, filters: list[str], state_dir: Path | None
    ) -> None:
        self.client_id = client_id
        self.filters = filters
        self.subscription_id = zlib.crc32(json.dumps(sorted(filters)).encode()) % 2**27 + 2**27
        """Marks what these filters deliver on version 5, as against those of an earlier run."""
        self.seen = False
        """Whether this process has had the session."""
        name = hashlib.sha256(f"{broker} {client_id}".encode()).hexdigest()[:32]
        self._record = state_dir and state_dir / f"mqtt-{name}.json"
        self._served: list[str] | None = None

    @property
    def served(self) -> list[str]:
        """The filters whose retained messages have all been handled. 3.1.1 cannot tell us.

        Without the record they are handled again, so failing to keep it does no harm.
        """
        if self._served is None:
            self._served = []
            if self._record:
                with contextlib.suppress(OSError, ValueError, TypeError):
                    self._served = [str(name) for name in json.loads(self._record.read_bytes())]
        return self._served

    @served.setter
    def served(self, filters: list[str]) -> None:
        if filters != self.served:
            self._served = filters
            if self._record:
                with contextlib.suppress(OSError):
                    self._record.parent.mkdir(parents=True, exist_ok=True)
                    self._record.write_text(json.dumps(filters))
