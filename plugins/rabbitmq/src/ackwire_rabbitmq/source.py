"""One source queue, on a channel of its own. Its delivery tags mean nothing on any other."""

import math
from collections.abc import Sequence
from time import monotonic
from typing import Any

from pika import BasicProperties
from pika.channel import Channel

from ackwire.broker import Acks, Action, ConnectionLost, Effect, Link, Message, Subscription
from ackwire_rabbitmq.message import RabbitMessage
from ackwire_rabbitmq.options import RabbitOptions
from ackwire_rabbitmq.resizer import RECHECK_SECONDS, PrefetchResizer
from ackwire_rabbitmq.session import Session

_MOST_PREFETCH = 65535
# Below this, too few acks could gather to be worth their wait.
_LOW_PREFETCH = 16
_NOTHING_ON_ITS_WAY_SECONDS = 0.5


class Source:
    """Its prefetch limit is the whole window, so that it is not slowed by idle sources."""

    def __init__(
        self,
        session: Session,
        options: RabbitOptions,
        subscription: Subscription,
        link: Link,
        queue: str,
    ) -> None:
        self._session = session
        self._link = link
        self._queue = queue
        self._most = min(subscription.max_prefetch, _MOST_PREFETCH)
        self._by_hand = subscription.ack == "manual"
        self._check_seconds = options.heartbeat
        self.stream = link.open_stream(Acks.ANY_ORDER, queue)
        self.unsettled = 0
        self._stopping = False
        """If set, further deliveries and released messages wait in `_released`."""
        self._arrived: list[Message] = []
        self._released: list[Any] = []
        self._got_any = self._cancelled = False
        self._near_limit = False
        """Whether the last fetch brought us near the prefetch limit."""
        self._quiet_since = math.inf
        """Since when nothing has come although there was room for it."""
        self._channel = session.channel()
        self._channel.add_on_cancel_callback(self._on_cancel)
        self.resizer = PrefetchResizer(
            session, self._channel, queue, options, self._on_delivery, link.window, self._most
        )
        if self.resizer.fixed:
            self.stream.window = self.resizer.prefetch
        # A quorum queue says yes before its replicas have agreed, but the next answer waits for it.
        self._started = self.round_trip()

    @property
    def ready(self) -> bool:
        return bool(self._started) or self._got_any

    @property
    def is_closed(self) -> bool:
        return self._channel.is_closed

    @property
    def is_at_a_low_limit(self) -> bool:
        """The limit rises only with a backlog, so requests that come in turn leave it at 1."""
        return _LOW_PREFETCH > self.unsettled >= self.resizer.prefetch

    def has_news(self) -> bool:
        """Whether `take` has something to return or to raise."""
        return bool(self._arrived) or self._cancelled or not self._channel.is_open

    def check(self) -> None:
        self._session.check(self._channel)

    def take(self) -> list[Message]:
        """What has arrived. Raises if no more can."""
        self.check()
        if self._cancelled:
            raise ConnectionLost(
                f"RabbitMQ cancelled the consumer of {self._queue!r}: the queue was deleted or "
                "has moved, or a message was held for longer than consumer_timeout"
            )
        if not self._arrived:
            self._note_quiet()
        return self._hand_over()

    def stop(self) -> list[Message]:
        self._stopping = True
        return self._hand_over()

    def ack(self, messages: Sequence[Message], contiguous: bool) -> None:
        self.check()
        self.unsettled -= len(messages)
        resizer = self.resizer
        if resizer.needs_widening and not self.unsettled and len(messages) >= resizer.prefetch:
            # All that it could be sent is handled, so there is nothing to overtake.
            resizer.widen()
        if contiguous and not self._released:
            self._channel.basic_ack(messages[-1].raw[0].delivery_tag, multiple=True)
        else:
            for message in messages:
                self._channel.basic_ack(message.raw[0].delivery_tag)

    def apply(self, action: Action, message: Message) -> None:
        self.check()
        self.unsettled -= 1
        deliver = message.raw[0]
        if action.effect is not Effect.RELEASE:
            # Unlike a nack, a reject counts towards a delivery limit on every version.
            requeue = action.effect is Effect.REQUEUE
            self._channel.basic_reject(deliver.delivery_tag, requeue=requeue)
        elif self._stopping:
            self._released.append(deliver)
        else:
            self._channel.basic_nack(deliver.delivery_tag)

    def round_trip(self) -> list[object]:
        """Make a request that changes nothing. The list that is returned gets the answer.

        A channel works in order, so that answer shows that the server has all earlier acks.
        """
        answers: list[object] = []
        self.check()
        self._channel.basic_qos(prefetch_count=self.resizer.prefetch, callback=answers.append)
        return answers

    def prepare_to_close(self) -> None:
        if self._got_any:
            self.resizer.await_last_deliveries(self._released)

    def release(self) -> None:
        """Stop consuming, and requeue what was kept for the closing of the channel to return."""
        self.resizer.cancel()
        for tag in sorted(deliver.delivery_tag for deliver in self._released):
            self._channel.basic_nack(tag)
        self._released.clear()

    def set_paused(self, paused: bool) -> None:
        wanted = 1 if paused else min(self._link.window, self._most)
        self.resizer.resize(wanted, self._served, idle=True)

    def follow_window(self) -> float:
        """Bring the prefetch limit near the window. Return how long a poll may wait."""
        resizer, held = self.resizer, self.unsettled
        wanted = min(self._link.window, self._most)
        if resizer.needs_widening and self._by_hand and held and not self._link.uncalled:
            # No ack may come before more messages do, and the calls at least keep their order.
            resizer.widen()
        if resizer.fixed or wanted == resizer.prefetch:
            return math.inf
        if wanted > resizer.prefetch:
            far_off = wanted >= min(1.5 * resizer.prefetch, self._most)
            worthwhile = held >= resizer.prefetch or (far_off and self._near_limit)
        else:
            # All that is on its way has to be read first, and must fit in the window.
            all_here = resizer.prefetch <= held + wanted
            quiet = monotonic() - self._quiet_since > _NOTHING_ON_ITS_WAY_SECONDS
            far_off = 2 * wanted <= resizer.prefetch
            worthwhile = far_off and (all_here or (quiet and resizer.is_drained()))
        if worthwhile:
            self._near_limit = False
            resizer.resize(wanted, self._served)
        # While the limit holds messages back, no arrival would end the wait.
        return RECHECK_SECONDS if wanted > held >= resizer.prefetch else math.inf

    def _note_quiet(self) -> None:
        """A queue that has lost most of its replicas looks just like an empty one."""
        now = monotonic()
        if self.unsettled >= self.resizer.prefetch or self._link.room_bytes <= 0:
            self._quiet_since = math.inf
        elif now - self._quiet_since > self._check_seconds and not self._stopping:
            self.resizer.check_quorum()
            self._quiet_since = now
        else:
            self._quiet_since = min(self._quiet_since, now)

    def _served(self, consumer_tag: str) -> bool:
        return any(message.raw[0].consumer_tag == consumer_tag for message in self._arrived)

    def _hand_over(self) -> list[Message]:
        arrived, self._arrived = self._arrived, []
        if arrived:
            self.unsettled += len(arrived)
            self._near_limit = 2 * self.unsettled >= self.resizer.prefetch
            self._got_any = True
            self._quiet_since = math.inf
        return arrived

    def _on_delivery(
        self, _channel: Channel, deliver: Any, properties: BasicProperties, body: bytes
    ) -> None:
        if self._stopping:
            self._released.append(deliver)
        else:
            raw = (deliver, properties)
            self._arrived.append(RabbitMessage(body, raw, self.stream, deliver.redelivered))

    def _on_cancel(self, _frame: object) -> None:
        self._cancelled = True
