"""With `exactly_once`: every commit is a transaction, with or without outputs.

An ordinary commit could arrive late, and take back the offsets of a transaction.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from confluent_kafka import Consumer, KafkaError, TopicPartition
from confluent_kafka import Message as Record

from ackwire.broker import (
    BrokerError,
    BrokerRefused,
    ConnectionLost,
    Link,
    Message,
    Outgoing,
    PublishError,
    Stream,
)
from ackwire_kafka.committer import REBALANCING, RETRY_SECONDS, Committer
from ackwire_kafka.connection import Connection, translate
from ackwire_kafka.reader import Reader
from ackwire_kafka.recording import Commit, Recording
from ackwire_kafka.settings import Settings
from ackwire_kafka.topics import Partition, names
from ackwire_kafka.transactional_producer import Aborted, TransactionalProducer

_HAND_OVER_SECONDS = 1.0


class TransactionalCommitter(Committer):
    def __init__(
        self,
        client: Consumer,
        readers: dict[Partition, Reader],
        connection: Connection,
        link: Link,
        settings: Settings,
        group: str,
    ) -> None:
        super().__init__(client, readers, connection, link, settings.options)
        self._producer = TransactionalProducer(settings, settings.transactional_id(group))
        self._most, self._limit = self._limit, self._limit * 3 // 4
        self._recordings: dict[Partition, Recording] = {}
        self._member: str | None = None
        """The id under which the group gave us our partitions."""
        self._asked_about: Sequence[Message] = ()
        """What `unrecordable` got last. A commit of the same list need not sort it again."""
        self._their_records: dict[Partition, list[Any]] = {}

    def opened(self, partition: Partition) -> None:
        super().opened(partition)
        self._recordings[partition] = Recording(self._readers[partition].progress, self._most)
        if len(self._readers) == 1:
            self._member = self._client.memberid()

    def advanced(self, partition: Partition) -> None:
        self.changed([partition])

    def forget(self, partitions: Collection[Partition]) -> None:
        super().forget(partitions)
        for partition in self._recordings.keys() - self._readers.keys():
            del self._recordings[partition]

    def close(self) -> None:
        self._producer.close()

    # Commits without outputs

    def commit(self, partitions: Collection[Partition]) -> None:
        self.changed(partitions)
        self._sent_at = -math.inf

    def commit_due(self, now: float) -> None:
        if now - self._sent_at >= self._options.commit_interval:
            self._producer.keep_alive()
            self._check_health(now)
            if self._changed:
                self._commit_changes()

    def hand_over(self, partitions: Collection[Partition]) -> None:
        self.changed(partitions)
        self._commit_within(_HAND_OVER_SECONDS)

    def confirm(self, timeout: float) -> None:
        if not self._commit_within(timeout):
            raise BrokerError(f"Kafka did not accept the commit of {names(self._changed)}")

    def _commit_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._changed and not self._commit_changes():
            if time.monotonic() + RETRY_SECONDS > deadline:
                return False
            time.sleep(RETRY_SECONDS)
        return True

    def _commit_changes(self) -> bool:
        try:
            self.transact((), ())
        except BrokerError as error:
            if type(error) is not BrokerError:
                raise
            return False
        return True

    # Transactions

    def unrecordable(self, inputs: Sequence[Message]) -> list[Message]:
        cutoffs: dict[Stream, int] = {}
        self._asked_about, self._their_records = inputs, self._by_partition(inputs)
        for partition, records in self._their_records.items():
            reader = self._readers[partition]
            room = self._recordings[partition].room_for(reader.progress, records, self._limit)
            if room < len(records):
                cutoffs[reader.stream] = records[room].offset()
        if not cutoffs:
            return []
        return [one for one in inputs if one.raw.offset() >= cutoffs.get(one.stream, math.inf)]

    def transact(
        self, inputs: Sequence[Message], outputs: Sequence[Outgoing]
    ) -> Mapping[int, PublishError]:
        """As `Consumer.commit`. Whatever else has changed goes with it."""
        records = self._their_records if inputs is self._asked_about else self._by_partition(inputs)
        self._asked_about, self._their_records = (), {}
        commits = self._commits(records)
        offsets = [
            TopicPartition(*partition, progress.position, metadata, progress.leader_epoch)
            for partition, (progress, metadata, _) in commits.items()
        ]
        try:
            refused = self._send(outputs, offsets)
        except Aborted as aborted:
            raise self._after_abort(aborted.reason) from None
        except BrokerError as error:
            # The outcome may be unknown, so nothing more may be committed from here.
            self._connection.fail(error)
            raise
        finally:
            self._sent_at = time.monotonic()
        if not refused:
            for partition, commit in commits.items():
                self._readers[partition].progress = commit.progress
                self._recordings[partition].recorded = commit.recorded
            self.forget(list(self._changed))
            self._error = None
            self._note_answer()
        return refused

    def _by_partition(self, inputs: Sequence[Message]) -> dict[Partition, list[Any]]:
        """Their records, in the order of their offsets."""
        records: defaultdict[Stream, list[Any]] = defaultdict(list)
        for message in inputs:
            records[message.stream].append(message.raw)
        partitions = {reader.stream: partition for partition, reader in self._readers.items()}
        return {
            partitions[stream]: sorted(its_own, key=Record.offset)  # type: ignore[arg-type]
            for stream, its_own in records.items()
        }

    def _commits(self, inputs: Mapping[Partition, list[Any]]) -> dict[Partition, Commit]:
        commits = {}
        for partition in self._changed | inputs.keys():
            progress, records = self._readers[partition].progress, inputs.get(partition, ())
            if commit := self._recordings[partition].commit_for(progress, records, self._limit):
                commits[partition] = commit
            elif records:
                raise BrokerError(f"the commit of {names([partition])} has no room for its inputs")
        return commits

    def _send(
        self, outputs: Sequence[Outgoing], offsets: list[TopicPartition]
    ) -> Mapping[int, PublishError]:
        self._connection.check()
        group = self._client.consumer_group_metadata()
        # The client forgets its id when it is dropped, and the broker does not check one without.
        if not self._member or self._client.memberid() != self._member:
            raise ConnectionLost("dropped from the group; what was not committed will run again")
        return self._producer.transact(outputs, offsets, group)

    def _after_abort(self, reason: KafkaError) -> BrokerError:
        failure = translate(reason, "a transaction was aborted")
        previous, self._error = self._error, reason.code()
        if isinstance(failure, BrokerRefused):
            self._connection.fail(failure)
            return failure
        error = BrokerError(str(failure))
        if reason.code() == KafkaError.OFFSET_METADATA_TOO_LARGE:
            self._limit //= 2
        elif reason.code() not in REBALANCING:
            self._unanswered_since = min(self._unanswered_since, time.monotonic())
            self._check_membership(reason)
            # It is tried again, so each run of failures is told once.
            if reason.code() != previous:
                self._link.report(error)
        return error
