"""Consumes one destination on one connection. The ack ids end with it, and so does the consumer.

On the wire every subscription is `client-individual`. A cumulative ack there would also settle
messages that are still running, and `auto` has no prefetch limit.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from ackwire.broker import (
    Acks,
    Action,
    BrokerError,
    ConnectionLost,
    Consumer,
    Effect,
    Link,
    Message,
    Subscription,
    Url,
)
from ackwire_stomp.destinations import is_transient, on_the_wire, queue_name, undeclared
from ackwire_stomp.message import Origin, StompMessage, finder
from ackwire_stomp.options import StompOptions
from ackwire_stomp.session import ErrorFrame, Session

_PREFETCH_HEADERS = ("prefetch-count", "activemq.prefetchSize")
# A limit can never be lowered, so it stays small until the runtime has seen some sizes.
_FIRST_PREFETCH = 8
_MOST_PREFETCH = 32766
# The headers by which an answer names its message, and where the message has their values.
_REFERENCES = {
    "1.1": [("message-id", finder("message-id")), ("subscription", finder("subscription"))],
    "1.2": [("id", finder("ack"))],
}
_find_redelivered = finder("redelivered")


class StompConsumer(Consumer):
    def __init__(
        self, url: Url, options: StompOptions, subscription: Subscription, link: Link
    ) -> None:
        self._link = link
        self._headers = dict(options.subscribe_headers)
        self._id = self._headers.pop("id", subscription.group)
        """A durable subscription is found again by this."""
        self._references = _REFERENCES[options.version]
        self._browsing = subscription.browsing
        self._taking = True
        self._again: list[Message] = []
        self._owed: list[Message] = []
        """Of a transient subscription: taken, and acknowledged once there is room for more."""
        self._seen_any = self._answered = False
        source = subscription.sources[0]
        self._transient = is_transient(source, self._headers)
        self._session = session = Session(url, options)
        self._one_queue = one_queue = session.rabbitmq and queue_name(source) is not None
        self._grows = one_queue and not (self._headers.keys() & {"prefetch-count", "exclusive"})
        self._prefetch = min(link.window, _FIRST_PREFETCH if self._grows else _MOST_PREFETCH)
        if subscription.browsing and not self._grows:
            self._prefetch = _MOST_PREFETCH
        self._destination = on_the_wire(source, session.rabbitmq)
        try:
            self._start(url, options)
        except ErrorFrame as error:
            raise error.as_refusal() from error
        # RabbitMQ makes a new `message-id` for each delivery.
        origin = Origin(source, one_queue, "amqp-message-id" if session.rabbitmq else "message-id")
        acks = Acks.NONE if self._transient else Acks.ANY_ORDER
        self._stream = link.open_stream(acks, origin, None if self._grows else self._prefetch)

    def _start(self, url: Url, options: StompOptions) -> None:
        try:
            self._first_subscription()
        except ErrorFrame as error:
            declaring = self._session.rabbitmq and self._destination.startswith("/queue/")
            has_arguments = any(name.startswith("x-") for name in self._headers)
            if not (declaring and (error.other_arguments or error.forbidden)) or has_arguments:
                raise
            self._session = Session(url, options)
            self._destination = undeclared(self._destination)
            self._first_subscription()

    def _first_subscription(self) -> None:
        with ExitStack() as undo:
            undo.callback(self._session.close)
            self._subscribe(str(self._id), self._prefetch)
            self._session.await_receipts()
            undo.pop_all()

    def _subscribe(self, name: str, prefetch: int) -> None:
        headers = dict.fromkeys(_PREFETCH_HEADERS, str(prefetch)) | self._headers
        receipt = self._session.receipt()
        self._session.protocol.subscribe(
            self._destination, name, "client-individual", headers, receipt=receipt
        )

    def poll(self, room: int, timeout: float) -> list[Message]:
        session = self._session
        if room and self._grows and self._seen_any:
            self._grow()
        try:
            if room and self._owed:
                owed, self._owed = self._owed, []
                self._answer("ACK", owed)
            session.flush()
        except ConnectionLost:
            # These will not come again. The next poll raises.
            if not (self._transient and session.messages):
                raise
        if not (session.read() or session.messages or self._again):
            self._link.doorbell.wait(timeout, session)
            session.read()
        while session.unreadable:
            session.unreadable.popleft()
            reason = "stomp.py cannot read a message with a NUL in a header; it stays unsettled"
            self._link.report(BrokerError(reason))
        return self._take()

    def ack(self, messages: Sequence[Message], contiguous: bool) -> None:
        self._answer("ACK", messages)

    def apply(self, action: Action, messages: Sequence[Message]) -> None:
        if action.effect is Effect.DISCARD:
            self._answer("NACK", messages, requeue="false")
        elif action.effect is Effect.RELEASE and not self._taking:
            # They return when we disconnect. Refused, they would only come straight back to us,
            # and after UNSUBSCRIBE the running calls could not be acknowledged.
            pass
        elif self._session.rabbitmq:
            self._answer("NACK", messages, requeue="true")
        elif self._taking:
            # What NACK does is up to the server, and ActiveMQ takes it for "never again".
            self._again += [StompMessage(old.body, old.raw, self._stream, True) for old in messages]

    def confirm(self, messages: Sequence[Message], timeout: float) -> None:
        # The server works in order, and an empty transaction changes nothing.
        session = self._session
        closing = not (self._taking or messages)
        if closing and self._answered and session.rabbitmq and not self._transient:
            self._catch_up()
        session.protocol.begin("confirm")
        session.protocol.abort("confirm", receipt=session.receipt())
        session.await_receipts(timeout)

    def stop(self) -> list[Message]:
        self._grows = False
        if self._transient:
            # What was sent to us is gone with the connection, so let it all arrive.
            self.confirm((), 0)
        arrived = self._take()
        self._taking = False
        return arrived

    def close(self) -> None:
        self._session.close()

    def _grow(self) -> None:
        """A queue's subscriptions share one channel, so another one adds to the prefetch limit."""
        wanted = self._link.window
        if wanted > self._prefetch:
            if self._browsing:
                wanted = max(wanted, 2 * self._prefetch)
            more = min(wanted - self._prefetch, _MOST_PREFETCH)
            self._prefetch += more
            # A short id, because each delivery and each ack repeats it.
            self._subscribe(f"+{self._prefetch}", more)

    def _catch_up(self) -> None:
        """RabbitMQ holds answers back while a quorum queue is behind, and drops them at the end.

        Subscribing and unsubscribing wait for the queue. The latter sends what is on its way to
        the back, but another subscription to a topic would get a queue of its own.
        """
        if self._one_queue:
            self._headers.pop("prefetch-count", None)
            self._subscribe("+last", 1)
        else:
            self._session.protocol.unsubscribe(str(self._id))

    def _take(self) -> list[Message]:
        waiting, stream = self._session.messages, self._stream
        frames = [waiting.popleft() for _ in range(len(waiting))]
        if not self._taking:
            return []
        arrived, self._again = self._again, []
        arrived += [
            StompMessage(body, head, stream, _find_redelivered(head)[:1] == [b"true"])
            for body, head in frames
        ]
        self._seen_any |= bool(frames)
        if self._transient:
            self._owed += arrived
        return arrived

    def _answer(self, command: str, messages: Sequence[Message], **extra: str) -> None:
        self._answered = True
        for message in messages:
            headers = extra.copy()
            for name, find in self._references:
                headers[name] = find(message.raw)[0].decode(errors="replace")
            self._session.send_escaped(command, headers)
        self._session.flush()
