"""What a pool and its workers tell each other, over a socket pair that only they hold."""

from pathlib import Path
from typing import Literal, NamedTuple

from ackwire_ops.view import Snapshot, Verb

NUMBER_VARIABLE = "ACKWIRE_WORKER"
CHANNEL_VARIABLE = "ACKWIRE_WORKER_CHANNEL"


class Briefing(NamedTuple):
    """The first thing that a worker hears: how things stand, whatever the file says by now."""

    path: Path | None
    content: bytes
    paused: frozenset[str]
    stopped: frozenset[str]


class Order(NamedTuple):
    """Each but `quit` is answered, in turn."""

    verb: Verb | Literal["reload", "quit"]
    name: str = ""
    content: bytes = b""


class Report(NamedTuple):
    snapshot: Snapshot
    answer: list[str] | None = None
    """To the oldest open order: the subscribers that it changed."""
    finished: bool = False
    """Its subscribers have ended by themselves or on `quit`, so it is not to be replaced."""
