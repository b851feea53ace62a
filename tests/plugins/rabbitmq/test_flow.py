"""How much RabbitMQ is let to send, and in which order it arrives."""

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


def test_the_limit_grows_with_the_window_and_order_holds(rig):
    """In manual mode the window grows as long as the handler is starved."""
    with Probe(rig, *range(1500), ack="manual") as probe:
        probe.until_ended(1500)
        assert probe.calls[-1].ack(multiple=True) == 0
    assert numbers(probe) == list(range(1500))
    assert len(consumer_tags(probe)) > 1
    assert not any(message.redelivered for message in probe.calls)
    rig.expect_held(0)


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


@pytest.mark.parametrize("told", [False, True])
def test_a_single_active_consumer_stays_active(rig, told):
    rig.delete_source()
    rig.create(rig.source, rig.queue_arguments | SINGLE_ACTIVE)
    rig.options = rig.options | {"arguments": SINGLE_ACTIVE} if told else {}
    overtaking = []
    with Probe(rig, ack="manual") as probe, rig.server.channel() as standby:
        probe.until_connected()
        standby.basic_consume(rig.source, lambda *delivery: overtaking.append(delivery))
        rig.publish(*range(300))
        probe.until(lambda: probe.status.prefetch > 100, "a wider window")
        standby.connection.sleep(1.5)
        for count in (100, 200, 300):
            probe.until_ended(count)
            probe.calls[count - 1].ack(multiple=True)
        standby.connection.sleep(0.05)
    assert overtaking == []
    assert numbers(probe) == list(range(300))


@classic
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
