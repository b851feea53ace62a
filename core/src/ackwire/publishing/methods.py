"""The ways to publish, which a `Publisher` and a `subscriber` both have."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Unpack

from ackwire.codecs.decoder import PLAIN, Decoder, cached_parser
from ackwire.codecs.encoder import Encoder, waiting
from ackwire.model.keywords import PublishKeywords
from ackwire.model.message import Message
from ackwire.model.outgoing import Outgoing
from ackwire.publishing.outcomes import Failures
from ackwire.publishing.requests import Requests

REQUEST_SECONDS = 30.0
_CHUNK_MESSAGES = 2000
_CHUNK_BYTES = 16 * 2**20


class Publishing(ABC):
    """Each call returns once the broker has confirmed.

    It raises `PublishError` for a refused message, `ConnectionLost` for a broker out of reach
    (the message may have arrived all the same) and `BrokerRefused` for a wrong password.
    """

    outgoing: Callable[..., Outgoing] = Outgoing
    """Makes an `Outgoing` with this publisher's codecs. It takes the arguments of `publish`."""
    codecs = PLAIN
    _encoder: Encoder | None = None

    def _use_codecs(self, codecs: Decoder) -> None:
        self.codecs = codecs
        if encoder := Encoder.of(codecs):
            self._encoder, self.outgoing = encoder, encoder.outgoing

    @property
    @abstractmethod
    def requests(self) -> Requests:
        """What keeps the open requests."""

    @abstractmethod
    def send(self, messages: Sequence[Outgoing]) -> Failures:
        """Returns the refused ones by position, where `publish_many` raises."""

    @abstractmethod
    def asend(self, messages: Sequence[Outgoing]) -> Awaitable[Failures]:
        """`send` for an event loop. The publish may already have begun, so await it at once."""

    def publish_many(self, messages: Iterable[Outgoing]) -> int:
        """Pipelined, in order and in bounded memory. Returns how many there were."""
        count = 0
        for chunk in chunks(messages):
            count = _confirmed(count, chunk, self.send(chunk))
        return count

    async def apublish_many(self, messages: Iterable[Outgoing]) -> int:
        count = 0
        for chunk in chunks(messages):
            count = _confirmed(count, chunk, await self.asend(chunk))
        return count

    def publish(self, destination: str, body: object, **keywords: Unpack[PublishKeywords]) -> None:
        alone = [self.outgoing(destination, body, **keywords)]
        _confirmed(0, alone, self.send(alone))

    async def apublish(
        self, destination: str, body: object, **keywords: Unpack[PublishKeywords]
    ) -> None:
        alone = [self.outgoing(destination, body, **keywords)]
        _confirmed(0, alone, await self.asend(alone))

    def request(
        self,
        destination: str,
        body: object,
        *,
        timeout: float = REQUEST_SECONDS,
        **keywords: Unpack[PublishKeywords],
    ) -> Message:
        """Publish, and return the reply. Raises `TimeoutError` if none comes in time."""
        request = self.outgoing(destination, body, **keywords)
        if self._encoder:
            self._encoder.finish(request)
        return self.requests.ask(self._as_request(request), timeout)

    async def arequest(
        self,
        destination: str,
        body: object,
        *,
        timeout: float = REQUEST_SECONDS,
        **keywords: Unpack[PublishKeywords],
    ) -> Message:
        request = self.outgoing(destination, body, **keywords)
        if self._encoder and waiting([request]):
            await asyncio.to_thread(self._encoder.finish, request)
        reply = await self.requests.aask(self._as_request(request), timeout)
        if self._encoder and self.codecs.body_waits(reply):
            await asyncio.to_thread(self.codecs.body, reply)  # So that `decode` need not wait.
        return reply

    def decode(self, reply: Message, annotation: Any = Any) -> Any:
        """The body of a reply, read with this publisher's codec as a `payload` would be."""
        return cached_parser(self.codecs, annotation)(reply)

    def _as_request(self, outgoing: Outgoing) -> Outgoing:
        outgoing.role = "request"
        return outgoing


def chunks(messages: Iterable[Outgoing]) -> Iterator[list[Outgoing]]:
    chunk: list[Outgoing] = []
    size = 0
    for message in messages:
        chunk.append(message)
        size += len(message.body)
        if len(chunk) >= _CHUNK_MESSAGES or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _confirmed(before: int, chunk: Sequence[Outgoing], failures: Failures) -> int:
    total = before + len(chunk)
    if not failures:
        return total
    first = min(failures)
    if total == 1:
        raise failures[first]
    raise type(failures[first])(
        f"message {before + first + 1} was refused: {failures[first]}; of the first {total},"
        f" {total - len(failures)} were confirmed, and no more were sent"
    ) from failures[first]
