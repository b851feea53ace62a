"""Declares queues, exchanges and bindings."""

from collections.abc import Mapping
from typing import Any

from pika import spec
from pika.channel import Channel

from ackwire.broker import BrokerError, BrokerRefused, ConnectionLost
from ackwire_rabbitmq.options import RabbitOptions
from ackwire_rabbitmq.session import ChannelClosed, Session

# Refusals that end by themselves: a node comes back, the exclusive consumer leaves.
_PASSING = ("exclusive use", "down or inaccessible", "due to timeout", "process is stopped")


def refusal(closed: ChannelClosed) -> BrokerError:
    """What a closed channel means to someone who is setting up."""
    passing = any(words in str(closed) for words in _PASSING)
    return (ConnectionLost if passing else BrokerRefused)(str(closed))


class Topology:
    """Works on a channel of its own, because each refusal closes one."""

    def __init__(self, session: Session, options: RabbitOptions) -> None:
        self._session = session
        self._options = options
        self._channel: Channel | None = None

    def declare_exchanges(self) -> None:
        for exchange in self._options.exchanges:
            self._call(
                "exchange_declare",
                exchange.name,
                exchange.type,
                durable=True,
                arguments=exchange.arguments,
            )

    def declare_source(self, queue: str) -> None:
        self.declare_exchanges()
        if arguments := self._options.queue_arguments:
            self._check_dead_letter_exchange(arguments)
            self._call("queue_declare", queue, durable=True, arguments=arguments)
        else:
            self.ensure_queue(queue)
        for binding in self._options.bindings:
            self._call("queue_bind", queue, binding.exchange, binding.key, binding.arguments)

    def ensure_queue(self, queue: str) -> None:
        """Create it if it is missing, and otherwise leave it as it is."""
        if not self._exists("queue_declare", queue):
            arguments = self._options.queue_arguments
            try:
                self._call("queue_declare", queue, durable=True, arguments=arguments)
            except ChannelClosed:
                # Another client may have been quicker, with other arguments.
                if not self._exists("queue_declare", queue):
                    raise

    def _check_dead_letter_exchange(self, arguments: Mapping[str, Any]) -> None:
        exchange = arguments.get("x-dead-letter-exchange")
        if (
            exchange
            and isinstance(exchange, str)
            and not self._exists("exchange_declare", exchange)
        ):
            raise BrokerRefused(
                f"the dead-letter exchange {exchange!r} does not exist, so RabbitMQ would drop "
                "rejected messages; create it, or list it in options.exchanges"
            )

    def _exists(self, declare: str, name: str) -> bool:
        try:
            self._call(declare, name, passive=True)
        except ChannelClosed as closed:
            # Any other refusal means that it is locked or hidden, and using it will tell.
            return closed.code != spec.NOT_FOUND
        return True

    def _call(self, method: str, *args: Any, **keywords: Any) -> None:
        if self._channel is None or not self._channel.is_open:
            self._channel = self._session.channel()
        self._session.call(self._channel, getattr(self._channel, method), *args, **keywords)
