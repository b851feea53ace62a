"""Nothing that is published goes missing in silence."""

import asyncio

import pika
import pytest

import ackwire
from ackwire import Outgoing, PublishError
from ackwire.testing import wait_until
from ackwire.testing.conformance.probe import Probe

pytestmark = pytest.mark.rigs("rabbitmq-classic")


@pytest.fixture
def publisher(rig):
    with ackwire.Publisher(rig.url) as publisher:
        yield publisher


def bodies(rig, queue):
    return [message.body for message in rig.read(queue)]


def test_a_missing_queue_is_created_also_after_its_deletion(rig, publisher):
    for body in (b"a", b"b"):
        rig.delete_source()
        publisher.publish(rig.source, body, priority="7")
        [(_, properties, found)] = rig.peek(rig.source)
        assert (found, properties.delivery_mode, properties.priority) == (body, 2, 7)
    rig.open()  # Refused, were the queue not durable.


def test_only_the_unroutable_are_refused(rig):
    with rig.server.channel() as channel:
        channel.queue_bind(rig.source, "amq.headers", arguments={"group": rig.group})
    sent = [Outgoing("", b"same", headers={"group": g}) for g in (rig.group, "other") * 3]
    with ackwire.Publisher(rig.url, {"exchange": "amq.headers"}) as publisher:
        refused = publisher.send(sent)
    assert sorted(refused) == [1, 3, 5]
    assert "no queue takes" in str(refused[1])
    assert len(rig.read(rig.source)) == 3


def test_a_missing_exchange_is_an_error(rig):
    with (
        ackwire.Publisher(rig.url, {"exchange": "nowhere"}) as publisher,
        pytest.raises(PublishError, match="no exchange 'nowhere'"),
    ):
        publisher.publish("key", b"a")


def test_a_full_queue_refuses(rig, publisher):
    rig.create(full := rig.destination("full"), {"x-max-length": 2, "x-overflow": "reject-publish"})
    assert sorted(publisher.send([Outgoing(full, number) for number in range(4)])) == [2, 3]
    assert bodies(rig, full) == [b"0", b"1"]


@pytest.mark.parametrize(
    "fault",
    [
        {"headers": {"big": "x" * 200_000}},
        {"headers": {"n" * 256: 1}},
        {"headers": {"object": object()}},
        {"headers": {"CC": "not a list"}},
        {"priority": "high"},
        {"priority": 256},
        {"destination": ""},
        {"destination": "q" * 256},
        {"destination": "two\nlines"},
        {"destination": "amq.reserved"},
    ],
    ids=lambda fault: repr(fault)[:30],
)
def test_one_bad_message_does_not_cost_the_others(rig, publisher, fault):
    bad = Outgoing(**{"destination": rig.source, "body": b"bad"} | fault)
    refused = publisher.send([Outgoing(rig.source, b"a"), bad, Outgoing(rig.source, b"b")])
    assert list(refused) == [1]
    assert list(dict.fromkeys(bodies(rig, rig.source))) == [b"a", b"b"]


def test_a_user_who_may_not_write_is_refused(rig):
    with (
        ackwire.Publisher(rig.url_at(rig.proxy.port, "reader")) as publisher,
        pytest.raises(ackwire.BrokerRefused, match="ACCESS_REFUSED"),
    ):
        publisher.publish(rig.source, b"a")


@pytest.mark.parametrize("direct", [False, True])
def test_a_reply_reaches_a_caller_s_own_queue(rig, publisher, direct):
    replies = []
    with rig.server.channel() as channel:
        queue = "amq.rabbitmq.reply-to"
        if not direct:
            queue = channel.queue_declare("", exclusive=True).method.queue
        channel.basic_consume(queue, lambda *delivery: replies.append(delivery[3]), auto_ack=True)
        channel.basic_publish("", rig.source, b"ask", pika.BasicProperties(reply_to=queue))
        with Probe(rig) as probe:
            probe.until_ended(1)
        publisher.publish(probe.calls[0].meta["reply_to"], b"answer")
        wait_until(lambda: channel.connection.process_data_events() or replies, "the reply")
    assert replies == [b"answer"]


def test_a_queue_that_refuses_behind_an_exchange_counts_as_an_outage(rig):
    rig.create(full := rig.destination("full"), {"x-max-length": 0, "x-overflow": "reject-publish"})
    with rig.server.channel() as channel:
        channel.queue_bind(full, "amq.direct", full)
    with (
        ackwire.Publisher(rig.url, {"exchange": "amq.direct"}) as publisher,
        pytest.raises(ackwire.ConnectionLost, match="unavailable or full"),
    ):
        publisher.publish(full, b"a")


