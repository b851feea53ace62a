import pytest
from paho.mqtt.client import topic_matches_sub

from ackwire_mqtt.topics import filters_matching, overlap


def test_every_filter_that_matches_a_topic_is_listed_once():
    listed = list(filters_matching("a/b/c"))
    assert len(listed) == len(set(listed)) == 23
    assert {"a/b/c", "+/b/+", "a/+/#", "a/b/c/#", "#"} <= set(listed)
    assert all(topic_matches_sub(name, "a/b/c") for name in listed)


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["a/#"], False),
        (["a/b", "a/c", "b/#"], False),
        (["a/+/c", "a/b/d"], False),
        (["a", "a/b"], False),
        (["a", "a/#"], True),
        (["x", "+/b", "a/+"], True),
        (["$share/g/a/b", "a/b"], True),
    ],
)
def test_sources_that_can_match_one_topic_overlap(sources, expected):
    assert overlap(sources) is expected
