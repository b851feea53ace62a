"""Members that join, leave and die."""

import contextlib
import itertools
import threading
from collections import defaultdict

import pytest
from confluent_kafka import KafkaError

from ackwire import Outgoing, open_broker
from ackwire.broker import Depth
from ackwire.testing import wait_until
from ackwire.testing.conformance import Probe
from ackwire_kafka.committer import Committer
from ackwire_kafka.topic_monitor import TopicMonitor
from ackwire_kafka.transactional_committer import TransactionalCommitter
from ackwire_kafka.transactional_producer import Aborted

KEYS = 60
PROTOCOLS = {
    "cooperative": {"heartbeat.interval.ms": 100},
    "eager": {"heartbeat.interval.ms": 100, "partition.assignment.strategy": "range"},
    "consumer": {"group.protocol": "consumer"},
}


@contextlib.contextmanager
def steady_traffic(rig):
    """Yields the list of confirmed bodies, `key:count`, which grows until the block ends."""
    sent, done = [], threading.Event()

    def feed():
        for count in itertools.count():
            bodies = {key: f"{key}:{count}" for key in range(KEYS)}
            rig.send([Outgoing(rig.source, body, key=key) for key, body in bodies.items()])
            sent.extend(bodies.values())
            if done.wait(0.1):
                return

    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        yield sent
    finally:
        done.set()
        feeder.join()


