"""Headers as they are stored: a JSON list of `[name, value]` or `[name, text, "base64"]`."""

import json
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from ackwire.broker import text_or_bytes

Headers = Sequence[tuple[str, Any]]

# Its output is ASCII, so a NUL or half a surrogate pair never reaches the database as such.
_encode = json.JSONEncoder(
    separators=(",", ":"), default=lambda value: to_jsonable_python(value, bytes_mode="base64")
).encode


def dump(headers: Headers) -> str | None:
    """Raises `TypeError` or `ValueError` for what JSON cannot hold."""
    return _encode([_entry(name, value) for name, value in headers]) if headers else None


def load(text: str | None) -> Headers:
    entries = json.loads(text) if text else ()
    return [(name, b64decode(value) if binary else value) for name, value, *binary in entries]


def _entry(name: object, value: Any) -> tuple[Any, ...]:
    if not isinstance(name, str):
        raise TypeError(f"a header's name must be text, not {type(name).__name__}")
    if isinstance(value, bytes | bytearray | memoryview):
        value = text_or_bytes(bytes(value))
    if isinstance(value, bytes):
        return name, b64encode(value).decode(), "base64"
    return name, value
