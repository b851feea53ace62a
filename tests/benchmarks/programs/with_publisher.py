"""Confirmed publishing with `ackwire.Publisher`, in each of its forms."""

import asyncio
import sys

import uvloop

import ackwire
from tests.benchmarks.programs.publishing import BODY, counts
from tests.benchmarks.programs.work import PREFETCH, count, job

[DESTINATION] = job.addresses


def outgoing(number):
    return (ackwire.Outgoing(DESTINATION, BODY) for _ in range(number))


def publish(publisher):
    for number in map(int, sys.stdin):
        if job.pipelined:
            publisher.publish_many(outgoing(number))
        else:
            for _ in range(number):
                publisher.publish(DESTINATION, BODY)
        count()


async def apublish(publisher):
    async for number in counts():
        if job.variant == "gathered":
            for done in range(0, number, PREFETCH):
                at_once = range(min(PREFETCH, number - done))
                await asyncio.gather(*(publisher.apublish(DESTINATION, BODY) for _ in at_once))
        elif job.pipelined:
            await publisher.apublish_many(outgoing(number))
        else:
            for _ in range(number):
                await publisher.apublish(DESTINATION, BODY)
        count()


with ackwire.Publisher(job.url, job.options) as publisher:
    if job.awaited:
        uvloop.run(apublish(publisher))
    else:
        publish(publisher)
