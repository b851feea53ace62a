"""The declaration."""

import os
import secrets
import socket
from fnmatch import fnmatchcase
from pathlib import Path
from typing import ClassVar

from ackwire.broker import (
    STOP,
    Broker,
    ConfigError,
    Consumer,
    Link,
    Producer,
    Purpose,
    Subscription,
    Url,
    Verb,
    leased,
)
from ackwire_redis.connection import Connection
from ackwire_redis.options import RedisOptions
from ackwire_redis.producer import ChannelProducer, StreamProducer
from ackwire_redis.pubsub import ChannelConsumer
from ackwire_redis.streams import StreamConsumer


class RedisBroker(Broker[RedisOptions]):
    api_version = 1
    name = "Redis"
    default_ports: ClassVar = {"redis": 6379, "rediss": 6379}
    options_model = RedisOptions
    verbs = (leased.ACK, leased.NACK, leased.TERM, leased.IN_PROGRESS, STOP)
    many_sources = True
    fans_out = True

    def __init__(self, url: Url, options: RedisOptions, folder: Path) -> None:
        super().__init__(url, options, folder)
        if len(url.hosts) > 1:
            raise ConfigError("a Redis URL has one host")
        if url.query:
            raise ConfigError("a Redis URL has no query; use options")
        if url.path and not (url.path.isascii() and url.path.isdecimal()):
            raise ConfigError("the path of a Redis URL is a database number, as in redis://host/0")
        if url.username and url.password is None:
            raise ConfigError(
                "a Redis URL needs a colon before the password: redis://:PASSWORD@host"
            )
        self._streams = options.mode == "stream"
        self._needs_listener = False
        self.order_by = "none" if self._streams else "source"
        self.shares_work = self._streams
        # It outlives a connection, so that the next one can free what the last one held.
        self._member = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"

    def identity(self) -> object:
        return self.url.addresses(), int(self.url.path or 0)

    def verbs_for(self, ack: str) -> tuple[Verb, ...]:
        return self.verbs if self._streams else (STOP,)

    def derive(self, purpose: Purpose) -> "RedisBroker":
        changes = {"mode": "stream"} if purpose == "dead_letter" else {}
        derived = RedisBroker(self.url, self.options.model_copy(update=changes), self.folder)
        derived._needs_listener = purpose == "replay"
        return derived

    def matches(self, source: str, destination: str) -> bool:
        if source == destination:
            return True
        return not self._streams and fnmatchcase(destination, source.replace("[^", "[!"))

    def consumer(self, subscription: Subscription, link: Link) -> Consumer:
        if not self._streams:
            return ChannelConsumer(self._connection(), subscription, link)
        member = f"{subscription.name}-{self._member}"
        return StreamConsumer(self._connection(), self._connection(), subscription, link, member)

    def producer(self) -> Producer:
        connection = self._connection()
        connection.open()
        # Without credentials nothing has been asked yet. A missing permission for PING is no fault.
        connection.pipeline([("PING",)])
        if self._streams:
            return StreamProducer(connection)
        return ChannelProducer(connection, needs_listener=self._needs_listener)

    def _connection(self) -> Connection:
        return Connection(self.url, self.options)
