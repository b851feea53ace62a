# mypy: allow-untyped-calls
"""A version 5 message's properties, as headers and back."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from ackwire.broker import to_bytes
from ackwire_mqtt.topics import LONGEST, check_string, check_topic

_STANDARD: Final = {
    "payload-format-indicator": "PayloadFormatIndicator",
    "message-expiry-interval": "MessageExpiryInterval",
    "content-type": "ContentType",
    "response-topic": "ResponseTopic",
    "correlation-data": "CorrelationData",
}
_LARGEST: Final = {"payload-format-indicator": 1, "message-expiry-interval": 2**32 - 1}
KEPT: Final = frozenset({*_STANDARD.values(), "UserProperty", "SubscriptionIdentifier"})


def as_headers(properties: Mapping[str, Any]) -> list[tuple[str, Any]]:
    standard = [(name, properties[key]) for name, key in _STANDARD.items() if key in properties]
    return [*standard, *properties.get("UserProperty", ())]


def from_headers(headers: Iterable[tuple[str, Any]]) -> Properties:
    """Raise `ValueError` for a header that MQTT cannot carry."""
    properties, users = Properties(PacketTypes.PUBLISH), []
    for name, given in headers:
        what = f"the header {name!r}"
        value = _value(name, b"" if given is None else to_bytes(given), what)
        if name in _STANDARD:
            setattr(properties, _STANDARD[name], value)
        else:
            users.append((_text(name, f"the name of {what}"), value))
    if users:
        properties.UserProperty = users
    return properties


def _value(name: str, value: bytes, what: str) -> str | bytes | int:
    if most := _LARGEST.get(name):
        if not value.isdigit() or int(value) > most:
            raise ValueError(f"{what} must be a whole number from 0 to {most}")
        return int(value)
    if name == "correlation-data":
        if len(value) > LONGEST:
            raise ValueError(f"{what} is longer than {LONGEST} bytes")
        return value
    text = _text(value.decode(errors="surrogateescape"), what)
    if name == "response-topic":
        check_topic(text, what)
    return text


def _text(text: str, what: str) -> str:
    check_string(text, what)
    if "\ufeff" in text:
        raise ValueError(f"{what} has U+FEFF, which would block every subscriber that uses paho")
    return text
