"""Size groups, and the limits that are stored with a queue."""

import json

import pytest

import ackwire
from ackwire import ConfigError, Outgoing
from ackwire.testing.conformance import Probe
from ackwire_queue import catalog
from tests.plugins.queue.support import LIMITS, drained, publish, publish_sized

AROUND_THE_LIMITS = ["small", "medium", "medium", "large", "large", "exclusive"]
STARTS = {"edifact": b"UNB+", "xml": b"<a>", "other": b"{"}


def around(*limits):
    return [size for limit in limits for size in (limit - 1, limit)]


def groups(probe):
    return [one.meta["size_group"] for one in sorted(probe.calls, key=lambda one: int(one.id))]


def test_a_limit_is_the_first_size_of_the_next_group(rig):
    publish(rig, b"", *(b"." * size for size in around(100, 1000, 5000)), options=LIMITS)
    assert groups(drained(rig, 7)) == ["small", *AROUND_THE_LIMITS]


@pytest.mark.parametrize(
    ("format", "limits"),
    [
        ("edifact", (10_000, 500_000, 2_500_000)),
        ("xml", (100_000, 2_000_000, 10_000_000)),
        ("other", (10_000, 500_000, 2_500_000)),
    ],
)
def test_each_format_has_its_default_limits(rig, format, limits):
    rig.source = rig.destination("new")
    publish(rig, *(STARTS[format].ljust(size) for size in around(*limits)))
    probe = drained(rig, 6)
    assert groups(probe) == AROUND_THE_LIMITS
    assert {(one.meta["format"], one.meta["priority"]) for one in probe.calls} == {(format, "low")}


def test_sizes_are_bytes_not_characters(rig):
    publish(rig, "é" * 50, options=LIMITS)
    assert groups(drained(rig, 1)) == ["medium"]


def test_a_header_gives_the_format(rig):
    for word in (" XML ", b"edifact", "pdf"):
        publish(rig, b"." * 150, headers={"ackwire-format": word}, options=LIMITS)
    found = {one.meta["format"]: one.meta["size_group"] for one in drained(rig, 3).calls}
    assert found == {"xml": "small", "edifact": "medium", "other": "medium"}


def test_new_limits_regroup_what_waits_and_stay_for_services_that_give_none(rig, monkeypatch):
    monkeypatch.setattr(catalog, "_REGROUP_BATCH", 4)
    bodies = [b"." * size for size in around(100, 1000, 5000)]
    with ackwire.Publisher(rig.direct_url) as publisher:
        publisher.publish_many(Outgoing(rig.source, body) for body in bodies)
        assert groups(drained(rig, 6, options=LIMITS)) == AROUND_THE_LIMITS
        publisher.publish_many(Outgoing(rig.source, body) for body in bodies)
    assert groups(drained(rig, 6)) == AROUND_THE_LIMITS


def test_regrouping_that_was_cut_short_is_finished_by_the_next_service(rig):
    publish(rig, b"." * 100)
    ((text,),) = rig.sql("SELECT settings FROM ackwire_queues")
    settings = json.loads(text)
    settings["size_limits"]["other"] = [1, 2, 1000]
    rig.sql(
        "UPDATE ackwire_queues SET settings = ?, revision = 1, regroup_after = 0",
        json.dumps(settings),
    )
    assert groups(drained(rig, 1)) == ["large"]


def test_dead_letters_are_another_queue_with_its_own_limits(rig):
    publish_sized(rig, "x1", priority="high")
    with Probe(rig, act=lambda message: message.term(), options=LIMITS):
        rig.expect_at(f"{rig.group}.dead", 1)
    assert rig.rows("size_group, priority", f"{rig.group}.dead") == [(0, 1)]


@pytest.mark.parametrize(
    ("key", "first", "alike", "different"),
    [
        ("size_limits", {"xml": "1,2,3"}, {"xml": [1, 2, 3]}, {"xml": "1,2,4"}),
        ("priorities", [{"priority": "high"}], [{"priority": "HIGH"}], []),
    ],
)
def test_two_services_of_one_queue_must_agree(rig, key, first, alike, different):
    def load(options, **keys):
        tables = {"a": {"options": {key: first}}, "b": {"options": options, **keys}}
        handler = type("Handler", (), {"on_message": lambda self: None})
        return ackwire.load_config(
            {"subscribers": {n: rig.subscriber(handler=handler, **t) for n, t in tables.items()}}
        )

    load({key: alike})
    load({})
    load({key: different}, source="elsewhere")
    with pytest.raises(ConfigError, match=f"different {key}"):
        load({key: different})
