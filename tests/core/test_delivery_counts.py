"""Failed calls, worked out from a broker's count of deliveries."""

import random
from types import SimpleNamespace

import pytest

from ackwire import Message
from ackwire.broker import Acks, Stream
from ackwire.engine import RetrySettings
from ackwire.runtime import delivery_counts, retry_file
from ackwire.runtime.delivery_counts import DeliveryCounts

DELAYS = (5, 20, 600)
START, LONG_POLL, LEASE = 1_800_000_000.0, 20, 30


class Delivery(Message):
    source = id = "same"
    first_delivered_at = START
    delivery_count = 1

    def __init__(self, count):
        super().__init__(b"body", None, Stream(Acks.ANY_ORDER), redelivered=count > 1)
        self.delivery_count = count


class Queue:
    """It has one message, and a clock that only the test moves."""

    def __init__(self, folder):
        self.now, self.deliveries, self._folder = START, 0, folder

    def start(self, host="first"):
        schedule = RetrySettings(len(DELAYS) + 1, delays=DELAYS)
        return DeliveryCounts(self._folder / host, "main", "group", schedule)

    def deliver(self, process):
        self.deliveries += 1
        [failures] = process.arrived([Delivery(self.deliveries)], LONG_POLL).values()
        return failures

    def refuse(self, process, failures, delay):
        process.refused([Delivery(self.deliveries)], failures, delay)
        self.now += delay

    def fail(self, process):
        """Returns the failures that came before this one."""
        failures = self.deliver(process)
        self.refuse(process, failures + 1, DELAYS[min(failures, len(DELAYS) - 1)])
        return failures


@pytest.fixture
def queue(tmp_path, monkeypatch):
    queue = Queue(tmp_path)
    clock = SimpleNamespace(time=lambda: queue.now)
    for module in (delivery_counts, retry_file):
        monkeypatch.setattr(module, "time", clock)
    return queue


def test_stops_crashes_and_refusals_use_no_attempt(queue):
    choose, process = random.Random(1).choice, queue.start()
    for expected in range(len(DELAYS) + 1):
        for _ in range(20):
            assert queue.deliver(process) == expected
            match choose(["stop", "crash", "nack"]):
                case "nack":
                    queue.refuse(process, expected, 3600)
                case how:
                    queue.now += LEASE * (how == "crash")
                    process = queue.start()
        assert queue.fail(process) == expected


def test_the_last_poll_of_a_killed_process_uses_no_attempt(queue):
    process = queue.start()
    for expected in range(len(DELAYS) + 1):
        assert queue.fail(process) == expected
        process = queue.start()
        queue.deliveries += 1
        queue.now += LEASE


def test_replicas_count_each_others_failures(queue):
    replicas = [queue.start(host) for host in ("first", "second")]
    queue.now += 0.5  # The clocks differ.
    counts = [queue.fail(replicas[turn % 2]) for turn in range(2)]
    assert [*counts, queue.fail(queue.start("third"))] == [0, 1, 2]


def test_what_other_replicas_gave_back_at_once_is_no_failure(queue):
    for expected in range(len(DELAYS) + 1):
        queue.deliveries += 3
        assert queue.fail(queue.start(f"host {expected}")) == expected


@pytest.mark.parametrize("schedule", [RetrySettings(), RetrySettings(delay=50, max_delay=3600)])
def test_no_wait_is_shorter_than_the_least(schedule):
    for failures in range(1, 100):
        least = schedule.least_after(failures)
        assert least <= schedule.after(failures) <= 1.25 * least
