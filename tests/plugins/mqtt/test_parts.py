import tracemalloc

import pytest
from paho.mqtt.client import topic_matches_sub

from ackwire_mqtt.backlog import Backlog
from ackwire_mqtt.topics import filters_matching, overlap


def test_a_backlog_keeps_its_order_and_leaves_memory_flat():
    backlog = Backlog()
    tracemalloc.start()
    try:
        for read in range(400):
            backlog.add([(read, bytes([part]) * 2**15) for part in range(3)], 3 * 2**15)
        assert backlog.full
        taken = []
        while backlog:
            taken += [(read, data[0], len(data)) for read, data in backlog.take(2)]
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
    assert taken == [(read, part, 2**15) for read in range(400) for part in range(3)]
    assert not backlog.full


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
