"""Schedules, delays and the records of waiting messages, without a server."""

import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import pairwise

import pytest

import ackwire
from ackwire import ConfigError, Outgoing, PublishError
from ackwire.broker import Acks, RetryState, Stream
from ackwire.config.loading import load_config
from ackwire.config.waiting import TIERS, Parking
from ackwire.runtime.parking import format
from ackwire.runtime.retry_file import RetryFile
from ackwire.testing import Harness, wait_until
from ackwire.testing.memory import received

PARKING = Parking(None, list(TIERS))
TOMORROW = datetime.now(UTC) + timedelta(days=1)


def fail(message):
    raise ValueError("no")


def plan_of(url="amqp://localhost", defaults=None, **keys):
    table = {"url": url, "source": "in", "handler": fail} | keys
    return load_config({"defaults": defaults or {}, "subscribers": {"main": table}}).plans["main"]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"retry": {"delays": [1], "attempts": 3}}, "leave out attempts"),
        ({"retry": {"delays": []}}, "retry.delays"),
        ({"retry": {"delays": [1, -1]}}, "retry.delays"),
        ({"retry": {"delays": [float("nan")]}}, "retry.delays"),
        ({"retry": {"ordered": False, "then": "reject"}}, "cannot be rejected"),
        ({"url": "kafka://x", "retry": {"ordered": False}, "exactly_once": True}, "transaction"),
        (
            {"url": "kafka://x", "retry": {"ordered": False}, "source": "^.*retry.*"},
            "matches the retry destination",
        ),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(keys, problem):
    with pytest.raises(ConfigError, match=problem):
        plan_of(**keys)


def test_a_subscribers_own_kind_of_schedule_replaces_the_default_kind():
    doubling, listed = {"attempts": 9, "then": "stop"}, {"delays": [1, 2]}
    settings = plan_of(defaults={"retry": doubling}, retry=listed).waiting.settings
    assert (settings.attempts, settings.after(2), settings.then) == (3, 2, "stop")
    assert plan_of(defaults={"retry": listed}, retry=doubling).waiting.settings.attempts == 9


def test_only_long_waits_that_break_no_order_are_parked():
    assert plan_of().waiting.settings.longest <= 10
    assert plan_of().waiting.settings.long_waits == "parked"
    assert plan_of("kafka://x").waiting.settings.long_waits == "held"
    assert plan_of("kafka://x", retry={"ordered": False}).waiting.settings.long_waits == "parked"
    (warning,) = plan_of(retry={"delays": [60], "then": "reject"}).warnings()
    assert "stay held" in warning


def test_the_harness_runs_a_schedule_without_waiting():
    with Harness(fail, like="kafka", retry={"delays": [1, 60, 3600]}) as harness:
        harness.feed(b"x")
    assert [letter.attempts for letter in harness.dead_letters] == [4]


@pytest.mark.parametrize("like", ["kafka", "amqp", "nats", "sqlite"])
def test_a_delayed_refusal_holds_back_its_key_and_nothing_else(memory, like):
    calls = []

    def on_message(message):
        calls.append(message.body)
        if calls == [b"a1"]:
            message.nack(delay=0.3)

    memory.publish(b"a1", b"a2", key="a")
    memory.publish(b"b1", key="b")
    with memory.serve(on_message=on_message, order_by="key", prefetch=9, options={"like": like}):
        wait_until(lambda: len(memory.acked) == 3)
    assert calls == [b"a1", b"b1", b"a1", b"a2"]


def test_a_broker_that_counts_deliveries_carries_the_attempts_to_another_replica(memory, tmp_path):
    attempts = []

    def on_message(message):
        attempts.append(message.attempt)
        raise ValueError("no")

    memory.publish(b"x")
    for number in 1, 2:
        keys = {"retry": {"delays": [1000, 2000]}, "state_dir": str(tmp_path / str(number))}
        with memory.serve(on_message=on_message, **keys) as app:
            wait_until(lambda: app.status()["main"].waiting and not app.status()["main"].in_flight)
            assert app.status()["main"].next_due == pytest.approx(
                time.time() + 1000 * number, abs=9
            )
        memory.store.end_delays()
    with memory.serve(on_message=on_message, **keys):
        wait_until(lambda: memory.dead)
    assert attempts == [1, 2, 3]


def test_retries_go_on_where_state_dir_cannot_be_written(memory, tmp_path, caplog):
    (file := tmp_path / "file").touch()
    memory.publish(b"x")
    with memory.serve(on_message=fail, state_dir=str(file / "state")):
        wait_until(lambda: memory.dead)
    assert caplog.text.count("start over after a restart") == 1


