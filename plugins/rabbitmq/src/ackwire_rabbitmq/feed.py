"""Keeps the server's prefetch limit near the one that the runtime wants.

RabbitMQ fixes the limit when a consumer starts, so changing it means replacing the consumer:

- The new one starts before the old one is cancelled. An auto-delete queue would not outlive a gap.
- No ack is sent in between, and the queue has a backlog. So the old one has used up its limit and
  nothing is on its way to it, which a quorum queue would take back and deliver out of order.
- With a single active consumer, cancelling would let another process overtake what we still hold.
  AMQP cannot ask for a queue's arguments, so among other consumers the old one goes only after the
  new one has been given a message beside it.
"""

import contextlib
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from pika.channel import Channel

from ackwire_rabbitmq.options import RabbitOptions
from ackwire_rabbitmq.session import ChannelClosed, Session

_TRIAL_SECONDS = 0.25
_DRYING_SECONDS = 2.0
_REST_SECONDS = 0.1
_REST_AFTER_FAILED_TRIAL_SECONDS = 10.0


class Feed:
    def __init__(
        self,
        session: Session,
        channel: Channel,
        queue: str,
        options: RabbitOptions,
        on_delivery: Callable[..., None],
        prefetch: int,
    ) -> None:
        self._session = session
        self._channel = channel
        self._queue = queue
        self._options = options
        self._on_delivery = on_delivery
        self.fixed = bool(options.exclusive or options.arguments.get("x-single-active-consumer"))
        self._shared = False
        """Known to serve several consumers at once."""
        self._rest_until = 0.0
        self.prefetch = prefetch
        self._tag: str | None = self._consume(prefetch)

    def resize(self, prefetch: int, served: Callable[[str], bool], *, idle: bool = False) -> None:
        """Try to. `served` tells if a consumer got a message, `idle` that we hold next to none."""
        if self.fixed or self._tag is None or (not idle and monotonic() < self._rest_until):
            return
        session, channel = self._session, self._channel
        self._rest_until = monotonic() + _REST_SECONDS
        if not (idle or self.look().message_count):
            return
        new = self._consume(prefetch)
        # Two are our own. A quorum queue does not count consumers that wait for their turn.
        if not (idle or self._shared or self.look().consumer_count == 2):
            self._shared = session.within(_TRIAL_SECONDS, lambda: served(new))
            if not self._shared:
                self._rest_until = monotonic() + _REST_AFTER_FAILED_TRIAL_SECONDS
                session.call(channel, channel.basic_cancel, new)
                return
        self.cancel()
        self._tag, self.prefetch = new, prefetch

    def wind_up(self, unsettled: Sequence[Any]) -> None:
        """Before closing, let all arrive that the last acks made room for. `unsettled` grows.

        A channel holds answers back while a quorum queue is behind, and drops them if it closes.
        Starting or cancelling a consumer waits for the queue, so that comes last.
        """
        if self._tag is None:
            # An auto-delete queue has gone by now, and another's exclusive consumer may be there.
            with contextlib.suppress(ChannelClosed):
                self._consume(1)
            return

        def full() -> bool:
            return sum(deliver.consumer_tag == self._tag for deliver in unsettled) >= self.prefetch

        deadline = monotonic() + _DRYING_SECONDS
        while not full() and monotonic() < deadline and self.look().message_count:
            self._session.within(_REST_SECONDS, full)
        self.cancel()

    def look(self) -> Any:
        """The queue's `message_count` and `consumer_count`."""
        channel = self._channel
        return self._session.call(channel, channel.queue_declare, self._queue, passive=True)

    def cancel(self) -> None:
        if self._tag is not None:
            self._session.call(self._channel, self._channel.basic_cancel, self._tag)
            self._tag = None

    def _consume(self, prefetch: int) -> str:
        session, channel = self._session, self._channel
        session.call(channel, channel.basic_qos, prefetch_count=prefetch)
        started = session.call(
            channel,
            channel.basic_consume,
            self._queue,
            self._on_delivery,
            exclusive=self._options.exclusive,
            arguments=self._options.consumer_arguments,
        )
        return str(started.consumer_tag)
