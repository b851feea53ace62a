"""A message as publishers send it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Final, Literal, Protocol, TypeVar, Unpack

from ackwire.model.encoding import text_or_bytes, to_bytes
from ackwire.model.keywords import Keywords, sorted_out
from ackwire.model.properties import PROPERTY_HEADERS, properties_in

KEY_HEADER: Final = "ackwire-key"
"""Carries the key on a broker that has no field for one."""
FORWARDED_FROM: Final = "ackwire-forwarded-from"
"""Names the concrete source from which a message was first forwarded."""
TRACE_HEADERS: Final = frozenset({"traceparent", "tracestate"})
"""Tracing adds these to every publish. A broker without headers may leave them out."""


Role = Literal["publish", "emit", "request", "reply"]
OutgoingT = TypeVar("OutgoingT", bound="Outgoing")


class Original(Protocol):
    """What a copy takes from a `Message`, which makes instances of `Outgoing` and so lies above."""

    body: bytes

    @property
    def raw_key(self) -> str | bytes | None: ...

    @property
    def is_null(self) -> bool: ...

    def header_items(self) -> Iterable[tuple[str, Any]]: ...

    def native_properties(self) -> Mapping[str, str | bytes]: ...


class Outgoing:
    """A message to publish. Text is sent as UTF-8, None as a tombstone, other values as JSON."""

    __slots__ = (
        "body",
        "destination",
        "headers",
        "is_null",
        "key",
        "key_value",
        "keywords",
        "native_fields",
        "origin",
        "priority",
        "properties",
        "role",
        "value",
    )

    def __init__(
        self,
        destination: str,
        body: object,
        *,
        key: object = None,
        headers: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None,
        priority: str | int | None = None,
        origin: Any = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        if not isinstance(destination, str):
            raise TypeError(f"the destination must be text, not {type(destination).__name__}")
        self.destination = destination
        self.is_null = body is None
        self.body = body if type(body) is bytes else b"" if body is None else to_bytes(body)
        self.key = None if key is None else to_bytes(key)
        self.value, self.key_value = body, key
        """The body and the key as they were given, for a codec."""
        self.headers: list[tuple[str, Any]] = (
            list(headers.items() if isinstance(headers, Mapping) else headers) if headers else []
        )
        self.priority = priority
        self.origin = origin
        """The `Message` that this copies, so that a plugin can keep its broker's own fields."""
        self.role: Role = "publish"
        """A `reply` goes to a requester's address. If that has gone, drop it and create nothing."""
        properties, others = sorted_out(keywords) if keywords else ({}, {})
        self.keywords: dict[str, Any] = others
        """Such as `ttl`. A producer gets only those in `Broker.publish_keywords`."""
        self.properties: dict[str, str | bytes] = properties
        """A producer gets those in `Broker.native_properties`; the rest are headers by then."""
        self.native_fields: Mapping[str, Any] | None = None
        """When a message returns to its source: its `Message.native_fields`, ahead of `origin`."""

    def delay_from(self, now: float) -> float:
        """The seconds from that Unix time for which `delay=` or `at=` holds it back, or 0."""
        if "at" in self.keywords:
            return max(float(self.keywords["at"].timestamp()) - now, 0.0)
        return float(self.keywords.get("delay", 0.0))

    @classmethod
    def copy_of(cls, message: "Original", destination: str) -> "Outgoing":
        outgoing = cls(
            destination,
            None if message.is_null else message.body,
            key=message.raw_key,
            headers=[item for item in message.header_items() if item[0] != KEY_HEADER],
            origin=message,
        )
        outgoing.properties = dict(message.native_properties())
        return outgoing

    def copy_as(self, kind: type[OutgoingT]) -> OutgoingT:
        """A shallow copy. It is written out, since `copy.copy` is slow with slots."""
        new = kind.__new__(kind)
        new.destination, new.role, new.origin = self.destination, self.role, self.origin
        new.body, new.value, new.is_null = self.body, self.value, self.is_null
        new.key, new.key_value, new.priority = self.key, self.key_value, self.priority
        new.headers, new.properties = self.headers, self.properties
        new.keywords, new.native_fields = self.keywords, self.native_fields
        return new

    def for_broker(self, native: Collection[str]) -> "Outgoing":
        """A copy in which every property that is not among the `native` ones is a header."""
        fitted = self.copy_as(Outgoing)
        carried = properties_in(self.headers) if self.headers else {}
        fitted.properties = {name: one for name, one in self.properties.items() if name in native}
        fitted.headers = self.headers + [
            (PROPERTY_HEADERS[name], value)
            for name, value in self.properties.items()
            if name not in native and name not in carried
        ]
        return fitted

    def __repr__(self) -> str:
        return f"<Outgoing to {self.destination}, {len(self.body)} bytes>"

    def headers_with_key(self) -> list[tuple[str, Any]]:
        """The headers for a broker that has no field for the key."""
        if self.key is None:
            return self.headers
        return [*self.headers, (KEY_HEADER, text_or_bytes(self.key))]