def test_the_file_keeps_a_full_window_and_tells_groups_apart(tmp_path):
    messages = [received(Outgoing("in", b"%d" % number)) for number in range(4096)]
    states = {one: RetryState(at, at + 1, time.time() + at) for at, one in enumerate(messages)}
    RetryFile(tmp_path / "retries", "main", "group").save(states)
    assert RetryFile(tmp_path / "retries", "main", "other").recall(messages) == {}
    again = RetryFile(tmp_path / "retries", "main", "group")
    assert again.recall(messages) == states
    again.forget(messages[1:])
    assert list(again.recall(messages)) == messages[:1]
    assert again.latest_due() == states[messages[0]].due


def copy_of(message, due):
    return format.Copy(received(format.parked(message, RetryState(2, 3, due), ["in"], PARKING)))


def test_a_parked_copy_gives_back_every_kind_of_header():
    table = {"table": {b"\xff": [None, True, 1.5, Decimal("1.10"), TOMORROW]}}
    headers = [("a", b"\xff"), ("a", "\udc80\n"), ("x", table), ("ackwire-retry", "theirs")]
    sent = Outgoing("in", b"\n{}\n", key=b"\xfe", headers=headers, correlation_id=b"\xfd")
    back = copy_of(received(sent), time.time()).returned(Stream(Acks.ANY_ORDER))
    assert (back.source, back.body, back.key) == ("in", sent.body, sent.key)
    assert (list(back.header_items()), back.properties) == (headers, sent.properties)


@pytest.mark.parametrize("wait", [10.1, 19, 54, 56, 60, 300, 599, 3600, 3700, 86400, 7 * 86400])
def test_a_copy_stays_equally_long_in_each_tier_and_is_due_in_the_first(wait, monkeypatch):
    clock = [1.8e9]
    monkeypatch.setattr(format, "time", type("Clock", (), {"time": lambda: clock[-1]}))
    copy, tiers = copy_of(received(Outgoing("in", b"x")), clock[0] + wait), []
    while True:
        tiers.append(copy.stored.source)
        clock.append(copy.until)
        if copy.until >= copy.due:
            break
        copy = format.Copy(received(copy.moved(PARKING)))
    assert (clock[-1], tiers[-1]) == (clock[0] + wait, "10s")
    for tier, (came, left) in zip(tiers, pairwise(clock), strict=True):
        assert left - came <= 10.001 if tier == "10s" else left - came == TIERS[tier] - 10
    assert len(tiers) <= 20 + wait / 3590


@pytest.mark.parametrize(
    ("keywords", "problem"),
    [
        ({"delay": -1}, "delay must be"),
        ({"delay": "5"}, "delay must be"),
        ({"delay": float("nan")}, "delay must be"),
        ({"at": datetime(2030, 1, 1)}, "aware datetime"),
        ({"at": TOMORROW, "delay": 1}, "give one of them"),
        ({"at": TOMORROW + timedelta(days=4000)}, "ten years"),
        ({"at": TOMORROW, "ttl": 60}, "expire before it is due"),
    ],
)
def test_a_wrong_delay_is_refused(memory, keywords, problem):
    with (
        ackwire.Publisher(memory.url) as publisher,
        pytest.raises((TypeError, PublishError), match=problem),
    ):
        publisher.publish("q", b"x", **keywords)
    assert not memory.held()


def test_an_emit_with_a_delay_waits_in_the_harness_or_names_the_outbox():
    def handler(message):
        if message.body == b"now":
            message.emit("test", b"later", delay=3600)

    with Harness(handler, like="sqlite") as harness:
        harness.feed(b"now")
        assert [one.body for one in harness.handled] == [b"now"]
        harness.redeliver()
        assert [one.body for one in harness.handled] == [b"now", b"later"]
    with Harness(handler, like="kafka") as harness:
        harness.feed(b"now")
    assert "outbox" in harness.dead_letters[0].error


def test_the_publish_command_takes_a_delay_or_a_time(cli):
    assert cli("publish", "sqlite:///q.db", "q", "--at", TOMORROW.isoformat(), stdin=b"x").code == 0
    assert "1 delayed" in cli("queue", "stats", "sqlite:///q.db").out
    refused = cli("publish", "amqp://127.0.0.1", "q", "--delay", "5", stdin=b"x")
    assert refused.code == 2 and "outbox" in refused.err
