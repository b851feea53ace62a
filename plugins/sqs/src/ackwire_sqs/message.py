"""A delivery."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from time import monotonic
from typing import Any

from ackwire.broker import Message, Stream
from ackwire_sqs import encoding, groups, limits, sns
from ackwire_sqs.encoding import Content


class SqsMessage(Message):
    """Its `raw` is the dictionary that boto3 returns for it."""

    __slots__ = ("__weakref__", "content", "group_mates", "queue", "received_at", "renewed_at")

    def __init__(
        self, content: Content, raw: dict[str, Any], stream: Stream, queue: str, now: float
    ) -> None:
        super().__init__(content.body, raw, stream)
        self.redelivered = self.delivery_count > 1
        self.content = content
        self.queue = queue
        self.received_at = self.renewed_at = now
        self.group_mates: set[SqsMessage] | None = None
        """On a FIFO queue: those of its fetch and message group that SQS still waits for."""

    @property
    def receipt(self) -> str:
        return str(self.raw["ReceiptHandle"])

    @property
    def source(self) -> str:
        return self.queue

    @property
    def id(self) -> str:
        return str(self.raw["MessageId"])

    @property
    def position(self) -> str:
        return self.id

    @property
    def message_group(self) -> str | None:
        group: str | None = self._attributes.get("MessageGroupId")
        return group

    @property
    def key(self) -> str | bytes | None:
        key = super().key
        return groups.key_of(self.message_group) if key is None else key

    @property
    def partition(self) -> Hashable:
        return (self.queue, self.message_group) if self.queue.endswith(limits.FIFO) else None

    @property
    def is_null(self) -> bool:
        return self.content.is_null

    @property
    def delivery_count(self) -> int:
        return int(self._attributes.get("ApproximateReceiveCount", 1))

    @property
    def first_delivered_at(self) -> float | None:
        return int(self._attributes.get("ApproximateFirstReceiveTimestamp", 0)) / 1000 or None

    @property
    def meta(self) -> Mapping[str, Any]:
        return {
            "receive_count": self.delivery_count,
            "timestamp": int(self._attributes.get("SentTimestamp", 0)),
            "message_group": self.message_group,
        }

    def header_items(self) -> Iterable[tuple[str, Any]]:
        return self.content.headers

    def data_types(self) -> dict[str, str]:
        """Such as `Number`, by the header's name."""
        attributes = self.raw.get("MessageAttributes", {})
        return {name: attribute["DataType"] for name, attribute in attributes.items()}

    @property
    def _attributes(self) -> Mapping[str, str]:
        found: Mapping[str, str] = self.raw.get("Attributes", {})
        return found


def messages_of(
    found: Iterable[dict[str, Any]], queue: str, stream: Stream, unwrap: bool
) -> list[SqsMessage]:
    """What one request has received. `unwrap` opens the envelopes of SNS."""
    messages, now = [], monotonic()
    for raw in found:
        content = encoding.decode(raw["Body"], raw.get("MessageAttributes", {}))
        content = sns.unwrapped(content) if unwrap else content
        messages.append(SqsMessage(content, raw, stream, queue, now))
    if queue.endswith(limits.FIFO):
        mates: defaultdict[str | None, set[SqsMessage]] = defaultdict(set)
        for message in messages:
            message.group_mates = mates[message.message_group]
            message.group_mates.add(message)
    return messages