def test_two_processes_share_six_partitions_while_one_joins_leaves_and_is_killed(rig, run):
    rig.add_partitions(6)
    options = {"config": {"session.timeout.ms": 3000, "heartbeat.interval.ms": 200}}
    table = rig.subscriber(concurrency=8, params={"sleep": 0.005}, options=options)

    def until_sharing(process, *counts):
        process.until(lambda: tuple(map(len, rig.members())) == counts, f"shares of {counts}")
        seen = len(process.log.events("end"))

        def worked():
            return sum(one["pid"] == process.pid for one in process.log.events("end")[seen:]) > 100

        process.until(worked, "it to handle its share")

    with steady_traffic(rig) as sent:
        first = run(table)
        until_sharing(first, 6)
        leaver = run(table)
        until_sharing(leaver, 3, 3)
        assert leaver.stop() == 0
        until_sharing(first, 6)
        before_the_kill = first.log.bodies()
        victim = run(table)
        until_sharing(victim, 3, 3)
        victim.kill()
        until_sharing(first, 6)
    first.until(lambda: set(first.log.bodies()) == set(sent), "every message")
    assert first.stop() == 0

    assert rig.committed() == rig.ends(rig.source)
    assert len(before_the_kill) == len(set(before_the_kill))
    counts = defaultdict(list)
    for body in dict.fromkeys(first.log.bodies()):
        key, count = body.split(":")
        counts[key].append(int(count))
    assert counts == {str(key): list(range(len(sent) // KEYS)) for key in range(KEYS)}


def two_running_calls(rig):
    """Gives each of two partitions a message whose call waits for the returned event."""
    rig.add_partitions(2)
    for number in range(2):
        rig.send([Outgoing(rig.source, f"{number}:{count}") for count in range(2)], number)
    return threading.Event()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_revoked_partition_waits_for_its_running_call_and_nothing_repeats(rig, protocol):
    release = two_running_calls(rig)
    keys = {"concurrency": 2, "options": {"commit_interval": 3600, "config": PROTOCOLS[protocol]}}
    with Probe(rig, act=lambda message: release.wait(60), **keys) as first:
        first.until(lambda: len(first.calls) == 2, "a call for each partition")
        with Probe(rig, **keys) as second:
            first.until(lambda: first.status.turned_ago > 0.5, "the revoke to be waiting")
            assert second.calls == []
            release.set()
            second.until(lambda: len(first.ended + second.ended) == 4, "the hand-over")
    assert sorted(first.bodies + second.bodies) == [b"0:0", b"0:1", b"1:0", b"1:1"]
    assert len(second.bodies) == 1
    assert rig.committed() == {0: 2, 1: 2}


def test_a_call_that_outlasts_the_revoke_timeout_loses_its_message_to_the_new_owner(rig):
    release, codes = two_running_calls(rig), {}

    def act(message):
        release.wait(60)
        codes[message.body] = message.ack()

    options = {"revoke_timeout": 0.2, "config": PROTOCOLS["cooperative"]}
    with Probe(rig, act=act, concurrency=2, options=options) as first:
        first.until(lambda: len(first.calls) == 2, "a call for each partition")
        with Probe(rig, options=options) as second:
            second.until_ended(2)
            release.set()
            first.until_ended(3)
    assert codes.pop(second.bodies[0]) == -1
    assert list(codes.values()) == [0, 0]
    assert rig.committed() == {0: 2, 1: 2}


def test_partitions_gained_while_paused_flow_after_the_resume(rig):
    rig.add_partitions(2)
    options = {"config": PROTOCOLS["eager"]}
    with Probe(rig, options=options) as probe:
        probe.until_connected()
        probe.app.pause("probe")
        with Probe(rig, options=options):
            wait_until(lambda: rig.members() == [[0], [1]], "a partition each")
        wait_until(lambda: rig.members() == [[0, 1]], "both partitions to come back")
        for number in range(2):
            rig.send([Outgoing(rig.source, f"{number}:{count}") for count in range(3)], number)
        assert probe.calls == []
        probe.app.resume("probe")
        probe.until_ended(6)
    assert (len(probe.calls), rig.committed()) == (6, {0: 3, 1: 3})


@pytest.mark.parametrize("protocol", ["cooperative", "consumer"])
def test_a_member_without_a_partition_counts_as_connected(rig, protocol):
    options = {"timeout": 2, "config": PROTOCOLS[protocol]}
    with Probe(rig, options=options) as first:
        wait_until(lambda: rig.members() == [[0]], "the first member")
        with Probe(rig, options=options) as second:
            second.until_connected()
            first.until(lambda: rig.members() == [[], [0]], "both members")


def test_a_broken_connection_does_not_leave_a_dead_member_holding_the_partitions(rig):
    options = {"commit_interval": 3600, "config": {"session.timeout.ms": 290_000}}
    with Probe(rig, b"before", options=options) as probe:
        probe.until(lambda: probe.ended and not probe.status.in_flight, "the first ack")
        rig.proxy.cut()
        probe.until(lambda: probe.errors and not probe.status.connected, "the outage")
        rig.proxy.restore()
        rig.publish(b"after")
        probe.until_ended(2)
    assert probe.bodies == [b"before", b"after"]


def test_a_group_that_starts_at_the_end_does_not_skip_what_it_left_unacknowledged(rig):
    rig.publish(b"old")
    options = {"config": {"auto.offset.reset": "latest"}}
    with Probe(rig, ack="manual", options=options) as probe:
        probe.until(lambda: rig.committed() == {0: 1}, "the starting point to be committed")
        rig.publish(b"new")
        probe.until_ended(1)
    with Probe(rig, options=options) as probe:
        probe.until_ended(1)
    assert probe.bodies == [b"new"]


def test_a_member_that_the_group_cannot_take_fails(rig):
    with Probe(rig, options={"config": PROTOCOLS["eager"]}) as first:
        first.until_connected()
        with Probe(rig, may_fail=True) as second:
            assert second.app.wait(60)
            assert "Inconsistent group protocol" in second.status.failure


def test_the_lag_follows_the_topic_while_nothing_is_fetched(rig):
    with Probe(rig, *range(10), ack="manual", prefetch=4) as probe:
        probe.until_ended(4)
        probe.app.pause("probe")
        probe.calls[0].ack()
        rig.publish(*range(5))
        probe.app.watch_backlog()
        status = probe.until(lambda: (now := probe.status).backlog is not None and now, "the lag")
    assert (status.backlog, status.details) == (11, {"lag": {f"{rig.source}/0": 14}})


def test_a_partition_that_was_never_fetched_has_a_lag_too(rig):
    rig.publish(*range(10))
    rig.delete_before(3)
    monitor, unread = TopicMonitor(open_broker(rig.url)._settings), {(rig.source, 0)}
    with contextlib.closing(monitor):
        for at_end, lag in (False, 7), (True, 0):
            expected = Depth(lag, {"lag": {f"{rig.source}/0": lag}})
            wait_until(lambda: monitor.depth({}, unread, at_end) == expected)  # noqa: B023


def test_an_idle_member_is_ready_for_as_long_as_its_commits_are_answered(rig):
    options = {"heartbeat": 0.2, "timeout": 1.5, "config": {"socket.timeout.ms": 60_000}}
    with Probe(rig, b"a", options=options) as probe:
        probe.until(lambda: probe.ended and probe.status.idle_for > 2, "an unbroken idle time")
        rig.proxy.silence()
        probe.until(lambda: not probe.status.connected, "it to be no longer ready")
        assert (probe.status.reconnects, probe.errors) == (0, [])
        rig.proxy.restore()
        probe.until_connected()


@pytest.mark.parametrize("exactly_once", [False, True])
def test_a_member_that_the_group_has_dropped_unnoticed_joins_again(rig, monkeypatch, exactly_once):
    """The client's own part is played here: it cannot be made to miss its drop on purpose."""
    unknown, dropped = KafkaError(KafkaError.UNKNOWN_MEMBER_ID), set()
    on_commit, send = Committer.on_commit, TransactionalCommitter._send

    def answer(committer, error, entries):
        dropped.update([] if dropped else [committer])
        on_commit(committer, unknown if committer in dropped else error, entries)

    def transact(committer, outputs, offsets):
        dropped.update([] if dropped else [committer])
        if committer in dropped:
            raise Aborted(unknown)
        return send(committer, outputs, offsets)

    monkeypatch.setattr(Committer, "on_commit", answer)
    monkeypatch.setattr(TransactionalCommitter, "_send", transact)
    with Probe(rig, b"before", exactly_once=exactly_once, options={"timeout": 2}) as probe:
        probe.until(lambda: probe.status.reconnects, "a new member")
        rig.publish(b"after")
        probe.until(lambda: b"after" in probe.bodies and probe.status.connected, "it to go on")
        assert any("no longer knows this member" in text for _, text in probe.status.errors)
    rig.expect_held(0)
