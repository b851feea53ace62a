"""Turns a body into the `payload` argument, as its annotation asks."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from pydantic import TypeAdapter

from ackwire.message import BYTE_ORDER_MARK, Message


def payload_parser(annotation: Any) -> Callable[[Message], Any]:
    """The parser raises `ValueError` for a body that does not fit. A tombstone is None."""
    if annotation is bytes:
        return attrgetter("body")
    if annotation is str:
        return Message.text
    adapter: TypeAdapter[Any] = TypeAdapter(annotation)
    adapter.rebuild()
    from_json, from_python = adapter.validator.validate_json, adapter.validator.validate_python
    as_is = annotation == bytes | None
    as_text = annotation == str | None

    def parse(message: Message) -> Any:
        body = message.body
        if not body and message.is_null:
            return from_python(None)
        if as_is or as_text:
            return body if as_is else message.text()
        return from_json(body.removeprefix(BYTE_ORDER_MARK))

    return parse
