"""A member of a consumer group.

Each assigned partition is a stream. An acknowledgement stores its position in librdkafka, which
commits it in the background, before it gives the partition up, and on closing. Every callback runs
inside a poll, and must not raise: the poll would drop the records that it has collected.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka import Message as Record

from ackwire.broker import (
    Acks,
    BrokerError,
    BrokerRefused,
    ConnectionLost,
    Consumer,
    Depth,
    Link,
    Message,
    Stream,
    Subscription,
)
from ackwire_kafka.connection import MISSING, Connection, translate
from ackwire_kafka.message import KafkaMessage
from ackwire_kafka.settings import Settings
from ackwire_kafka.surveyor import Surveyor
from ackwire_kafka.topics import Partition, is_pattern, partition_of

# A poll cannot be interrupted, and does not return for a callback.
_LONGEST_POLL_SECONDS = 0.15
# Pausing throws away what librdkafka has fetched, and resuming is slow. So a short wait for room
# is spent not polling at all.
_PAUSE_AFTER_SECONDS = 1.0
_COMMIT_AGAIN_SECONDS = 0.05
_CLOSE_SECONDS = 5.0
_REBALANCING = frozenset(
    {
        KafkaError.REBALANCE_IN_PROGRESS,
        KafkaError.ILLEGAL_GENERATION,
        KafkaError.STALE_MEMBER_EPOCH,
        KafkaError._NO_OFFSET,
    }
)


def _listed(partitions: Iterable[Partition]) -> list[TopicPartition]:
    return [TopicPartition(*partition) for partition in partitions]


def _names(partitions: Iterable[Partition]) -> str:
    return ", ".join(f"{topic}/{number}" for topic, number in sorted(partitions))


class KafkaConsumer(Consumer):
    interruptible = False

    def __init__(self, settings: Settings, subscription: Subscription, link: Link) -> None:
        self._settings, self._subscription, self._link = settings, subscription, link
        self._streams: dict[Partition, Stream] = {}
        self._positions: dict[Partition, int] = {}
        """The offset to commit, for each assigned partition that has been heard from."""
        self._confirmed: dict[Partition, int] = {}
        self._behind: set[Partition] = set()
        """Those whose end has not been reached since they were assigned or resumed."""
        self._paused: set[Partition] = set()
        """librdkafka keeps a pause across assignments, so this may hold some that are not ours."""
        self._full_since: float | None = None
        self._rebalanced = self._closed = False
        self._commit_error: int | None = None
        self._connection = Connection(settings)
        properties = settings.consumer(subscription.group) | {"on_commit": self._on_commit}
        self._client = self._connection.new_client(confluent_kafka.Consumer, properties)
        self._surveyor = Surveyor(settings)
        self.ready = False
        self._await_assignment()
        try:
            self._subscribe()
        except BaseException:
            self.close()
            raise

    def _subscribe(self) -> None:
        self._connection.establish(self._client)
        sources = list(dict.fromkeys(self._subscription.sources))
        try:
            for topic in sources:
                if not is_pattern(topic) and not self._exists(topic):
                    if not self._subscription.browsing:
                        raise ConnectionLost(f"the Kafka topic {topic} does not exist")
                    self._joined_at = 0.0
                    return
            self._client.subscribe(sources, self._on_assign, self._on_revoke, self._on_lost)
        except KafkaException as error:
            raise translate(error.args[0], f"subscribing to {', '.join(sources)}") from None

    def _exists(self, topic: str) -> bool:
        error = self._client.list_topics(topic, self._settings.options.timeout).topics[topic].error
        if error is not None and error.code() not in MISSING:
            raise KafkaException(error)
        return error is None

    # Fetching.

    def poll(self, room: int, timeout: float) -> list[Message]:
        try:
            messages = self._fetch(room, timeout) if room else self._stand_by()
            if topic := self._surveyor.replaced_topic(self._streams):
                self._rewind(topic)
        except KafkaException as error:
            raise translate(error.args[0]) from None
        self._connection.check()
        if self._rebalanced:
            self._rebalanced = False
            messages = [message for message in messages if message.stream.live]
        self.expecting = bool(room and self._behind)
        # A browser takes a quiet second for the end, so it must first hear from every partition.
        unheard = self._subscription.browsing and len(self._positions) < len(self._streams)
        self.ready = not unheard and time.monotonic() >= self._joined_at
        return messages

    def _fetch(self, room: int, timeout: float) -> list[Message]:
        self._full_since = None
        if self._paused and (resumed := self._paused & self._streams.keys()):
            self._client.resume(_listed(resumed))
            self._paused -= resumed
            self._behind |= resumed
        if records := self._client.consume(room, 0):
            return self._messages(records)
        # `consume` would wait for a full batch; `poll` returns with the first record.
        first = self._client.poll(min(timeout, _LONGEST_POLL_SECONDS))
        if first is None:
            return []
        messages = self._messages([first])
        return messages + self._messages(self._client.consume(room - 1, 0))

    def _stand_by(self) -> list[Message]:
        """Stay in the group, and take nothing."""
        now = time.monotonic()
        if self._full_since is None:
            self._full_since = now
        if now - self._full_since < _PAUSE_AFTER_SECONDS:
            return []
        if flowing := self._streams.keys() - self._paused:
            self._client.pause(_listed(flowing))
            self._paused |= flowing
        record = self._client.poll(0)
        return [] if record is None else self._messages([record])

    def _messages(self, records: Sequence[Any]) -> list[Message]:
        streams = self._streams
        if (
            self._rebalanced
            or len(self._positions) < len(streams)
            or any(map(Record.error, records))
        ):
            records = [record for record in records if self._admit(record)]
        return [
            KafkaMessage(record.value() or b"", record, streams[record.topic(), record.partition()])
            for record in records
        ]

    def _admit(self, record: Any) -> bool:
        """Whether this is a message of ours. Errors and ends of partitions come as records too."""
        error = record.error()
        if error is not None and error.code() != KafkaError._PARTITION_EOF:
            self._on_consume_error(error, record.topic())
            return False
        partition = record.topic(), record.partition()
        if partition not in self._streams:
            return False
        if partition not in self._positions:
            # Commit the starting point: a group that began at the end would otherwise skip, after
            # a crash, all that it had not yet acknowledged.
            self._store(partition, record.offset())
        if error is not None:
            self._behind.discard(partition)
        return error is None

    def _on_consume_error(self, error: KafkaError, topic: str | None) -> None:
        if error.code() == KafkaError._MAX_POLL_EXCEEDED:
            self._link.report(BrokerError(f"Kafka: {error.str()}"))
        elif error.code() in MISSING and topic and is_pattern(topic):
            self._link.report(BrokerError(f"no Kafka topic matches {topic} yet"))
            # With nothing to subscribe to, there will be no assignment.
            if len(self._subscription.sources) == 1:
                self._joined_at = 0.0
        else:
            # Going on could skip what librdkafka failed to read. Start over from the last commit.
            self._connection.fail(translate(error, f"reading {topic}" if topic else "Kafka"))

    # Rebalancing.

    def _await_assignment(self) -> None:
        """The newer group protocol says nothing to a member for which no partition is left."""
        patience = math.inf if self._settings.classic_protocol else self._settings.options.timeout
        self._joined_at = time.monotonic() + patience

    def _on_assign(self, _: object, assigned: list[TopicPartition]) -> None:
        if self._closed:
            return
        for partition in map(partition_of, assigned):
            self._streams[partition] = self._link.open_stream(Acks.POSITION, partition)
            self._behind.add(partition)
        self._joined_at = 0.0

    def _on_revoke(self, _: object, revoked: list[TopicPartition]) -> None:
        self._give_up(revoked, self._settings.drain_seconds)

    def _on_lost(self, _: object, lost: list[TopicPartition]) -> None:
        if partitions := self._give_up(lost, drain_seconds=0):
            self._await_assignment()
            self._link.report(BrokerError(f"dropped from the group; lost {_names(partitions)}"))

    def _give_up(self, given_up: list[TopicPartition], drain_seconds: float) -> set[Partition]:
        if self._closed:
            return set()
        partitions = set(map(partition_of, given_up)) & self._streams.keys()
        self._rebalanced = True
        try:
            streams = [self._streams[partition] for partition in partitions]
            self._link.retire(streams, drain_seconds=drain_seconds)
        except BrokerError as error:
            self._connection.fail(error)
        for partition in partitions:
            del self._streams[partition]
            self._positions.pop(partition, None)
            self._confirmed.pop(partition, None)
        self._behind -= partitions
        return partitions

    # Committing.

    def ack(self, messages: Sequence[Message], contiguous: bool) -> None:
        last = messages[-1].raw
        self._store((last.topic(), last.partition()), last.offset() + 1, last.leader_epoch())

    def _store(self, partition: Partition, offset: int, leader_epoch: int | None = None) -> None:
        """The leader's epoch lets the next reader notice a log that was truncated meanwhile."""
        entry = TopicPartition(
            *partition, offset, leader_epoch=-1 if leader_epoch is None else leader_epoch
        )
        try:
            self._client.store_offsets(offsets=[entry])
        except KafkaException as error:
            raise translate(error.args[0], f"storing the offset of {_names([partition])}") from None
        self._positions[partition] = offset

    def _rewind(self, topic: str) -> None:
        """Undo whatever we committed, for the topic that is gone, on the one that took its name."""
        for partition in self._streams:
            if partition[0] == topic:
                self._store(partition, 0)
        self._confirmed.clear()
        reason = f"the Kafka topic {topic} was deleted and created again; starting it afresh"
        try:
            self.confirm((), self._settings.options.timeout)
        except BrokerError as error:
            reason += f" ({error})"
        raise ConnectionLost(reason)

    def confirm(self, messages: Sequence[Message], timeout: float) -> None:
        """Commit, then read the offsets back: a synchronous commit has no time limit."""
        deadline = time.monotonic() + timeout
        while due := dict(self._positions.items() - self._confirmed.items()):
            offsets = [TopicPartition(*partition, offset) for partition, offset in due.items()]
            try:
                self._client.commit(offsets=offsets, asynchronous=True)
                found = self._client.committed(
                    _listed(due), max(0.001, deadline - time.monotonic())
                )
            except KafkaException as error:
                reason = error.args[0].str()
                raise BrokerError(f"could not commit {_names(due)}: {reason}") from None
            self._confirmed |= {partition_of(each): each.offset for each in found}
            if due.items() <= self._confirmed.items():
                return
            # A group refuses commits for a moment while it rebalances.
            if time.monotonic() + 2 * _COMMIT_AGAIN_SECONDS > deadline:
                raise BrokerError(f"Kafka did not accept the commit of {_names(due)}")
            time.sleep(_COMMIT_AGAIN_SECONDS)

    def _on_commit(self, error: KafkaError | None, partitions: list[TopicPartition]) -> None:
        error = error or next((each.error for each in partitions if each.error), None)
        code, previous = error.code() if error else None, self._commit_error
        self._commit_error = code
        # The next background commit tries again, so each run of failures is told once.
        if error is None or code == previous or code in _REBALANCING or self._closed:
            return
        failure = translate(error, "committing")
        if isinstance(failure, BrokerRefused) or code in MISSING:
            self._connection.fail(failure)
        else:
            self._link.report(BrokerError(str(failure)))

    def depth(self) -> Depth:
        fetched = self._client.position(_listed(self._streams))
        return self._surveyor.depth(fetched, self._positions)

    def close(self) -> None:
        """librdkafka's own close has no time limit, so it gets a thread that can be left behind."""
        self._closed = True
        leaving = threading.Thread(target=self._leave, name="ackwire-kafka-close", daemon=True)
        leaving.start()
        if not self._connection.down:
            leaving.join(min(self._settings.options.timeout, _CLOSE_SECONDS))

    def _leave(self) -> None:
        self._surveyor.close()
        if self._connection.down and self._streams:
            # Wait for the coordinator. If we vanished unheard, our last acknowledgements would be
            # lost, and the group would keep our partitions idle until the session expired.
            with contextlib.suppress(KafkaException):
                self._client.committed(_listed(self._streams), self._settings.session_seconds)
        self._client.close()
