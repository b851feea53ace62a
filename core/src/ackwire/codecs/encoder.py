"""Encodes the bodies and keys of outgoing messages."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ackwire.codecs.codec import Codec
from ackwire.codecs.decoder import Decoder
from ackwire.errors import PublishError, Unavailable, describe
from ackwire.model.encoding import to_bytes
from ackwire.model.outgoing import Outgoing

_AS_THEY_ARE = (bytes, bytearray, memoryview, type(None))


class Unencoded(Outgoing):
    """It has no body or key until an `Encoder` has made them from `value` and `key_value`."""

    __slots__ = ("is_encoded", "topic")

    def __init__(
        self, destination: str, body: object, *, key: object = None, **keywords: Any
    ) -> None:
        super().__init__(destination, None if body is None else b"", **keywords)
        self.value, self.key_value = body, key
        self.is_encoded = False
        self.topic = destination
        """What the codec is told as the destination."""


@dataclass(frozen=True)
class Encoder:
    """What does not fit is a `PublishError`. Bytes and None are sent as they are."""

    codec: Codec | None
    key_codec: Codec | None

    @classmethod
    def of(cls, codecs: Decoder) -> "Encoder | None":
        """None if `Outgoing` does the same by itself."""
        codec = None if codecs.is_json else codecs.codec
        return cls(codec, codecs.key_codec) if codec or codecs.key_codec else None

    def outgoing(self, destination: str, body: object, **keywords: Any) -> Outgoing:
        return self.begin(Unencoded(destination, body, **keywords))

    def begin(self, message: Outgoing) -> Outgoing:
        """Never waits. What a codec would have to wait for is left to `finish`."""
        if not isinstance(message, Unencoded):
            if message.origin is not None:  # A copy keeps its bytes.
                return message
            message = _unencoded(message)
        if not (
            (self.codec and _waits(self.codec, message.value, message.topic))
            or (self.key_codec and _waits(self.key_codec, message.key_value, message.topic))
        ):
            return self.finish(message)
        if not message.is_encoded:  # The caller may go on to change them.
            message.value, message.key_value = copy.deepcopy((message.value, message.key_value))
        return message

    def finish(self, message: Outgoing) -> Outgoing:
        """After `begin`. It may wait, and may raise `Unavailable`."""
        if isinstance(message, Unencoded) and not message.is_encoded:
            if message.value is not None:
                message.body = _encoded(self.codec, message.value, message.topic, "body")
            if message.key_value is not None:
                message.key = _encoded(self.key_codec, message.key_value, message.topic, "key")
            message.is_encoded = True
        return message


def encoded_now(codecs: Decoder, destination: str, body: object, **keywords: Any) -> Outgoing:
    """For a caller that may wait."""
    if encoder := Encoder.of(codecs):
        return encoder.finish(Unencoded(destination, body, **keywords))
    return Outgoing(destination, body, **keywords)


def waiting(messages: Sequence[Outgoing]) -> bool:
    """Whether `begin` has left any of them to `finish`."""
    return any(isinstance(one, Unencoded) and not one.is_encoded for one in messages)


def _unencoded(ready: Outgoing) -> Unencoded:
    """For one that was made with no codec in mind, and so holds JSON."""
    for value, data in ((ready.value, ready.body), (ready.key_value, ready.key)):
        if value is not None and to_bytes(value) != data:
            problem = "was changed after the Outgoing was made; make it with outgoing()"
            raise PublishError(f"the body or key {problem}")
    message = ready.copy_as(Unencoded)
    message.is_encoded, message.topic = False, ready.destination
    return message


def _waits(codec: Codec, value: object, topic: str) -> bool:
    return not isinstance(value, _AS_THEY_ARE) and codec.encode_waits(value, topic)


def _encoded(codec: Codec | None, value: object, topic: str, part: str) -> bytes:
    try:
        if codec is None or isinstance(value, _AS_THEY_ARE):
            return to_bytes(value)
        return codec.encode(value, topic)
    except Unavailable:
        raise
    except Exception as error:
        raise cannot_encode(part, topic, error) from error


def cannot_encode(part: str, topic: str, error: Exception) -> PublishError:
    reason = str(error) if type(error) is ValueError else describe(error)
    return PublishError(f"the {part} for {topic} cannot be encoded: {reason}")
