"""A version 5 message's properties, as headers and back."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

from ackwire.broker import to_bytes
from ackwire_mqtt.topics import LONGEST, check_string, check_topic
from ackwire_mqtt.wire import read_length, sized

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
_BY_HEADER: Final = {name: (kind, size) for kind, (name, size) in _STANDARD.items()}


def unpack(properties: bytes) -> Iterator[tuple[str, Any]]:
    at = 0

    def take(size: int) -> bytes:
        nonlocal at
        size = size or int.from_bytes(take(2))
        at += size
        return properties[at - size : at]

    while at < len(properties):
        kind = take(1)[0]
        if kind == _USER_PROPERTY:
            yield take(0).decode(errors="replace"), take(0)
        elif kind == SUBSCRIPTION_ID:
            _, at = read_length(properties, at)
        else:
            name, size = _STANDARD[kind]
            yield name, int.from_bytes(take(size)) if size else take(0)


def pack(headers: Iterable[tuple[str, Any]]) -> bytes:
    """Raise `ValueError` for a header that MQTT cannot carry."""
    standard, users = {}, []
    for name, given in headers:
        what = f"the header {name!r}"
        value = _packed(name, b"" if given is None else to_bytes(given), what)
        if name in _BY_HEADER:
            standard[name] = bytes([_BY_HEADER[name][0]]) + value
        else:
            check_string(name, f"the name of {what}")
            users.append(bytes([_USER_PROPERTY]) + sized(name.encode()) + value)
    return b"".join([*standard.values(), *users])


def _packed(name: str, value: bytes, what: str) -> bytes:
    _, size = _BY_HEADER.get(name, (0, 0))
    if size:
        most = 1 if size == 1 else 2**32 - 1
        if not value.isdigit() or int(value) > most:
            raise ValueError(f"{what} must be a whole number from 0 to {most}")
        return int(value).to_bytes(size)
    if name != "correlation-data":
        check = check_topic if name == "response-topic" else check_string
        check(value.decode(errors="surrogateescape"), what)
    elif len(value) > LONGEST:
        raise ValueError(f"{what} is longer than {LONGEST} bytes")
    return sized(value)
