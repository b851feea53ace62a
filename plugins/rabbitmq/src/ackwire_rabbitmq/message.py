"""A delivery's fields, and the properties of a message to publish."""

from collections.abc import Iterable, Mapping
from typing import Any

from pika import BasicProperties, DeliveryMode

from ackwire.broker import Message, Outgoing, PublishError, text_or_bytes

_COPIED = (
    "content_type",
    "content_encoding",
    "priority",
    "correlation_id",
    "reply_to",
    "message_id",
    "timestamp",
    "type",
    "app_id",
)
# A copy would expire with `expiration`, and be refused with another user's `user_id`.
_PROPERTIES = (*_COPIED, "delivery_mode", "expiration", "user_id")
_DELIVERY_COUNT = "x-delivery-count"
# The server would route a copy by CC and BCC again.
_UNCOPIED_HEADERS = frozenset({"CC", "BCC"})
_PERSISTENT = DeliveryMode.Persistent.value


class RabbitMessage(Message):
    """`raw` holds pika's `Basic.Deliver` and `BasicProperties`; the stream's label is the queue."""

    __slots__ = ()

    @property
    def source(self) -> str:
        return str(self.stream.label)

    @property
    def id(self) -> str | None:
        given: str | bytes | None = self.raw[1].message_id
        return given.hex() if isinstance(given, bytes) else given

    @property
    def key(self) -> str | bytes | None:
        key, deliver = super().key, self.raw[0]
        return (deliver.routing_key or None) if key is None and deliver.exchange else key

    @property
    def meta(self) -> Mapping[str, Any]:
        deliver, properties = self.raw
        return {
            "exchange": deliver.exchange,
            "routing_key": deliver.routing_key,
            "delivery_tag": deliver.delivery_tag,
            "delivery_count": (properties.headers or {}).get(_DELIVERY_COUNT),
            **{name: getattr(properties, name) for name in _PROPERTIES},
        }

    def header_items(self) -> Iterable[tuple[str, Any]]:
        for name, value in (self.raw[1].headers or {}).items():
            if name != _DELIVERY_COUNT:
                yield name.decode(errors="surrogateescape") if type(name) is bytes else name, value


class Properties(BasicProperties):
    """Refuses to outgrow a frame, for which the server would drop the whole connection."""

    def __init__(self, message: Outgoing, frame_bytes: int) -> None:
        super().__init__(delivery_mode=_PERSISTENT)
        self._frame_bytes = frame_bytes
        origin, headers = message.origin, message.headers_with_key()
        if isinstance(origin, RabbitMessage):
            for name in _COPIED:
                setattr(self, name, getattr(origin.raw[1], name))
        elif origin is not None:
            headers = [(name, text_or_bytes(value)) for name, value in headers]
        if headers:
            self.headers = {
                name.encode(errors="surrogateescape"): value
                for name, value in headers
                if origin is None or name not in _UNCOPIED_HEADERS
            }
        if message.priority is not None:
            text = str(message.priority)
            if not (text.isdecimal() and int(text) <= 255):
                raise PublishError(f"a RabbitMQ priority is a number from 0 to 255, not {text!r}")
            self.priority = int(text)

    def encode(self) -> list[bytes]:
        pieces = super().encode()
        if self.headers and (size := sum(map(len, pieces))) > self._frame_bytes:
            raise PublishError(f"the headers take {size} bytes; {self._frame_bytes} fit in a frame")
        return pieces
