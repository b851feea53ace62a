"""Publishing to channels and to streams."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from redis import ResponseError

from ackwire.broker import (
    TRACE_HEADERS,
    Begun,
    BrokerRefused,
    ConnectionLost,
    Outgoing,
    Producer,
    PublishError,
    to_bytes,
)
from ackwire_redis.connection import Command, Connection, translated
from ackwire_redis.streams import BODY

# Redis disconnects a client that sends a longer string, unless it was configured otherwise.
_LONGEST_BODY_BYTES = 512 * 2**20
_PIPELINE_BYTES = 2**20
_COMMAND_BYTES = 256


class RedisProducer(Producer):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @abstractmethod
    def _command(self, message: Outgoing) -> Command:
        """Raise `PublishError` for a message that cannot be sent."""

    def _unheard(self, reply: object) -> bool:
        return False

    def send(self, messages: Sequence[Outgoing]) -> Mapping[int, PublishError]:
        refused: dict[int, PublishError] = {}
        commands: dict[int, Command] = {}
        size = 0
        for position, message in enumerate(messages):
            try:
                if len(message.body) > _LONGEST_BODY_BYTES:
                    raise PublishError(f"Redis takes at most {_LONGEST_BODY_BYTES} bytes")
                commands[position] = self._command(message)
            except PublishError as error:
                refused[position] = error
            size += len(message.body) + _COMMAND_BYTES
            if size >= _PIPELINE_BYTES or position == len(messages) - 1:
                self._connection.send(*commands.values())
                refused |= self._refusals(messages, commands)
                commands, size = {}, 0
        return refused

    def begin(self, message: Outgoing) -> Begun | None:
        try:
            self._connection.send(self._command(message))
        except PublishError:
            return None
        # redis-py does not show its socket.
        return Begun(partial(self._refusals, [message], [0]))

    def _refusals(
        self, messages: Sequence[Outgoing], sent: Collection[int]
    ) -> dict[int, PublishError]:
        return {
            position: _refusal(messages[position], reply)
            for position, reply in zip(sent, self._connection.replies(len(sent)), strict=True)
            if isinstance(reply, ResponseError) or self._unheard(reply)
        }

    def close(self) -> None:
        self._connection.close()


def _refusal(message: Outgoing, reply: object) -> PublishError:
    if not isinstance(reply, ResponseError):
        return PublishError(f"nobody is subscribed to {message.destination}")
    reason = translated(reply)
    # A full server refuses this message. After a failover, another connection may take it.
    if isinstance(reason, ConnectionLost) and reply.status_code != "OOM":
        raise reason
    return PublishError(f"cannot publish to {message.destination}: {reason}")


class ChannelProducer(RedisProducer):
    def __init__(self, connection: Connection, *, needs_listener: bool) -> None:
        super().__init__(connection)
        self._needs_listener = needs_listener

    def _command(self, message: Outgoing) -> Command:
        # A copy loses them instead: it could never be sent otherwise.
        if message.origin is None and any(
            name not in TRACE_HEADERS for name, _ in message.headers_with_key()
        ):
            raise PublishError('Pub/Sub carries no key or headers; options.mode = "stream" does')
        return b"PUBLISH", message.destination.encode(errors="surrogateescape"), message.body

    def _unheard(self, reply: object) -> bool:
        return self._needs_listener and reply == 0


class StreamProducer(RedisProducer):
    def _command(self, message: Outgoing) -> Command:
        fields = [
            b"" if part is None else to_bytes(part)
            for header in message.headers_with_key()
            for part in header
        ]
        key = message.destination.encode(errors="surrogateescape")
        return b"XADD", key, b"*", *fields, BODY, message.body

    def create(self, destination: str) -> None:
        kind = self._connection.call("TYPE", destination).decode()
        if kind not in ("stream", "none"):
            raise BrokerRefused(f"the key {destination} holds a {kind}, not a stream")
