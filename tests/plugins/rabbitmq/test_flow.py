"""How much RabbitMQ is let to send, and in which order it arrives."""

import contextlib
import threading
import time

import pytest

from ackwire.testing import wait_until
from ackwire.testing.conformance.probe import NAME, Probe

classic = pytest.mark.rigs("rabbitmq-classic")
SINGLE_ACTIVE = {"x-single-active-consumer": True}


def numbers(probe):
    return [message.json() for message in probe.calls]


def consumer_tags(probe):
    return {message.raw[0].consumer_tag for message in probe.calls}


@classic
def test_100_000_messages_from_pika_are_handled_by_the_command(rig, run, tmp_path):
    (tmp_path / "counting.py").write_text(
        "seen = []\n"
        "def on_message(message):\n"
        "    seen.append(message.json())\n"
        "def on_stop():\n"
        "    print('in order' if seen == list(range(100_000)) else f'got {len(seen)}')\n"
    )
    with rig.server.channel() as channel:
        for number in range(100_000):
            channel.basic_publish("", rig.source, b"%d" % number)
    wait_until(lambda: rig.look().message_count == 100_000, "the backlog")
    table = rig.subscriber(url=rig.url_at(rig.server.port), handler="counting")
    process = run(table, "--until-idle", "1")
    assert process.wait(150) == 0
    assert "in order" in process.output
    rig.expect_held(0)


@classic
def test_an_ack_does_not_gather_while_the_server_waits_for_it(rig, monkeypatch):
    """With no backlog the limit stays at one, so each message waits for the last one's ack."""
    monkeypatch.setattr("ackwire.runtime.driver._BUSY_SECONDS", 3600)
    monkeypatch.setattr("ackwire_rabbitmq.source.RECHECK_SECONDS", 3600)
    with Probe(rig) as probe:
        for number in range(1, 30):
            rig.publish(number)
            probe.until_ended(number)
    assert numbers(probe) == list(range(1, 30))
    rig.expect_held(0)


def test_the_limit_grows_with_the_window_and_order_holds(rig):
    """In manual mode the window grows as long as the handler is starved."""
    with Probe(rig, *range(1500), ack="manual") as probe:
        probe.until_ended(1500)
        assert probe.calls[-1].ack(multiple=True) == 0
    assert numbers(probe) == list(range(1500))
    assert len(consumer_tags(probe)) > 1
    assert not any(message.redelivered for message in probe.calls)
    rig.expect_held(0)


def test_a_fast_handler_soon_has_a_wide_limit_and_order_holds(rig):
    with Probe(rig, *range(5000)) as probe:
        probe.until_ended(5000)
    assert numbers(probe) == list(range(5000))
    assert sum(message.first_polled for message in probe.calls) < 500
    assert not any(message.redelivered for message in probe.calls)


def test_a_given_prefetch_is_all_that_leaves_the_queue(rig):
    with Probe(rig, *range(30), ack="manual", prefetch=7) as probe:
        probe.until_ended(7)
        wait_until(lambda: rig.look().message_count == 23, "the count")
        probe.calls[0].ack()
        probe.until_ended(8)
        wait_until(lambda: rig.look().message_count == 22, "the count")


@classic
def test_an_auto_delete_queue_survives_the_growth(rig):
    rig.delete_source()
    with rig.server.channel() as channel:
        channel.queue_declare(rig.source, durable=True, auto_delete=True)
    with Probe(rig, *range(500), ack="manual") as probe:
        probe.until_ended(500)
    assert numbers(probe) == list(range(500))
    assert probe.errors == []


@classic
def test_the_limit_grows_beside_another_consumer(rig):
    with rig.server.channel() as rival:
        rival.basic_qos(prefetch_count=1)
        rival.basic_consume(rig.source, lambda *_: None)
        with Probe(rig, *range(500), ack="manual") as probe:
            probe.until_ended(499)
    assert probe.errors == []


