"""Publishes persistent messages, each confirmed by a receipt."""

from collections import deque
from collections.abc import Mapping, Sequence

from ackwire.broker import (
    Begun,
    BrokerRefused,
    Outgoing,
    Producer,
    PublishError,
    Url,
    to_bytes,
)
from ackwire_stomp.destinations import on_the_wire, undeclared
from ackwire_stomp.message import PLAIN_VALUE, StompMessage, headers_of
from ackwire_stomp.options import StompOptions
from ackwire_stomp.session import ErrorFrame, Session

_WRITE_EVERY = 100
_MOST_KNOWN_DESTINATIONS = 10_000
_AMQP_PROPERTIES = frozenset(
    {"content-type", "content-encoding", "correlation-id", "reply-to", "type", "app-id"}
)


def _check_short_strings(headers: Mapping[str, str]) -> None:
    """RabbitMQ would store a longer one, and then be unable to deliver it over AMQP."""
    for name, value in headers.items():
        if len(to_bytes(value if name in _AMQP_PROPERTIES else name)) > 255:
            raise PublishError(f"RabbitMQ has 255 bytes for the header {name[:40]!r}")


class StompProducer(Producer):
    def __init__(self, url: Url, options: StompOptions, *, always_declares: bool) -> None:
        self._url = url
        self._options = options
        self._always_declares = always_declares
        self._headers = {"persistent": "true"} | {
            name: str(value) for name, value in options.send_headers.items()
        }
        self._known: dict[str, str] = {}
        """Destinations that have taken a message, each with its name on the wire."""
        self._session = Session(url, options)

    def send(self, messages: Sequence[Outgoing]) -> Mapping[int, PublishError]:
        if self._known and self._always_declares and self._session.rabbitmq:
            # It declares a queue once for each connection, and drops what comes after a deletion.
            self._known.clear()
            self._reconnect()
        refused: dict[int, PublishError] = {}
        unsent = deque(range(len(messages)))
        while unsent:
            # An ERROR need not say which frame it means, so a new destination is tried alone.
            run = []
            while unsent and messages[unsent[0]].destination in self._known:
                run.append(unsent.popleft())
            doubtful = self._pipeline(messages, run, refused) if run else [unsent.popleft()]
            refused |= self._send_each(messages, doubtful)
        return refused

    def begin(self, message: Outgoing) -> Begun | None:
        session, route = self._session, self._known.get(message.destination)
        if route is None or self._always_declares:
            return None
        try:
            self._write(message, route, 0)
        except PublishError:
            return None
        session.flush()
        return Begun(
            lambda: self._send_each([message], self._pipeline([message], [], {})),
            session.fileno(),
            lambda: session.read() and not session.awaited,
        )

    def keep_alive(self) -> None:
        self._session.read()
        self._session.flush()

    def close(self) -> None:
        self._session.close()

    def _pipeline(
        self, messages: Sequence[Outgoing], run: list[int], refused: dict[int, PublishError]
    ) -> list[int]:
        """Return the positions whose fate an ERROR has left open."""
        session, unsent = self._session, deque(run)
        try:
            while unsent:
                message = messages[position := unsent.popleft()]
                try:
                    self._write(message, self._known[message.destination], position)
                except PublishError as error:
                    refused[position] = error
                if unsent and len(unsent) % _WRITE_EVERY == 0:
                    # The server starts on these while we encode the next.
                    session.flush()
            session.await_receipts()
        except ErrorFrame:
            doubtful = [*session.awaited.values(), *unsent]
            self._reconnect()
            return doubtful
        return []

    def _send_each(
        self, messages: Sequence[Outgoing], positions: list[int]
    ) -> dict[int, PublishError]:
        refused = {}
        for position in positions:
            try:
                self._send_alone(messages[position])
            except PublishError as error:
                refused[position] = error
        return refused

    def _send_alone(self, message: Outgoing, route: str | None = None) -> None:
        name, session = message.destination, self._session
        route = route or self._known.get(name) or on_the_wire(name, session.rabbitmq)
        try:
            self._write(message, route, 0)
            session.await_receipts()
        except ErrorFrame as error:
            if error.forbidden:
                raise BrokerRefused(str(error)) from error
            if error.passing:
                raise
            self._reconnect()
            if not (error.other_arguments and route.startswith("/queue/")):
                raise PublishError(str(error)) from error
            self._send_alone(message, undeclared(route))
        else:
            if len(self._known) >= _MOST_KNOWN_DESTINATIONS:
                self._known.clear()
            self._known[name] = route

    def _write(self, message: Outgoing, route: str, position: int) -> None:
        session = self._session
        if not PLAIN_VALUE.fullmatch(route):
            raise PublishError(f"{route!r} cannot be a STOMP destination")
        try:
            headers = self._headers | headers_of(message)
        except ValueError as error:
            raise PublishError(f"STOMP cannot carry this: {error}") from error
        if session.rabbitmq and not isinstance(message.origin, StompMessage):
            _check_short_strings(headers)
        headers["content-length"] = str(len(message.body))
        headers["receipt"] = session.receipt(position)
        session.protocol.send(route, message.body, headers=headers)

    def _reconnect(self) -> None:
        self._session.close()
        self._session = Session(self._url, self._options)
