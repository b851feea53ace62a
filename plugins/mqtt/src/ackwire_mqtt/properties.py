# mypy: allow-untyped-calls
"""A version 5 message's properties, as headers and back."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties, VariableByteIntegers

from ackwire.broker import text_or_bytes, to_bytes
from ackwire_mqtt.topics import check_string, check_topic

SUBSCRIPTION_ID: Final = 11
_USER_PROPERTY: Final = 38
# Identifier: its header, and its size if it is a number.
_STANDARD: Final = {
    1: ("payload-format-indicator", 1),
    2: ("message-expiry-interval", 4),
    3: ("content-type", 0),
    8: ("response-topic", 0),
    9: ("correlation-data", 0),
}
_SIZES: Final = dict(_STANDARD.values())


def read_headers(packed: bytes) -> Iterator[tuple[str, Any]]:
    """Not paho's decoder: that calls a packet malformed if a string has U+FEFF, which is legal."""
    at = 0

    def take(size: int) -> bytes:
        nonlocal at
        size = size or int.from_bytes(take(2))
        at += size
        return packed[at - size : at]

    while at < len(packed):
        kind = take(1)[0]
        if kind == _USER_PROPERTY:
            yield take(0).decode(errors="replace"), take(0)
        elif kind == SUBSCRIPTION_ID:
            at += VariableByteIntegers.decode(packed[at : at + 4])[1]
        else:
            name, size = _STANDARD[kind]
            yield name, int.from_bytes(take(size)) if size else take(0)


def as_properties(headers: Iterable[tuple[str, Any]]) -> Properties:
    """Raise `ValueError` for a header that MQTT cannot carry."""
    properties = Properties(PacketTypes.PUBLISH)
    pairs = []
    for name, given in headers:
        what = f"the header {name!r}"
        value = _checked(name, b"" if given is None else to_bytes(given), what)
        if name in _SIZES:
            setattr(properties, name.title().replace("-", ""), value)
        else:
            check_string(name, f"the name of {what}")
            pairs.append((name, value))
    if pairs:
        properties.UserProperty = pairs
    return properties


def _checked(name: str, value: bytes, what: str) -> str | bytes | int:
    if size := _SIZES.get(name):
        most = 1 if size == 1 else 2**32 - 1
        if not value.isdigit() or int(value) > most:
            raise ValueError(f"{what} must be a whole number from 0 to {most}")
        return int(value)
    if name == "correlation-data":
        if len(value) > 65535:
            raise ValueError(f"{what} is longer than 65535 bytes")
        return value
    text = text_or_bytes(value)
    if not isinstance(text, str):
        raise ValueError(f"{what} must be UTF-8")
    (check_topic if name == "response-topic" else check_string)(text, what)
    return text
