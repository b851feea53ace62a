import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

import ackwire
from ackwire import Outgoing, Publisher


def test_threads_and_tasks_share_a_publisher(memory):
    async def from_a_loop(publisher):
        await asyncio.gather(*(publisher.apublish("q", n) for n in range(100, 200)))
        publisher.publish("q", 200)

    with Publisher(memory.url) as publisher, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: publisher.publish("q", n), range(100)))
        asyncio.run(from_a_loop(publisher))
        assert publisher.publish_many(Outgoing("q", n) for n in range(201, 5000)) == 4799
    assert sorted(map(int, memory.held())) == list(range(5000))


def test_a_refusal_reaches_only_its_own_caller(memory):
    async def main(publisher):
        calls = [publisher.apublish(destination, b"x") for destination in ("q", "full", "q")]
        return await asyncio.gather(*calls, return_exceptions=True)

    memory.store.refusing.add("full")
    with Publisher(memory.url) as publisher:
        first, second, third = asyncio.run(main(publisher))
        assert (first, type(second), third) == (None, ackwire.PublishError, None)
        with pytest.raises(ackwire.PublishError, match=r"message 2 was refused.* 2 were confirmed"):
            publisher.publish_many(Outgoing(to, b"x") for to in ("q", "full", "q"))


def test_it_connects_again_and_says_when_it_cannot(memory):
    with Publisher(memory.url) as publisher:
        publisher.publish("q", "one")
        memory.store.disconnect()
        publisher.publish("q", "two")
        memory.store.down = True
        with pytest.raises(ackwire.ConnectionLost):
            publisher.publish("q", "three")
    assert memory.held() == [b"one", b"two"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_makes_its_own_connection(memory):
    with Publisher(memory.url) as publisher:
        publisher.publish("q", "parent")
        child = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(publisher.apublish("q", "child")), daemon=True
        )
        child.start()
        child.join(30)
    assert child.exitcode == 0


def test_several_loops_share_a_publisher_and_a_cancelled_call_costs_no_other(memory):
    async def main(publisher, first):
        calls = [asyncio.ensure_future(publisher.apublish("q", first + n)) for n in range(200)]
        await asyncio.sleep(0)
        for call in calls[::2]:
            call.cancel()
        return await asyncio.gather(*calls[1::2])

    with Publisher(memory.url) as publisher, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda first: asyncio.run(main(publisher, first)), (0, 200, 400)))
    assert results == [[None] * 100] * 3
    assert sorted(n for n in map(int, memory.held()) if n % 2) == list(range(1, 600, 2))


def test_a_copy_of_an_outgoing_has_every_field():
    original = Outgoing("out", b"")
    for name in Outgoing.__slots__:
        setattr(original, name, name)
    copy = original.copy_as(Outgoing)
    assert tuple(getattr(copy, name) for name in Outgoing.__slots__) == Outgoing.__slots__
