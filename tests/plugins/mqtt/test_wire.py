"""Framing and buffering, on a socket pair of our own."""

import contextlib
import random
import socket
import tracemalloc

import pytest
from paho.mqtt.client import topic_matches_sub
from paho.mqtt.properties import VariableByteIntegers

from ackwire import ConnectionLost
from ackwire_mqtt.backlog import Backlog
from ackwire_mqtt.topics import filters_matching
from ackwire_mqtt.wire import Wire


@contextlib.contextmanager
def wired(deliver):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours = socket.create_connection(listener.getsockname())
        with ours, listener.accept()[0] as theirs:
            theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield Wire(None, deliver).wrap_socket(ours, server_hostname="127.0.0.1"), theirs


def framed(first, rest):
    return bytes([first]) + VariableByteIntegers.encode(len(rest)) + rest


@pytest.mark.parametrize("seed", range(5))
def test_packets_come_out_whole_however_the_stream_is_cut(seed):
    chance = random.Random(seed)
    sizes = [3, 127, 128, 16383, 16384] * 4
    chance.shuffle(sizes)
    sent = [(0x30 | chance.randrange(16), chance.randbytes(size)) for size in sizes]
    suback = framed(0x90, b"\0\1\1")
    stream = b"".join(framed(*packet) + suback + framed(0xD0, b"") for packet in sent)
    got = []
    with wired(lambda packets, size: got.extend(packets)) as (wire, broker):
        while stream:
            cut = chance.choice([1, 1, 1, 2, 3, 130, 9000])
            broker.sendall(stream[:cut])
            stream = stream[cut:]
            wire.read()
        while wire.pongs < len(sent):
            wire.read()
        assert wire.recv(10_000) == suback * len(sent)
    assert got == sent


def test_a_length_of_more_than_four_bytes_is_refused():
    with wired(None) as (wire, broker):
        broker.sendall(b"\x30\xff\xff\xff\xff\x01")
        with pytest.raises(ConnectionLost, match="not MQTT"):
            wire.read()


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