@contextlib.contextmanager
def standing_by(rig):
    """Yields a function that lists the numbers which a further consumer has been given."""
    given = []
    with rig.server.channel() as standby:
        standby.basic_consume(rig.source, lambda *delivery: given.append(int(delivery[3])))
        yield lambda: standby.connection.process_data_events() or given


def single_active(rig):
    rig.delete_source()
    rig.create(rig.source, rig.queue_arguments | SINGLE_ACTIVE)
    rig.options = {}


def test_a_single_active_consumer_stays_active(rig):
    single_active(rig)
    with Probe(
        rig, ack="manual", options={"arguments": rig.queue_arguments | SINGLE_ACTIVE}
    ) as probe:
        probe.until_connected()
        with standing_by(rig) as given:
            rig.publish(*range(300))
            for count in (100, 200, 300):
                probe.until_ended(count)
                probe.calls[count - 1].ack(multiple=True)
            assert given() == []
    assert numbers(probe) == list(range(300))


@pytest.mark.parametrize("ack", ["on_success", "manual"])
def test_a_single_active_consumer_that_was_not_named_is_not_overtaken(rig, ack):
    single_active(rig)
    with Probe(rig, ack=ack) as probe:
        probe.until_connected()
        with standing_by(rig) as given:
            rig.publish(*range(1000))
            wait_until(given, "the other consumer's turn")
            handled = numbers(probe)
            wait_until(lambda: len(given()) + len(handled) == 1000, "the rest")
            assert handled + given() == list(range(1000))


def test_a_single_active_consumer_that_was_not_named_gets_a_wider_limit(rig):
    single_active(rig)
    with Probe(rig, *range(100), ack="manual") as probe:
        probe.until_ended(100)
    assert numbers(probe) == list(range(100))


@classic
def test_the_limit_falls_when_a_fast_handler_turns_slow(rig):
    release = threading.Event()
    with Probe(rig, *range(500), act=lambda one: one.json() < 0 and release.wait(60)) as probe:
        try:
            probe.until_ended(500)
            rig.publish(*[-1] * 20)
            wait_until(lambda: rig.look().message_count >= 17, "their return to the queue")
        finally:
            release.set()
        probe.until_ended(520)
    rig.expect_held(0)


def test_a_second_exclusive_subscriber_takes_over_when_the_first_has_gone(rig):
    options = {"exclusive": True}
    with Probe(rig, b"a", options=options) as first:
        first.until_ended(1)
        with Probe(rig, options=options) as second:
            second.until(lambda: second.errors, "the refusal")
            assert "exclusive use" in str(second.errors[0])
            first.app.stop()
            assert first.app.wait(30)
            rig.publish(b"b")
            second.until_ended(1)
    assert (first.bodies, second.bodies) == ([b"a"], [b"b"])


@classic
def test_the_flow_stops_at_the_byte_budget(rig):
    release, megabyte = threading.Event(), bytes(2**20)
    with Probe(
        rig,
        *[megabyte] * 40,
        act=lambda _: release.wait(60),
        prefetch=100,
        prefetch_bytes=4 * 2**20,
        hasty=True,
    ) as probe:
        try:
            probe.until(lambda: probe.status.in_flight >= 4, "a full budget")
            time.sleep(rig.patience)
            assert probe.status.in_flight <= 7
        finally:
            release.set()
        probe.until_ended(40)
    assert probe.errors == []
    assert len(probe.calls) == 40
    rig.expect_held(0)


def test_a_paused_subscriber_leaves_the_messages_to_others(rig):
    with Probe(rig) as probe:
        probe.until_connected()
        probe.app.pause(NAME)
        time.sleep(2.5)
        rig.publish(*range(50))
        wait_until(lambda: rig.look().message_count == 49, "all but one to stay")
        probe.app.resume(NAME)
        probe.until_ended(50)
    assert numbers(probe) == list(range(50))


@classic
def test_the_backlog_is_reported(rig):
    with Probe(rig, *range(12), ack="manual", prefetch=2) as probe:
        probe.app.watch_backlog()
        probe.until(lambda: probe.status.backlog == 10, "the backlog")
