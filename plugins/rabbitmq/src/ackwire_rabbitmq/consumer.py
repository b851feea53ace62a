"""Consumes the source queues on one connection, and decides when to read from it."""

import math
from collections.abc import Sequence
from itertools import chain, zip_longest
from time import monotonic

from ackwire.broker import Action, BrokerError, Consumer, Depth, Link, Message, Subscription
from ackwire_rabbitmq.options import RabbitOptions
from ackwire_rabbitmq.refusals import ChannelClosed
from ackwire_rabbitmq.session import Session
from ackwire_rabbitmq.source import Source
from ackwire_rabbitmq.topology import Topology

_PAUSED_AFTER_SECONDS = 0.5
# Closing returns messages to their places, while a quorum queue puts a refused one last. So a
# stopping consumer gives the close this long to come.
_RELEASE_AFTER_SECONDS = 1.0
# The server drops a connection on which one write is stuck for 30 seconds.
_LONGEST_UNREAD_SECONDS = 10.0


class RabbitConsumer(Consumer):
    look_interval = 3600.0  # The server logs an error for each queue that it does not find.

    def __init__(
        self, session: Session, options: RabbitOptions, subscription: Subscription, link: Link
    ) -> None:
        self._session = session
        self._link = link
        self._topology = Topology(session, options)
        self._keep_alive_seconds = min(options.heartbeat / 2, 1.0)
        self._keep_alive_at = self._must_read_at = 0.0
        self._release_at: float | None = None
        self._no_room_since = math.inf
        self._paused = False
        self._depth = Depth()
        try:
            self._topology.declare_sources(subscription.sources)
            self._sources = [
                Source(session, options, subscription, link, queue)
                for queue in subscription.sources
            ]
        except ChannelClosed as closed:
            raise closed.during_set_up() from closed
        self._by_stream = {source.stream: source for source in self._sources}
        self.ready = False
        self.delivery_limit = options.most_deliveries
        self.releases_at_once = not self._sources[0].resizer.fixed
        session.wake_on(link.doorbell)

    def poll(self, room: int, timeout: float) -> list[Message]:
        if self._release_at is None:
            timeout = min(timeout, self._follow_window(room))
        elif (left := self._release_at - monotonic()) > 0:
            timeout = min(timeout, left)
        else:
            for source in self._sources:
                source.release()
        if room or self._release_at is not None or self._link.room_bytes > 0:
            self._must_read_at = monotonic() + timeout + _LONGEST_UNREAD_SECONDS
            self._session.listen(timeout, self._has_news)
        else:
            self._hold_back(timeout)
        arrived = _interleaved([source.take() for source in self._sources])
        self.awaits_answers = any(source.is_at_a_low_limit for source in self._sources)
        self.ready = self.ready or all(source.ready for source in self._sources)
        return arrived

    def ack(self, messages: Sequence[Message], contiguous: bool) -> None:
        self._keep_alive_at = 0.0
        self._by_stream[messages[0].stream].ack(messages, contiguous)

    def apply(self, action: Action, messages: Sequence[Message]) -> None:
        self._keep_alive_at = 0.0
        for message in messages:
            self._by_stream[message.stream].apply(action, message)

    def confirm(self, messages: Sequence[Message], timeout: float) -> None:
        sources = self._sources
        answers = [source.round_trip() for source in sources]
        answered = self._session.within(
            timeout, lambda: all(answers) or any(source.is_closed for source in sources)
        )
        for source in sources:
            source.check()
        if not answered:
            raise BrokerError(f"RabbitMQ did not confirm the acks within {timeout:g} s")
        if self._release_at is not None and not messages:
            for source in sources:
                source.prepare_to_close()

    def stop(self) -> list[Message]:
        self._release_at = monotonic() + _RELEASE_AFTER_SECONDS
        return _interleaved([source.stop() for source in self._sources])

    def has_destination(self, name: str) -> bool | None:
        # Answered behind the deliveries that are on their way, as in `depth`.
        return self._link.room_bytes > 0 and self._topology.shows_queue(name)

    def depth(self) -> Depth:
        # Answered behind the deliveries that are on their way, so only ask if we can take those.
        if self._link.room_bytes > 0:
            self._depth = Depth(sum(one.resizer.counts().message_count for one in self._sources))
        return self._depth

    def close(self) -> None:
        self._session.close()

    def _has_news(self) -> bool:
        return any(map(Source.has_news, self._sources))

    def _hold_back(self, timeout: float) -> None:
        """Leave the socket unread, since a prefetch limit cannot count bytes.

        Writing acks and heartbeats takes a turn of pika's loop, which reads a little too.
        """
        now = monotonic()
        if now >= self._must_read_at:
            self._session.within(0.1, self._has_news)
            self._must_read_at = now + _LONGEST_UNREAD_SECONDS
        if now >= self._keep_alive_at:
            self._session.turn(0)
            self._keep_alive_at = now + self._keep_alive_seconds
        if not self._has_news():
            self._link.doorbell.wait(min(timeout, self._keep_alive_at - now))

    def _follow_window(self, room: int) -> float:
        """Return how long the poll may wait. No room while we hold nothing means a pause."""
        if room:
            self._no_room_since = math.inf
            self._set_paused(False)
        elif not any(source.unsettled for source in self._sources):
            self._no_room_since = min(self._no_room_since, monotonic())
            if monotonic() - self._no_room_since > _PAUSED_AFTER_SECONDS:
                self._set_paused(True)
        return math.inf if self._paused else min(map(Source.follow_window, self._sources))

    def _set_paused(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            for source in self._sources:
                source.set_paused(paused)


def _interleaved(fetches: list[list[Message]]) -> list[Message]:
    """One message of each source in turn."""
    if len(fetches) == 1:
        return fetches[0]
    return [one for one in chain.from_iterable(zip_longest(*fetches)) if one is not None]
