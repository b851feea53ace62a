import subprocess
import sys
from types import SimpleNamespace

import pytest

from ackwire import ConfigError, Permanent, StartRefused, Unavailable
from ackwire.testing import Harness

ACKNOWLEDGING = [None, "amqp", "kafka", "nats", "mqtt", "stomp", "sqlite"]


def handler(on_message, **hooks):
    return SimpleNamespace(on_message=on_message, **hooks)


def bodies(messages):
    return [message.body for message in messages]


def test_it_can_be_imported_without_pytest():
    program = "import sys; sys.modules['pytest'] = None; from ackwire.testing import Harness"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("like", ACKNOWLEDGING)
def test_feed_returns_once_everything_is_acknowledged(like):
    with Harness(handler(lambda: None), like=like) as harness:
        for round_ in range(1, 4):
            harness.feed(*range(250))
            assert len(harness.acked) == len(harness.responses) == 250 * round_
        assert harness.unsettled == harness.errors == harness.published == []


@pytest.mark.parametrize("like", [*ACKNOWLEDGING, "redis"])
def test_retries_take_no_time_and_end_in_a_dead_letter(like):
    def on_message():
        raise ValueError("no")

    with Harness(handler(on_message), like=like, retry={"attempts": 4, "delay": 3600}) as harness:
        harness.feed(b"bad", key="k", headers={"colour": "red"})
        [letter] = harness.dead_letters
    assert (letter.body, letter.key, letter.headers) == (b"bad", "k", {"colour": "red"})
    assert (letter.attempts, letter.error) == (4, "ValueError: no")
    assert len(harness.errors) == 4
    assert harness.published == []


@pytest.mark.parametrize("like", ACKNOWLEDGING)
def test_a_refused_message_waits_for_redeliver_whatever_its_delay(like):
    deliveries = []

    def on_message(message):
        deliveries.append(message.redelivered)
        if message.body == b"later" and deliveries.count(True) < 2:
            message.nack(delay=3600)

    with Harness(handler(on_message), like=like) as harness:
        harness.feed(b"later", b"now")
        assert (bodies(harness.refused), bodies(harness.acked)) == ([b"later"], [b"now"])
        harness.redeliver()
        assert bodies(harness.refused) == [b"later"] * 2
        harness.redeliver()
        assert harness.unsettled == []
    assert deliveries == [False, False, True, True]


def test_a_delayed_refusal_beside_an_unanswered_message_does_not_keep_feed_waiting():
    def on_message(message):
        if message.body == b"later":
            message.nack(delay=3600)

    with Harness(handler(on_message), ack="manual") as harness:
        harness.feed(b"unanswered", b"later")
        assert bodies(harness.unsettled) == [b"unanswered", b"later"]


def test_unavailable_holds_everything_until_redeliver():
    database = SimpleNamespace(up=False, rows=[])

    def on_message(message, subscriber):
        if not subscriber.state.up:
            raise Unavailable("the database is down")
        subscriber.state.rows.append((message.body, message.attempt))

    with Harness(handler(on_message), state=database) as harness:
        harness.feed(b"a", b"b")
        assert (len(harness.errors), len(harness.unsettled)) == (1, 2)
        database.up = True
        harness.redeliver()
    assert database.rows == [(b"a", 1), (b"b", 1)]


@pytest.mark.parametrize(
    ("like", "verb", "code"),
    [
        ("amqp", ("*REJECT", "yes"), -20),
        ("amqp", ("*TERM",), -2),
        ("kafka", ("*NACK", -1), -20),
        ("nats", ("*ACK_SYNC", -1), -26),
        ("nats", ("*ACK_SYNC", 10**9), 0),
        ("stomp", ("*NACK", 1), -3),
        ("redis", ("*ACK",), -2),
    ],
)
def test_verbs_get_the_codes_of_the_plugin_that_it_is_like(like, verb, code):
    codes = []

    def on_message(message):
        codes.append(message.respond(*verb))
        message.respond("*ACK")

    with Harness(handler(on_message), like=like) as harness:
        harness.feed(b"x")
    assert codes == [code]


def test_it_has_that_plugins_modes_and_options():
    with Harness(
        handler(lambda message: message.last_polled and message.ack()), like="stomp", ack="client"
    ) as harness:
        harness.feed(1, 2, 3)
        assert bodies(harness.acked) == [b"1", b"2", b"3"]
    with Harness(
        handler(lambda message: message.term()), like="redis", options={"mode": "stream"}
    ) as harness:
        harness.feed(b"x")
        assert bodies(harness.dead_letters) == [b"x"]
    with pytest.raises(ConfigError, match="client"):
        Harness(handler(lambda: None), like="amqp", ack="client").__enter__()


def test_discarded_and_published_messages_are_shown():
    async def on_message(message, subscriber):
        await subscriber.apublish("audit", message.body, key="k")
        message.reject(requeue=False)

    with Harness(handler(on_message), like="amqp") as harness:
        harness.feed(b"x")
    assert bodies(harness.discarded) == [b"x"]
    assert [(each.destination, each.body) for each in harness.published] == [("audit", b"x")]


def test_a_batch_handler_gets_one_feed_together():
    sizes = []
    with Harness(SimpleNamespace(on_batch=lambda messages: sizes.append(len(messages)))) as harness:
        harness.feed(1, 2, 3)
    assert sizes == [3]


def test_feed_returns_when_the_handler_stops():
    with Harness(handler(lambda message: message.stop())) as harness:
        harness.feed(1, 2)
        assert harness.stopped
    assert (bodies(harness.acked), bodies(harness.unsettled)) == ([b"1"], [b"2"])


def test_a_refused_start_raises():
    def on_start():
        raise Permanent("no licence")

    with pytest.raises(StartRefused, match="no licence"):
        Harness(handler(lambda: None, on_start=on_start)).__enter__()


def test_a_handler_that_never_finishes_fails_the_test():
    def on_message():
        raise ValueError

    harness = Harness(handler(on_message), retry={"attempts": float("inf")}, timeout=0.05)
    with harness, pytest.raises(AssertionError, match="run out of work"):
        harness.feed(b"x")
