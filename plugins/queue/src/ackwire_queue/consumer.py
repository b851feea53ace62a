"""One service's connection, and how it shares its window between its queues.

Between turns it sleeps until a notification, a known due time or the next poll.
"""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from ackwire.broker import (
    Action,
    BrokerError,
    Consumer,
    Depth,
    Link,
    Message,
    Outgoing,
    PublishError,
    RetryState,
    Stream,
    Subscription,
)
from ackwire_queue.database import Database, DiskFull
from ackwire_queue.message import FAILURES
from ackwire_queue.options import QueueOptions
from ackwire_queue.producer import NoSpace, QueueProducer
from ackwire_queue.reader import LeaseEnded, Reader
from ackwire_queue.schedule import Schedule
from ackwire_queue.stats import combined, delayed_retries, queue_stats

# Counting a long queue may take no more than a fiftieth of the time.
_DEPTH_REST = 50


class _Refused(Exception):
    """Rolls a transaction back."""


class QueueConsumer(Consumer):
    longest_delay = float(2**31)
    stores_failures = True

    def __init__(
        self,
        database: Database,
        queues: Mapping[str, int],
        options: QueueOptions,
        subscription: Subscription,
        link: Link,
        producer: QueueProducer,
    ) -> None:
        """`queues` has the id of each source. The producer is on the same connection."""
        self.lease = options.lease
        # A run is as large as its quotas say, so none of it is surplus.
        self.releases_at_once = options.per_run is None
        self._database = database
        self._link = link
        self._producer = producer
        self._schedule = schedule = Schedule(options, subscription, lambda: link.uncalled)
        self._readers = [
            Reader(database, source, queue, options, subscription, link, schedule)
            for source, queue in queues.items()
        ]
        """The one that has gone longest without a claim comes first."""
        self._by_stream = {reader.stream: reader for reader in self._readers}
        self._depth, self._depth_at = Depth(), 0.0
        self.expecting = any(reader.expects_more for reader in self._readers)

    def poll(self, room: int, timeout: float) -> list[Message]:
        if messages := self._turn(room):
            return messages
        now = time.monotonic()
        timeout = max(min(timeout, *(reader.due_at - now for reader in self._readers)), 0.0)
        pause = self._schedule.pause(now)
        next_up = next((reader for reader in self._readers if reader.can_claim), None)
        if pause or not room:
            self._link.doorbell.wait(min(timeout, pause or timeout))
        elif next_up is None:
            if self._database.wait(self._link.doorbell, timeout):
                return self._turn(room)
        elif next_up.exclusive_ready and self._link.uncalled:
            self._link.doorbell.wait(timeout)
        return []

    def _turn(self, room: int) -> list[Message]:
        now, readers = time.monotonic(), self._readers
        taking = not self._schedule.pause(now) and room > 0
        if any(now >= reader.due_at or (taking and not reader.has_more) for reader in readers):
            notified = self._database.notified()
            for reader in readers:
                reader.refresh_if_due(now, notified=reader.queue in notified)
        # With a full window, what waits would only hide that the subscriber has stalled.
        self.expecting = room > 0 and any(reader.expects_more for reader in readers)
        messages = self._claim(room) if taking else []
        for reader in readers:
            reader.write_pending()
        return messages

    def _claim(self, room: int) -> list[Message]:
        """Divide the room equally between the queues in which messages wait."""
        claimants = [reader for reader in self._readers if reader.can_claim]
        if not claimants:
            return []
        messages: list[Message] = []
        room_bytes = self._link.room_bytes
        for served, reader in enumerate(claimants):
            # An exclusive message waits for this service's own calls too, so it is never
            # prefetched. The other queues wait with it, or its turn might never come.
            exclusive = reader.exclusive_ready
            if exclusive and (messages or self._link.uncalled):
                break
            share = math.ceil((room - len(messages)) / (len(claimants) - served))
            most = self._schedule.most(share, sum(len(one.held) for one in self._readers))
            claimed = reader.claim(most, room_bytes)
            self._readers.remove(reader)
            self._readers.append(reader)
            messages += claimed
            if reader is claimants[-1]:
                break
            room_bytes -= sum(len(message.body) for message in claimed)
            is_full = len(messages) >= room or room_bytes <= 0
            if claimed and (is_full or exclusive or self._schedule.has_runs):
                break
        return messages

    def _grouped(self, messages: Sequence[Message]) -> dict[Reader, Sequence[Message]]:
        groups: defaultdict[Stream, list[Message]] = defaultdict(list)
        for message in messages:
            groups[message.stream].append(message)
        return {self._by_stream[stream]: group for stream, group in groups.items()}

    def ack(self, messages: Sequence[Message], contiguous: bool) -> None:
        self._by_stream[messages[0].stream].ack(messages)

    def apply(self, action: Action, messages: Sequence[Message]) -> None:
        for message in messages:
            self._by_stream[message.stream].apply(action, message)

    def commit(
        self, inputs: Sequence[Message], outputs: Sequence[Outgoing]
    ) -> Mapping[int, PublishError]:
        for reader in self._readers:
            reader.write_pending()
        # Every process takes its queues' locks in the same order.
        groups = sorted(self._grouped(inputs).items(), key=lambda group: group[0].queue)
        try:
            with ExitStack() as transaction:
                for reader, group in groups:
                    transaction.enter_context(reader.acking(group))
                if refused := self._producer.store(outputs):
                    raise _Refused
        except LeaseEnded:
            self.renew(inputs)  # That finds out which, and gives them up.
            raise BrokerError("the lease of a message had ended") from None
        except _Refused:
            self._producer.forget_queues()
            return refused
        except DiskFull as error:
            self._producer.forget_queues()
            self._link.report(NoSpace(str(error)))
            raise BrokerError(str(error)) from None
        for reader, group in groups:
            reader.acked(group)
        return {}

    def confirm(self, messages: Sequence[Message], timeout: float) -> None:
        groups = self._grouped(messages)
        for reader in self._readers:
            reader.confirm(groups.get(reader, ()))

    def retry_state(self, message: Message) -> RetryState:
        failures = message.raw[0][FAILURES]
        return RetryState(failures, calls=failures)

    def renew(self, messages: Sequence[Message]) -> None:
        for reader, group in self._grouped(messages).items():
            reader.renew(group)

    def stop(self) -> list[Message]:
        for reader in self._readers:
            reader.unregister()
        return []

    def depth(self) -> Depth:
        if (began := time.monotonic()) >= self._depth_at:
            counts = combined([queue_stats(self._database, one.queue) for one in self._readers])
            retries = delayed_retries(self._database, [one.queue for one in self._readers])
            self._depth = Depth(counts["waiting"] + counts["delayed"], counts, *retries)
            self._depth_at = began + (time.monotonic() - began) * _DEPTH_REST
        return self._depth

    def close(self) -> None:
        self._database.close()
