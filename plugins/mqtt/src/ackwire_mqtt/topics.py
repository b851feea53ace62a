# mypy: allow-untyped-calls
"""What MQTT allows in strings, topics and filters."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations, starmap, zip_longest

from paho.mqtt.matcher import MQTTMatcher

SHARE = "$share/"
LONGEST = 65535
# Brokers hang up on these, which would cost every other message on the connection.
_FORBIDDEN = re.compile(
    "[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef"
    + "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
    + "]"
)
_MOST_LEVELS = 200


class Filters:
    """Some sources, to match topics against."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._matcher = MQTTMatcher()
        for source in sources:
            self._matcher[unshared(source)] = True

    def __contains__(self, topic: str) -> bool:
        return any(self._matcher.iter_match(topic))


def check_string(text: str, what: str) -> None:
    """Raise `ValueError` unless MQTT can carry this as a string."""
    if found := _FORBIDDEN.search(text):
        raise ValueError(f"{what} must be UTF-8 without control characters, but has {found[0]!a}")
    if len(text.encode()) > LONGEST:
        raise ValueError(f"{what} is longer than {LONGEST} bytes")


def check_topic(topic: str, what: str = "the topic") -> None:
    _check_levels(topic, what)
    if "+" in topic or "#" in topic:
        raise ValueError(f"{what} must not have the wildcards + and #")


def check_filter(source: str) -> None:
    _check_levels(source, "a source")
    if source.startswith(SHARE):
        name, _, rest = source.removeprefix(SHARE).partition("/")
        if not (name and rest) or "+" in name or "#" in name:
            raise ValueError(f"{source!r} is not $share/NAME/FILTER, with no wildcard in NAME")
    levels = source.split("/")
    if "#" in levels[:-1] or any(len(level) > 1 and {"+", "#"} & set(level) for level in levels):
        raise ValueError(f"in {source!r}, + must fill a whole level, and # the last one")


def _check_levels(topic: str, what: str) -> None:
    check_string(topic, what)
    if not topic or topic.count("/") >= _MOST_LEVELS:
        raise ValueError(f"{what} must have 1 to {_MOST_LEVELS} levels")


def unshared(source: str) -> str:
    """The filter of `$share/NAME/FILTER`."""
    return source.split("/", 2)[-1] if source.startswith(SHARE) else source


def overlap(sources: Sequence[str]) -> bool:
    """Whether a topic might match two of them."""

    def meet(one: list[str], other: list[str]) -> bool:
        for levels in zip_longest(one, other):
            if "#" in levels:
                break
            if levels[0] != levels[1] and "+" not in levels:
                return False
        return True

    return any(starmap(meet, combinations([unshared(name).split("/") for name in sources], 2)))


def filters_matching(topic: str) -> Iterator[str]:
    """Every filter that matches a topic, those with the fewest `+` first."""
    levels = topic.split("/")
    shapes = [(levels, []), *((levels[:depth], ["#"]) for depth in range(len(levels) + 1))]
    for count in range(len(levels) + 1):
        for head, tail in shapes:
            for wild in combinations(range(len(head)), count):
                yield "/".join(["+" if at in wild else x for at, x in enumerate(head)] + tail)
