"""A delivery's fields, and the headers of a message to publish."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes

from stomp.utils import parse_frame

from ackwire.broker import Message, Outgoing, PublishError, text_or_bytes, to_bytes

# Headers that the protocol or a server acts on. They are a message's `meta`.
_RESERVED = frozenset(
    {"destination", "message-id", "subscription", "ack", "receipt", "transaction"}
    | {"content-length", "redelivered", "persistent", "priority", "timestamp", "expires"}
    | {"expiration", "user-id", "amqp-message-id", "x-delivery-count", "original-destination"}
    | {"durable", "auto-delete", "exclusive", "x-queue-name", "x-queue-type", "CC", "BCC"}
    | {"x-expires", "x-message-ttl", "x-max-length", "x-max-length-bytes", "x-max-priority"}
    | {"x-dead-letter-exchange", "x-dead-letter-routing-key", "transformation", "amq-msg-type"}
)
# A user's header that is reserved, or that stomp.py cannot carry, travels percent-encoded behind
# this prefix. So it stays mere text, and no dead letter is ever refused because of it.
_PREFIX = "ackwire-header-"
_COPIED = ("priority", "amqp-message-id")
PLAIN_NAME = re.compile(r"[^\0\r\n:\\\ud800-\udfff]+")
PLAIN_VALUE = re.compile(r"[^\0\r\ud800-\udfff]*")


def finder(name: str) -> Callable[[bytes], list[bytes]]:
    """Finds that header's values in a frame's head, still escaped. The first one counts."""
    return re.compile(rb"\n%b:([^\r\n]*)" % name.encode()).findall


class Origin(NamedTuple):
    """A stream's label."""

    source: str
    one_queue: bool
    """Whether all of its messages come from `source` itself, whatever they were sent to."""
    id_header: str


class StompMessage(Message):
    """`raw` is the frame up to its body."""

    __slots__ = ("_fields",)
    raw: bytes
    _fields: dict[str, str]

    @property
    def fields(self) -> dict[str, str]:
        """All of the frame's headers."""
        if not hasattr(self, "_fields"):
            self._fields = parse_frame(self.raw).headers
        return self._fields

    @property
    def _origin(self) -> Origin:
        assert isinstance(self.stream.label, Origin)
        return self.stream.label

    @property
    def source(self) -> str:
        source, one_queue, _ = self._origin
        destination = None if one_queue else self.fields.get("destination")
        if destination is None:
            return source
        return destination if source.startswith("/") else destination.removeprefix("/queue/")

    @property
    def id(self) -> str | None:
        return self.fields.get(self._origin.id_header)

    @property
    def meta(self) -> Mapping[str, Any]:
        return {name: value for name, value in self.fields.items() if name in _RESERVED}

    def header_items(self) -> Iterable[tuple[str, Any]]:
        for name, value in self.fields.items():
            if name.startswith(_PREFIX):
                plain = unquote(name.removeprefix(_PREFIX), errors="surrogateescape")
                yield plain, text_or_bytes(unquote_to_bytes(value))
            elif name not in _RESERVED:
                yield name, value


def headers_of(message: Outgoing) -> dict[str, str]:
    headers = {}
    if isinstance(message.origin, StompMessage):
        for name in _COPIED:
            if (value := message.origin.fields.get(name)) and PLAIN_VALUE.fullmatch(value):
                headers[name] = value
    for name, given in dict(message.headers_with_key()).items():
        data = b"" if given is None else to_bytes(given)
        value = data.decode(errors="surrogateescape")
        special = name in _RESERVED or name.startswith(_PREFIX)
        if special or not (PLAIN_NAME.fullmatch(name) and PLAIN_VALUE.fullmatch(value)):
            headers[_PREFIX + quote(to_bytes(name))] = quote(data)
        else:
            headers[name] = value
    if message.priority is not None:
        priority = str(message.priority)
        if not (priority.isdecimal() and int(priority) <= 255):
            raise PublishError(f"a STOMP priority is a number from 0 to 255, not {priority!r}")
        headers["priority"] = str(int(priority))
    return headers
