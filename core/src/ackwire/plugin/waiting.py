"""The part of the plugin contract that lets a retry outlive the process.

A plugin that overrides nothing has its waiting messages held, with their state in `state_dir`.
"""

import math
from collections.abc import Mapping
from typing import Protocol

from ackwire.model.message import Message
from ackwire.model.retries import LongWaits, RetryState


class Waiting(Protocol):
    """For a broker on which a wait of over ten seconds can leave the process."""

    long_waits: LongWaits = "held"
    """With `parked`, the core stores copies through `derive("dead_letter")` and reads them back.
    With `delayed`, it gives the message back with `Action.delay` and `Action.failures`."""
    longest_wait: float = math.inf
    """A retry schedule with a longer wait, in seconds, is refused."""
    finds_destinations: bool = False
    """Whether its consumers can answer `has_destination` every few seconds. Where the broker
    `fans_out`, that lets a replayed dead letter reach its own group alone."""
    for_parking: bool = False
    """Set by the core: it stores parked copies, which need not be kept once acknowledged."""

    def retry_destination(self, group: str, tier: str) -> str:
        """Name one of the group's destinations for parked copies."""
        return f"{group}.retry.{tier}"


class RetryKeeping(Protocol):
    """For a consumer whose broker knows something of a message's retries, or parks copies."""

    flags_redelivery: bool = True
    """Whether every message that comes again has `redelivered`. Only those are looked up."""
    stores_failures: bool = False
    """For `delayed` waits: whether `retry_state` gives `Action.failures` back. If not, the core
    works them out from `Message.delivery_count` and `Message.first_delivered_at`."""
    delays_freely: bool = True
    """False if a message that the broker delays takes room from others, or uses up a limit."""
    look_interval: float = 5.0
    """Seconds between calls of `has_destination`."""

    def save_retries(self, states: Mapping[Message, RetryState]) -> None:
        """Store these with the broker, for whichever consumer gets those held messages next."""
        return

    def retry_state(self, message: Message) -> RetryState | None:
        """What `save_retries` or `Action.failures` stored about a redelivered message."""
        return None

    def has_destination(self, name: str) -> bool | None:
        """Whether that retry destination exists. Create nothing. None means that we cannot ask."""
        return None
