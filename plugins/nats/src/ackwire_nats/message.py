"""A delivery. Its reply subject, to which verbs go, also holds its metadata."""

from collections.abc import Iterable, Mapping
from typing import Any

from ackwire.broker import Message


class NatsMessage(Message):
    """`raw` is nats-py's `Msg`."""

    __slots__ = ()

    @property
    def source(self) -> str:
        subject: str = self.raw.subject
        return subject

    @property
    def id(self) -> str:
        metadata = self.raw.metadata
        return f"{metadata.stream}:{metadata.sequence.stream}"

    @property
    def meta(self) -> Mapping[str, Any]:
        metadata = self.raw.metadata
        return {
            "stream": metadata.stream,
            "consumer": metadata.consumer,
            "sequence": metadata.sequence.stream,
            "consumer_sequence": metadata.sequence.consumer,
            "deliveries": metadata.num_delivered,
            "pending": metadata.num_pending,
            "timestamp": metadata.timestamp,
        }

    def header_items(self) -> Iterable[tuple[str, Any]]:
        return self.raw.headers.items() if self.raw.headers else ()
