"""A delivery's fields, and the headers of a message to publish."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ackwire.broker import Message, Outgoing, PublishError, text_or_bytes, to_bytes
from ackwire_stomp import frames

# Headers that the protocol or a server acts on. They are a message's `meta`, and a user's header
# of such a name travels behind a prefix, so that it stays mere text.
_RESERVED = frozenset(
    {"destination", "message-id", "subscription", "ack", "receipt", "transaction"}
    | {"content-length", "redelivered", "persistent", "priority", "timestamp", "expires"}
    | {"expiration", "user-id", "amqp-message-id", "x-delivery-count", "original-destination"}
    | {"durable", "auto-delete", "exclusive", "x-queue-name", "x-queue-type", "CC", "BCC"}
    | {"x-expires", "x-message-ttl", "x-max-length", "x-max-length-bytes", "x-max-priority"}
    | {"x-dead-letter-exchange", "x-dead-letter-routing-key", "transformation", "amq-msg-type"}
)
_PREFIX = "ackwire-header-"
_COPIED = ("priority", "amqp-message-id")


class Origin(NamedTuple):
    """A stream's label."""

    source: str
    one_queue: bool
    """Whether all of its messages come from `source` itself, whatever they were sent to."""
    id_header: bytes


class StompMessage(Message):
    """`raw` is the frame's head."""

    __slots__ = ()

    @property
    def _origin(self) -> Origin:
        assert isinstance(self.stream.label, Origin)
        return self.stream.label

    @property
    def source(self) -> str:
        source, one_queue, _ = self._origin
        destination = None if one_queue else frames.header(self.raw, b"destination")
        if destination is None:
            return source
        return destination if source.startswith("/") else destination.removeprefix("/queue/")

    @property
    def id(self) -> str | None:
        return frames.header(self.raw, self._origin.id_header)

    @property
    def meta(self) -> Mapping[str, Any]:
        headers = frames.headers(self.raw).items()
        return {name: text_or_bytes(value) for name, value in headers if name in _RESERVED}

    def header_items(self) -> Iterable[tuple[str, Any]]:
        for name, value in frames.headers(self.raw).items():
            if name not in _RESERVED:
                plain = name.removeprefix(_PREFIX)
                yield plain if plain in _RESERVED else name, value


def headers_of(message: Outgoing) -> dict[str, str]:
    """With the names escaped. stomp.py escapes the values."""
    headers = {}
    if isinstance(message.origin, StompMessage):
        meta = message.origin.meta
        headers = {name: frames.text(to_bytes(meta[name])) for name in _COPIED if name in meta}
    for name, value in message.headers_with_key():
        if not name:
            raise PublishError("a STOMP header needs a name")
        wire_name = _PREFIX + name if name in _RESERVED else frames.escape_name(name)
        headers[wire_name] = "" if value is None else frames.text(to_bytes(value))
    if message.priority is not None:
        priority = str(message.priority)
        if not (priority.isdecimal() and int(priority) <= 255):
            raise PublishError(f"a STOMP priority is a number from 0 to 255, not {priority!r}")
        headers["priority"] = str(int(priority))
    return headers
