"""Counters in a file that a contender and the benchmark both map, so that counting is no I/O."""

import mmap

CALLS, GOAL, STARTED_AT, REACHED_AT, OUT_OF_ORDER, WAITS = range(6)
MOST_WAITS = 10_000
SIZE = 8 * (WAITS + MOST_WAITS)


def attach(descriptor):
    return memoryview(mmap.mmap(descriptor, SIZE)).cast("q")
