"""Bodies and headers, to and from the wire."""

import random

import pika
import pytest

import ackwire
from ackwire import Outgoing
from ackwire.testing.conformance import Probe
from ackwire_stomp.frames import Frame, Splitter, headers

AWKWARD = {
    "lines": "a\r\nreceipt:1\n\nb\r",
    "a:name\n\\": " spaces and \\n ",
    "binary": b"\xff\0\xfe",
    "destination": "/queue/elsewhere",
    "message-id": "mine",
    "content-length": "1",
    "transaction": "none",
    "expiration": "0",
    "x-max-length": "0",
    "content-type": "text/plain",
}


def test_any_header_stays_text_through_publishing_and_forward(rig):
    with ackwire.Publisher(rig.url, rig.options) as publisher:
        publisher.publish(rig.source, b"\0body\0", headers=AWKWARD, key=b"\xff", priority=5)
    with Probe(rig, forward={"destination": (out := rig.destination("out"))}):
        rig.expect_at(out, 1)
    [(_, properties, _)] = rig.peek(out)
    assert properties.headers["binary"] == AWKWARD["binary"]
    assert properties.headers["lines"] == AWKWARD["lines"]
    assert (properties.priority, properties.content_type) == (5, "text/plain")
    with Probe(rig, source=out) as probe:
        probe.until_ended(1)
    [message] = probe.calls
    assert (message.body, message.key) == (b"\0body\0", b"\xff")
    assert message.headers == AWKWARD | {"ackwire-key": b"\xff"}


def test_a_publisher_s_headers_do_not_pass_for_the_server_s(rig):
    names = ("ack", "message-id", "subscription", "destination")
    forged = dict.fromkeys(names, "forged") | {"redelivered": "true"}
    with rig.server.channel() as channel:
        channel.basic_publish("", rig.source, b"a", pika.BasicProperties(None, None, forged))
        channel.basic_publish("", rig.source, b"b", pika.BasicProperties(message_id="m-1"))
    with Probe(rig) as probe:
        probe.until_ended(2)
    assert [(each.id, each.redelivered) for each in probe.calls] == [(None, False), ("m-1", False)]
    assert probe.errors == []
    rig.expect_held(0)


def test_send_headers_go_with_each_message(rig):
    options = rig.options | {"send_headers": {"expiration": 600_000}}
    with ackwire.Publisher(rig.url, options) as publisher:
        publisher.publish(rig.source, b"a")
    [(_, properties, _)] = rig.peek(rig.source)
    assert properties.expiration == "600000"
    assert properties.delivery_mode == 2


@pytest.mark.rigs("stomp-1.2")
@pytest.mark.parametrize(
    "fault",
    [
        {"destination": "/nonsense/x"},
        {"destination": "/exchange/missing/key"},
        {"headers": {"": "nameless"}},
        {"headers": {"object": object()}},
        {"headers": {"reply-to": "r" * 300}},
        {"priority": "high"},
    ],
    ids=lambda fault: repr(fault)[:30],
)
def test_one_bad_message_does_not_cost_the_others(rig, fault):
    bad = Outgoing(**{"destination": rig.source, "body": b"bad"} | fault)
    good = [Outgoing(rig.source, body) for body in (b"a", b"b", b"c")]
    with ackwire.Publisher(rig.url) as publisher:
        assert list(publisher.send([*good[:2], bad, good[2]])) == [2]
    assert list(dict.fromkeys(each.body for each in rig.read(rig.source))) == [b"a", b"b", b"c"]


@pytest.mark.rigs("stomp-1.2")
def test_a_full_queue_is_an_error(rig):
    rig.create(full := rig.destination("full"), {"x-max-length": 1, "x-overflow": "reject-publish"})
    with ackwire.Publisher(rig.url) as publisher:
        publisher.publish(full, b"a")
        with pytest.raises(ackwire.BrokerError):
            publisher.publish(full, b"b")
    assert [each.body for each in rig.read(full)] == [b"a"]


def test_frames_come_out_the_same_wherever_the_stream_is_cut():
    frames = [
        Frame(b"MESSAGE\ncontent-length:6\n", b"\0\n\n\0\0\n"),
        Frame(b"MESSAGE\r\na:1\r\na:2\r\n", b"no length\n\n"),
        Frame(b"MESSAGE\nnul:\0\nx-content-length:9\n", b""),
        Frame(b"RECEIPT\n", b""),
    ]
    stream = b"\n\r\n".join(
        head + (b"\r\n" if b"\r" in head else b"\n") + body + b"\0" for head, body in frames
    )
    chance = random.Random(1)
    for _ in range(300):
        cuts = sorted(chance.sample(range(1, len(stream)), chance.randrange(40)))
        splitter = Splitter()
        pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert [frame for piece in pieces for frame in splitter.feed(piece)] == frames
    assert headers(frames[1].head) == {"a": b"1"}
