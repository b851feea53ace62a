"""Turns a body into the `payload` argument, as its annotation asks."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ackwire.errors import Permanent
from ackwire.message import BYTE_ORDER_MARK, Message

_MOST_FAULTS_NAMED = 5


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


def unfit(error: ValueError) -> Permanent:
    """Says in one line why a body does not fit. The parser's own error is its `__cause__`."""
    reason = str(error)
    if isinstance(error, ValidationError):
        faults = error.errors(include_url=False, include_input=False)[:_MOST_FAULTS_NAMED]
        places = (".".join(map(str, fault["loc"])) or "the body" for fault in faults)
        reason = "; ".join(f"{at}: {one['msg']}" for at, one in zip(places, faults, strict=True))
    permanent = Permanent(f"the payload does not fit: {reason}")
    permanent.__cause__ = error
    return permanent
