"""Backlogs, slow handlers and the limits of a Mosquitto that nobody has tuned."""

import threading
import time
import tracemalloc

import pytest

from ackwire import Outgoing
from ackwire.testing import wait_until
from tests.rigs.mqtt import Mqtt3, Mqtt5, StockMosquitto


class Stock5(Mqtt5):
    server_type = StockMosquitto


class Stock3(Mqtt3):
    server_type = StockMosquitto
    options = {"version": 3}


class Qos0Mosquitto(StockMosquitto):
    def settings(self):
        return ["max_qos 0"]


class Qos0Only(Mqtt5):
    server_type = Qos0Mosquitto


def numbers(count):
    return [b"%d" % number for number in range(count)]


def test_a_burst_beyond_the_brokers_queue_waits_for_a_busy_handler(open_rig, serve):
    rig, go = open_rig(Stock5), threading.Event()
    with serve(rig, lambda message: go.wait(60)) as seen:
        rig.publish(*numbers(3000))
        go.set()
        wait_until(lambda: len(seen.messages) >= 3000)
    assert seen.bodies == numbers(3000)


@pytest.mark.parametrize("stock", [Stock5, Stock3])
def test_a_message_that_is_always_refused_does_not_stall_the_window(open_rig, serve, stock):
    rig = open_rig(stock)
    retry = {"attempts": float("inf"), "delay": 600}
    with serve(rig, lambda m: m.body == b"bad" and m.nack(), retry=retry, prefetch=100) as seen:
        rig.publish(b"bad", *numbers(300))
        seen.until(b"299")
        assert seen.status.dead_letters == 1
    assert rig.held() == 0


@pytest.mark.parametrize("stock", [Stock5, Stock3])
def test_a_nack_behind_a_backlog_is_delivered_again(open_rig, serve, stock):
    def refuse_once(message):
        return message.body == b"first" and message.attempt == 1 and message.nack()

    rig = open_rig(stock)
    rig.publish(b"first", *numbers(300))
    with serve(rig, refuse_once, retry={"delay": 600}, prefetch=100) as seen:
        seen.until(b"299")
        assert seen.status.dead_letters == 0
    assert seen.bodies == [b"first", b"first", *numbers(300)]
    assert rig.held() == 0


@pytest.mark.parametrize("ack", ["on_success", "on_receipt"])
def test_memory_stays_flat_when_the_broker_sends_its_whole_backlog(rig, serve, ack):
    body, go = bytes(100_000), threading.Event()
    rig.publish(*[body] * 500)
    tracemalloc.start()
    try:
        with serve(rig, lambda message: go.wait(60), ack=ack, prefetch=5) as seen:
            seen.until(body)
            go.set()
            wait_until(lambda: seen.messages.clear() or seen.status.handled == 500)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30_000_000
    assert rig.held() == 0


def test_the_connection_outlasts_a_time_without_room(rig, serve):
    rig.publish(*[bytes(100_000)] * 20, b"end")

    def pause_once(message):
        if len(seen.messages) == 1:
            time.sleep(4.5)  # More than twice the shortest keep-alive.

    with serve(rig, pause_once, prefetch=1, options={"heartbeat": 0.5}, connects=False) as seen:
        seen.until(b"end")
        assert (seen.status.reconnects, seen.errors) == (0, [])
    assert len(seen.messages) == 21


@pytest.mark.parametrize("ending", ["stop", "cut"])
def test_qos_0_messages_without_room_are_handled_before_the_end(rig, serve, ending):
    go = threading.Event()
    with serve(rig, lambda message: go.wait(60), prefetch=5, options={"qos": 0}) as seen:
        rig.publish(*numbers(200))
        seen.until(b"0")
        if ending == "cut":
            rig.server.restart()
            seen.until_error("lost 127.0.0.1")
        else:
            seen.app.stop()
        go.set()
    assert seen.bodies == numbers(200)


def test_qos_0_messages_behind_an_unread_backlog_are_handled_at_a_stop(rig, serve):
    go = threading.Event()
    rig.publish(*[bytes(100_000)] * 20)
    with serve(rig, lambda message: go.wait(60), prefetch=2) as seen:
        rig.mosquitto_pub(rig.source, "-m", "loose", qos=0)
        rig.mosquitto_pub(rig.source, "-m", "kept")
        seen.app.stop()
        go.set()
    assert b"loose" in seen.bodies
    assert len(seen.bodies) + rig.held() == 22


def test_a_stop_does_not_read_through_an_endless_backlog(rig, serve, monkeypatch):
    monkeypatch.setattr("ackwire_mqtt.consumer.MOST_IN_FLIGHT", 10)
    rig.publish(*[bytes(50_000)] * 200)
    rig.mosquitto_pub(rig.source, "-m", "last")
    go = threading.Event()
    with serve(rig, lambda message: go.wait(60), prefetch=2) as seen:
        seen.until(bytes(50_000))
        rig.mosquitto_pub(rig.source, "-m", "out of reach", qos=0)
        seen.app.stop()
        go.set()
    assert (b"out of reach" in seen.bodies, seen.errors) == (False, [])
    assert len(seen.bodies) + rig.held() == 201


def test_a_broker_that_grants_only_qos_0_is_not_trusted_by_default(open_rig, serve):
    with serve(open_rig(Qos0Only), connects=False) as seen:
        assert seen.app.wait(30)
    assert "grants only QoS 0" in str(seen.errors[0])


def test_a_backlog_with_more_messages_than_packet_ids_arrives_once(rig, serve, publisher):
    publisher(rig).publish_many(Outgoing(rig.source, body) for body in numbers(70_000))
    with serve(rig) as seen:
        wait_until(lambda: len(seen.messages) >= 70_000)
    assert seen.bodies == numbers(70_000)
    assert rig.held() == 0


def test_without_a_disk_for_the_backlog_what_was_read_is_still_handled(
    rig, serve, monkeypatch, tmp_path
):
    monkeypatch.setattr("ackwire_mqtt.connection._MEMORY_BYTES", 0)
    with serve(rig) as seen:
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
        rig.mosquitto_pub(rig.source, "-m", "comes only once", qos=0)
        seen.until(b"comes only once")
        seen.until_error("cannot buffer in a temporary file")