def test_an_event_loop_hears_of_refusals_and_of_a_deleted_queue(rig, publisher):
    rig.create(full := rig.destination("full"), {"x-max-length": 1, "x-overflow": "reject-publish"})

    async def main():
        for queue in (full, rig.source):
            await publisher.apublish(queue, b"a")
        with pytest.raises(PublishError, match="full"):
            await publisher.apublish(full, b"b")
        with pytest.raises(PublishError, match="cannot carry"):
            await publisher.apublish(rig.source, b"b", headers={"x" * 300: 1})
        rig.delete_source()
        await publisher.apublish(rig.source, b"c")

    asyncio.run(main())
    assert (bodies(rig, full), bodies(rig, rig.source)) == ([b"a"], [b"c"])


def test_an_event_loop_hears_of_a_deleted_exchange(rig):
    with rig.server.channel() as channel:
        channel.exchange_declare(rig.group, "fanout")
        channel.queue_bind(rig.source, rig.group)
        with ackwire.Publisher(rig.url, {"exchange": rig.group}) as publisher:
            publisher.publish("key", b"a")
            channel.exchange_delete(rig.group)
            with pytest.raises(PublishError, match="no exchange"):
                asyncio.run(publisher.apublish("key", b"b"))
    assert bodies(rig, rig.source) == [b"a"]


def test_a_message_expires_after_its_ttl(rig, publisher):
    publisher.publish(rig.source, b"brief", ttl=0.0001)
    publisher.publish(rig.source, b"lasting", ttl=10 * 365 * 86400)
    wait_until(lambda: rig.look().message_count == 1, "the expiry")
    [(_, properties, body)] = rig.peek(rig.source)
    assert (body, properties.expiration) == (b"lasting", "315360000000")


def test_each_message_can_name_its_exchange(rig):
    with rig.server.channel() as channel:
        channel.queue_bind(rig.source, "amq.direct", rig.group)
    sent = [
        Outgoing(rig.group, b"a", exchange="amq.direct"),
        Outgoing(rig.group, b"a", exchange="nowhere"),
        Outgoing(rig.group, b"a"),
        Outgoing(rig.group, b"a", exchange="e" * 256),
        Outgoing(rig.source, b"b", exchange=""),
    ]
    with ackwire.Publisher(rig.url, {"exchange": "amq.topic"}) as publisher:
        refused = publisher.send(sent)
    assert sorted(refused) == [1, 2, 3]
    assert "no exchange 'nowhere'" in str(refused[1])
    assert "no queue takes" in str(refused[2])
    assert bodies(rig, rig.source) == [b"a", b"b"]


def test_a_deleted_exchange_costs_only_its_own_messages(rig, publisher):
    with rig.server.channel() as channel:
        channel.exchange_declare(rig.group, "fanout")
        publisher.publish("key", b"unheard", exchange=rig.group, mandatory=False)
        channel.exchange_delete(rig.group)
    sent = [Outgoing("key", b"a", exchange=rig.group), Outgoing(rig.source, b"b")]
    assert list(publisher.send(sent)) == [0]
    assert bodies(rig, rig.source) == [b"b"]


def test_an_event_that_is_not_mandatory_needs_no_listener_and_creates_none(rig, publisher):
    sent = [
        Outgoing(rig.group, b"a", exchange="amq.direct", mandatory=False),
        Outgoing(rig.group, b"a", exchange="amq.direct"),
        Outgoing(missing := rig.destination("missing"), b"a", mandatory=False),
        Outgoing(rig.source, b"b", mandatory=False),
    ]
    assert list(publisher.send(sent)) == [1]
    assert bodies(rig, rig.source) == [b"b"]
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="NOT_FOUND"):
        rig.look(missing)


def test_outputs_reach_a_quorum_queue_in_order(rig):
    rig.create(out := rig.destination("out"), {"x-queue-type": "quorum"})
    with Probe(rig, *range(500), act=lambda message: message.emit(out, message.body)) as probe:
        probe.until_ended(500)
    # Read only once, since a quorum queue takes messages back in another order.
    assert bodies(rig, out) == [b"%d" % number for number in range(500)]
    rig.expect_held(0)


def test_fifty_subscribers_that_emit_need_only_one_more_connection(rig, monkeypatch):
    monkeypatch.setattr("ackwire.publishing.sharing._SLOW_SECONDS", 60)
    rig.create(results := rig.destination("results"))
    sources = [rig.destination(f"in{number}") for number in range(50)]
    for source in sources:
        rig.create(source)
    rig.send([Outgoing(source, source) for source in sources])

    def on_message(message):
        message.emit(results, message.body)

    tables = {source: rig.subscriber(source=source, handler=on_message) for source in sources}
    with ackwire.serve({"subscribers": tables}) as app:
        wait_until(lambda: all(status.handled for status in app.status().values()), "the outputs")
    assert len(rig.proxy.attempts) == 51
    assert sorted(output.body.decode() for output in rig.read(results)) == sorted(sources)
