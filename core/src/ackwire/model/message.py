"""Messages as handlers receive them."""

from collections.abc import Coroutine, Hashable, Iterable, Mapping, Sequence
from typing import Any, Final, Unpack

from pydantic_core import from_json

from ackwire.errors import Permanent
from ackwire.model.charsets import declared_charset, decode
from ackwire.model.codes import Code
from ackwire.model.delivery import Fetch, History
from ackwire.model.encoding import text_or_bytes
from ackwire.model.keywords import PublishKeywords
from ackwire.model.outgoing import KEY_HEADER, Outgoing
from ackwire.model.properties import properties_in
from ackwire.model.stream import Stream

BYTE_ORDER_MARK: Final = b"\xef\xbb\xbf"


class Message:
    """One delivery.

    A plugin subclasses it, with `__slots__ = ()`, and reads the broker's fields from `raw` only
    when they are asked for.
    """

    __slots__ = (
        *("_at_most_once", "_fetch", "_history", "_seq", "_state"),
        *("_headers", "attempt", "body", "decoded_key", "raw", "redelivered", "stream"),
    )
    # The engine sets these when the message arrives, and it alone changes them. They are slots
    # here because a second object for each message would cost too much.
    _state: int
    _at_most_once: bool
    _history: History | None
    _fetch: Fetch["Message"]
    _seq: int
    decoded_key: Any
    """With `key_codec`, the runtime sets this before a call, and `key` then gives it."""
    raw_key: str | bytes | None
    """The key as it arrived, whatever `key_codec` makes of it."""

    def __init_subclass__(cls) -> None:
        if "raw_key" not in vars(cls):
            cls.raw_key = cls.key  # type: ignore[assignment]

    def __init__(self, body: bytes, raw: Any, stream: Stream, redelivered: bool = False) -> None:
        self.body = body
        self.raw = raw
        self.stream = stream
        self.redelivered = redelivered
        self.attempt = 0
        """Handler calls for this message, from 1. A retry's count goes on after a restart."""
        self._headers: Mapping[str, Any] | None = None

    # What a plugin overrides.

    @property
    def source(self) -> str:
        """The concrete queue, topic or subject, never a filter."""
        raise NotImplementedError

    @property
    def id(self) -> str | None:
        """An identifier that stays the same when the message is delivered again."""
        return None

    @property
    def position(self) -> str | None:
        """Names its place in its source, if the broker never gives that to another message.

        Where numbering restarts with a recreated source, add the time at which it was stored.
        """
        return None

    @property
    def key(self) -> Any:
        """Text, bytes or None. A handler sees what `key_codec` decodes, if there is one."""
        key = self.headers.get(KEY_HEADER)
        return key if key is None or isinstance(key, str | bytes) else str(key)

    @property
    def partition(self) -> Hashable:
        """What orders messages that have no key, on a broker with partitions."""
        return None

    @property
    def is_null(self) -> bool:
        """A tombstone. Its body is empty."""
        return False

    @property
    def meta(self) -> Mapping[str, Any]:
        """The broker's own fields."""
        return {}

    def header_items(self) -> Iterable[tuple[str, Any]]:
        """Every header, repeated names too. Values may still be bytes."""
        return ()

    def native_properties(self) -> Mapping[str, str | bytes]:
        """The standard properties that are set in fields of the broker's own, by their names."""
        return {}

    def native_fields(self) -> Mapping[str, Any]:
        """What else the broker needs to make this same message again, as JSON values.

        A dead letter stores them, and its replay has them as `Outgoing.native_fields`.
        """
        return {}

    @property
    def delivery_count(self) -> int:
        """Deliveries so far, this one included. See `delivery_limit` and `stores_failures`."""
        return 1

    @property
    def first_delivered_at(self) -> float | None:
        """As Unix time, if the broker says."""
        return None

    # What every message has.

    @property
    def kind(self) -> type["Message"]:
        """The plugin's class, also for a message that has come back from a retry destination."""
        return type(self)

    @property
    def group(self) -> str:
        """That of the subscriber which received it."""
        return self._fetch.responder.group

    @property
    def properties(self) -> dict[str, str | bytes]:
        """The standard properties that it has, from the broker's fields or else its headers."""
        carried = properties_in(self.headers.items())
        return carried | dict(self.native_properties())

    @property
    def content_type(self) -> str | bytes | None:
        return self.properties.get("content_type")

    @property
    def content_encoding(self) -> str | bytes | None:
        return self.properties.get("content_encoding")

    @property
    def correlation_id(self) -> str | bytes | None:
        return self.properties.get("correlation_id")

    @property
    def reply_to(self) -> str | bytes | None:
        return self.properties.get("reply_to")

    @property
    def message_id(self) -> str | bytes | None:
        return self.properties.get("message_id")

    @property
    def headers(self) -> Mapping[str, Any]:
        """The last of a repeated name wins. A value that is not UTF-8 stays bytes."""
        if self._headers is None:
            self._headers = {name: text_or_bytes(value) for name, value in self.header_items()}
        return self._headers

    @property
    def first_polled(self) -> bool:
        return self._seq == self._fetch.first

    @property
    def last_polled(self) -> bool:
        return self._seq == self._fetch.last

    def text(self, encoding: str | None = None) -> str:
        """By default in the charset of its content type, or else UTF-8."""
        return self.body.decode(encoding) if encoding else decode(self.body, self.content_type)

    def json(self) -> Any:
        try:
            return from_json(self.body.removeprefix(BYTE_ORDER_MARK))
        except ValueError:
            # Only now, since reading the headers costs more than parsing most bodies.
            if not declared_charset(self.content_type):
                raise
        return from_json(self.text())

    def emit(self, destination: str, body: object, **keywords: Unpack[PublishKeywords]) -> None:
        """Publish if this call succeeds. It never waits; the message's ack waits for the broker."""
        responder = self._fetch.responder
        responder.emit(self, responder.outgoing(destination, body, **keywords))

    def emit_outgoing(self, outgoing: Outgoing) -> None:
        """As `emit`, for a message that is ready made, such as a copy."""
        self._fetch.responder.emit(self, outgoing)

    def reply(self, body: object, **keywords: Unpack[PublishKeywords]) -> None:
        """Emit the answer to whoever sent this request, with its correlation id."""
        properties = self.properties
        if not (address := properties.get("reply_to")):
            raise Permanent("the message has no reply_to, so nobody waits for a reply")
        # A requester that sets no correlation id expects its message id, as in JMS.
        correlation = properties.get("correlation_id", properties.get("message_id"))
        keywords.setdefault("correlation_id", correlation)
        reply = self._fetch.responder.outgoing(text_or_bytes(address), body, **keywords)
        reply.role = "reply"
        self._fetch.responder.emit(self, reply)

    def respond(self, verb: str, *params: object) -> Code:
        """Give a verb, from any thread. A code other than 0 means that nothing was done."""
        return self._fetch.responder.respond(self, verb, params)

    def arespond(self, verb: str, *params: object) -> Coroutine[Any, Any, Code]:
        """As `respond`, but a verb that waits for the broker does not block the event loop."""
        return self._fetch.responder.arespond(self, verb, params)

    def ack(self, *, multiple: bool | None = None) -> Code:
        if multiple is None:
            return self._fetch.responder.respond(self, "*ACK", ())
        return self._fetch.responder.respond_with_keywords(self, "*ACK", multiple=multiple)

    def nack(
        self,
        *,
        requeue: bool | None = None,
        multiple: bool | None = None,
        delay: float | None = None,
    ) -> Code:
        responder = self._fetch.responder
        return responder.respond_with_keywords(
            self, "*NACK", requeue=requeue, multiple=multiple, delay=delay
        )

    def reject(self, *, requeue: bool | None = None, delay: float | None = None) -> Code:
        return self._fetch.responder.respond_with_keywords(
            self, "*REJECT", requeue=requeue, delay=delay
        )

    def term(self) -> Code:
        return self.respond("*TERM")

    def in_progress(self) -> Code:
        return self.respond("*IN_PROGRESS")

    def stop(self) -> Code:
        return self.respond("*STOP")

    def __repr__(self) -> str:
        return f"<Message {self.id or '-'} from {self.source}, {len(self.body)} bytes>"


class Batch(list[Message]):
    """The messages of one `on_batch` call, oldest first."""

    def __init__(self, messages: Sequence[Message]) -> None:
        super().__init__(messages)
        self._responder = messages[0]._fetch.responder  # noqa: SLF001 (read only)
        # The handler may sort or empty the list itself.
        self._members = messages

    def emit(self, destination: str, body: object, **keywords: Unpack[PublishKeywords]) -> None:
        """As `Message.emit`, for an output of the whole batch. Every message's ack waits for it."""
        output = self._responder.outgoing(destination, body, **keywords)
        self._responder.emit_for_batch(self._members, output)

    def ack(self) -> Code:
        """Acknowledge all that are still unsettled. Returns the first code that is not 0."""
        return self._responder.respond_to_all(self._members, "*ACK")

    def nack(self, *, requeue: bool | None = None, delay: float | None = None) -> Code:
        """Refuse all that are still unsettled. Returns the first code that is not 0."""
        return self._responder.respond_to_all(self._members, "*NACK", requeue=requeue, delay=delay)
