"""Commits the progress of the assigned partitions, and so learns whether the cluster works.

librdkafka commits a stored offset in the background, before it gives the partition up, and on
closing. It does so only if the offset has grown, so any other change is committed from here.
"""

import math
import time
from collections.abc import Collection, Iterable

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from ackwire.broker import BrokerError, BrokerRefused, ConnectionLost, Link
from ackwire_kafka.connection import MISSING, Connection, translate
from ackwire_kafka.options import KafkaOptions
from ackwire_kafka.reader import Reader
from ackwire_kafka.topics import Partition, listed, names, partition_of

# A broker's offset.metadata.max.bytes is 4096 by default, and the client adds a NUL.
_METADATA_CHARACTERS = 4095
RETRY_SECONDS = 0.05
REBALANCING = frozenset(
    {KafkaError.REBALANCE_IN_PROGRESS, KafkaError.ILLEGAL_GENERATION, KafkaError.STALE_MEMBER_EPOCH}
)


class Committer:
    def __init__(
        self,
        client: Consumer,
        readers: dict[Partition, Reader],
        connection: Connection,
        link: Link,
        options: KafkaOptions,
    ) -> None:
        self._client, self._readers, self._connection = client, readers, connection
        self._link, self._options = link, options
        self._limit = _METADATA_CHARACTERS
        self._changed: set[Partition] = set()
        """The partitions with progress that librdkafka will not commit by itself."""
        self._unconfirmed: set[Partition] = set()
        self._error: int | None = None
        self._sent_at = self._quiet_since = time.monotonic()
        self._unanswered_since = self._unknown_since = math.inf

    @property
    def is_answered(self) -> bool:
        """False while the group's coordinator is gone, or has too few replicas to commit."""
        return time.monotonic() - self._unanswered_since < self._options.timeout

    def opened(self, partition: Partition) -> None:
        """The partition's progress is new, and stands where the group's commit does."""
        self.changed([partition])

    def advanced(self, partition: Partition) -> None:
        """Store the partition's new position, for librdkafka to commit in the background."""
        self._store([partition], self._limit)
        self._changed.discard(partition)
        self._unconfirmed.add(partition)

    def changed(self, partitions: Collection[Partition]) -> None:
        self._changed.update(partitions)
        self._unconfirmed.update(partitions)

    def forget(self, partitions: Collection[Partition]) -> None:
        self._changed.difference_update(partitions)
        self._unconfirmed.difference_update(partitions)
        if not self._readers:
            self._unanswered_since = self._unknown_since = math.inf

    def commit_due(self, now: float) -> None:
        if now - self._sent_at < self._options.commit_interval:
            return
        self._check_health(now)
        if self._changed:
            self.commit(list(self._changed))
            self._sent_at = now

    def _check_health(self, now: float) -> None:
        if self._readers and now - self._quiet_since > self._options.heartbeat:
            # Commit as a health check: a cluster that cannot write still answers other requests.
            self._changed.update(self._readers)
            self._quiet_since, self._unanswered_since = now, min(self._unanswered_since, now)

    def commit(self, partitions: Collection[Partition]) -> None:
        """Send a commit of these partitions, without waiting for the answer."""
        if partitions:
            self._client.commit(offsets=self._store(partitions, self._limit), asynchronous=True)
            self._changed.difference_update(partitions)

    def hand_over(self, partitions: Collection[Partition]) -> None:
        """The last commit of these. librdkafka waits for its answer before it gives them up."""
        self.commit(partitions)

    def close(self) -> None:
        return

    def confirm(self, timeout: float) -> None:
        """Commit, then read the offsets back: a synchronous commit has no time limit."""
        deadline = time.monotonic() + timeout
        while due := list(self._unconfirmed):
            # The broker's reason for a refusal does not reach us here. It may be the metadata.
            has_time = deadline - time.monotonic() > timeout / 2
            sent = self._store(due, self._limit if has_time else 0)
            try:
                self._client.commit(offsets=sent, asynchronous=True)
                found = self._client.committed(listed(due), max(0.001, deadline - time.monotonic()))
            except KafkaException as error:
                raise BrokerError(f"could not commit {names(due)}: {error.args[0].str()}") from None
            by_partition = {partition_of(entry): entry for entry in found}
            for ours in sent:
                theirs = by_partition[partition_of(ours)]
                if theirs.offset == ours.offset and theirs.metadata in (ours.metadata, None, ""):
                    self.forget([partition_of(ours)])
            if not self._unconfirmed:
                return
            # A group refuses commits for a moment while it rebalances.
            if time.monotonic() + 2 * RETRY_SECONDS > deadline:
                raise BrokerError(f"Kafka did not accept the commit of {names(self._unconfirmed)}")
            time.sleep(RETRY_SECONDS)

    def _store(self, partitions: Collection[Partition], limit: int) -> list[TopicPartition]:
        entries = [self._entry(partition, limit) for partition in partitions]
        try:
            self._client.store_offsets(offsets=entries)
        except KafkaException as error:
            raise translate(error.args[0], f"storing the offset of {names(partitions)}") from None
        return entries

    def _entry(self, partition: Partition, limit: int) -> TopicPartition:
        progress = self._readers[partition].progress
        if metadata := progress.metadata(limit):
            return TopicPartition(*partition, progress.position, metadata, progress.leader_epoch)
        return TopicPartition(*partition, progress.position, leader_epoch=progress.leader_epoch)

    def on_commit(self, error: KafkaError | None, entries: Iterable[TopicPartition]) -> None:
        error = error or next((entry.error for entry in entries if entry.error), None)
        code = error.code() if error else None
        if code == KafkaError._NO_OFFSET:
            return
        previous, self._error = self._error, code
        if error is None or code in REBALANCING:
            self._note_answer()
        if error is None:
            return
        self._check_membership(error)
        self.changed(self._readers.keys() & map(partition_of, entries))
        if code == KafkaError.OFFSET_METADATA_TOO_LARGE:
            self._limit //= 2
        # The commit is tried again, so each run of failures is told once.
        elif code != previous and code not in REBALANCING:
            failure = translate(error, "committing")
            if isinstance(failure, BrokerRefused) or code in MISSING:
                self._connection.fail(failure)
            else:
                self._link.report(BrokerError(str(failure)))

    def _note_answer(self) -> None:
        self._quiet_since = time.monotonic()
        self._unanswered_since = self._unknown_since = math.inf

    def _check_membership(self, refusal: KafkaError) -> None:
        """After an outage, librdkafka may keep its partitions although the group has dropped it."""
        if refusal.code() == KafkaError.UNKNOWN_MEMBER_ID and self._readers:
            now = time.monotonic()
            self._unknown_since = min(self._unknown_since, now)
            if now - self._unknown_since > self._options.timeout:
                self._connection.fail(ConnectionLost("the Kafka group no longer knows this member"))
