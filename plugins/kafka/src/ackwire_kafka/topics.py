"""Topic names, patterns and partitions."""

import re

from confluent_kafka import TopicPartition

Partition = tuple[str, int]

_TOPIC = re.compile(r"(?!\.\.?\Z)[A-Za-z0-9._-]{1,249}")
# Lookarounds, flags, named groups and POSIX classes mean different things to Python's engine, to
# librdkafka's and to the broker's, and all three must agree on what a pattern matches.
_UNPORTABLE = re.compile(r"\(\?(?!:)|\[:\w+:\]")


def partition_of(entry: TopicPartition) -> Partition:
    return entry.topic, entry.partition


def is_pattern(source: str) -> bool:
    return source.startswith("^")


def topic_fault(name: str) -> str | None:
    """Why this cannot name a topic, if it cannot."""
    if _TOPIC.fullmatch(name):
        return None
    return (
        f"{name!r} cannot name a Kafka topic, which takes up to 249 letters, digits, '.', '_' "
        "and '-' (a pattern of topics to read starts with ^)"
    )


def pattern_fault(pattern: str) -> str | None:
    if unportable := _UNPORTABLE.search(pattern):
        return f"the pattern {pattern!r} cannot use {unportable[0]!r}"
    try:
        re.compile(pattern)
    except re.error as error:
        return f"{pattern!r} is not a regular expression: {error}"
    return None
