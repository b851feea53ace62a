"""Values as bytes for the wire, and back."""

from typing import Any

from pydantic_core import to_json

_BINARY = (bytes, bytearray, memoryview)


def text_or_bytes(value: Any) -> Any:
    """Bytes that are UTF-8 become text. Anything else stays as it is."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            pass
    return value


def to_bytes(value: object) -> bytes:
    """A body, key or header value for the wire: bytes as they are, text as UTF-8, else JSON."""
    if isinstance(value, str):
        return value.encode("utf-8", "surrogateescape")
    if isinstance(value, _BINARY):
        return bytes(value)
    return to_json(value, bytes_mode="base64")
