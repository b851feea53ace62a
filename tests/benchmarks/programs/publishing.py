"""How a publishing contender is told to publish: a count per line of standard input."""

import asyncio
import sys

from tests.benchmarks.programs.bodies import order

BODY = order()


async def counts():
    while line := await asyncio.to_thread(sys.stdin.readline):
        yield int(line)
