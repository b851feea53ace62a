"""Retries through stops and kills, a large number that wait for an hour, and a broker's timer."""

import argparse
import contextlib
import shutil
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from pathlib import Path

import psutil

from ackwire.testing.conformance import Probe
from tests.rigs import all_rigs
from tests.rigs.process import Process
from tests.rigs.rabbitmq import RabbitServer

HANDLER = Path(__file__).with_name("_waiting_handler.py")
DELAYS = [1, 5, 20]
_LINE_BYTES = 32
_SEND_AT_ONCE = 5_000
_FRESH = 20_000
_MOST_GROWTH_BYTES = 20 * 2**20
_PATIENCE_SECONDS = 900
_SHORT_CONSUMER_TIMEOUT = (
    "application:set_env(rabbit, consumer_timeout, 15000),"
    "application:set_env(rabbit, channel_tick_interval, 1000)."
)


class Subscriber:
    """`ackwire run` on a rig, with a handler whose calls can be counted across restarts."""

    def __init__(self, rig, **keys):
        shutil.copy(HANDLER, rig.folder)
        self._rig = rig
        self._table = rig.subscriber(handler=HANDLER.stem, **keys)
        self._bad, self._fresh = rig.folder / "bad.calls", rig.folder / "fresh.calls"
        self._bad.touch(), self._fresh.touch()
        self.start()

    def start(self):
        self.process = Process(self._rig.folder, self._table)

    def until(self, condition, what):
        self.process.until(condition, what, _PATIENCE_SECONDS)

    def until_failures(self, count):
        self.until(lambda: self._bad.stat().st_size >= count * _LINE_BYTES, f"{count} failures")

    def until_fresh(self, count):
        self.until(lambda: self._fresh.stat().st_size >= count, f"{count} fresh messages")

    def failures(self):
        """The time and the attempt of each."""
        lines = map(str.split, self._bad.read_text().splitlines())
        return [(float(at), int(attempt)) for at, attempt in lines]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()


def restarted_in_each_wait(rig, *, kill, ordered):
    rig.publish(b"bad")
    retry = {"delays": DELAYS, "ordered": ordered}
    with Subscriber(rig, hasty=True, retry=retry, order_by="source") as subscriber:
        for number in range(1, len(DELAYS) + 1):
            subscriber.until_failures(number)
            time.sleep(0.6)  # Into the wait.
            if kill:
                subscriber.process.kill()
            else:
                assert subscriber.process.stop() == 0, subscriber.process.output
            subscriber.start()
        subscriber.until(lambda: "dead-lettered" in subscriber.process.output, "the dead letter")
        assert subscriber.process.stop() == 0, subscriber.process.output
    times, attempts = zip(*subscriber.failures(), strict=True)
    gaps = [round(later - earlier, 2) for earlier, later in pairwise(times)]
    assert attempts == (1, 2, 3, 4), attempts
    assert all(gap >= delay for gap, delay in zip(gaps, DELAYS, strict=True)), gaps
    assert len(letters := rig.dead_letters()) == 1, letters
    rig.expect_held(0)
    return f"4 calls, {gaps} s apart"


def _publish(rig, word, count):
    for start in range(0, count, _SEND_AT_ONCE):
        numbers = range(start, min(start + _SEND_AT_ONCE, count))
        rig.publish(*(f"{word} {number}".encode().ljust(200) for number in numbers))


def many_wait(rig, messages):
    retry = {"delays": [3600], "ordered": False}
    with Subscriber(rig, retry=retry) as subscriber:
        process = psutil.Process(subscriber.process.pid)

        def cost_of_fresh(total):
            """In microseconds of processor time for each."""
            before = sum(process.cpu_times()[:2])
            _publish(rig, "fresh", _FRESH)
            subscriber.until_fresh(total)
            return round((sum(process.cpu_times()[:2]) - before) / _FRESH * 1e6)

        cost_of_fresh(_FRESH)
        alone = cost_of_fresh(2 * _FRESH)
        _publish(rig, "bad", messages // 5)
        subscriber.until_failures(messages // 5)
        early = process.memory_info().rss
        _publish(rig, "bad again", messages - messages // 5)
        subscriber.until_failures(messages)
        cost_of_fresh(3 * _FRESH)
        beside = cost_of_fresh(4 * _FRESH)
        late = process.memory_info().rss
        assert subscriber.process.stop() == 0, subscriber.process.output[-4000:]
    assert len(subscriber.failures()) == messages
    with Probe(rig, retry=retry) as probe:
        probe.app.watch_backlog()
        # SQS cannot tell a message that waits from one that a process holds.
        on_sqs = rig.plugin() == "sqs"

        def count():
            return probe.status.details.get("in_flight") if on_sqs else probe.status.waiting

        probe.until(count, "the count after a restart")
        time.sleep(3)  # For the broker's own figure, which follows what was read first.
        waiting, next_due = count(), probe.status.next_due
    assert not probe.calls
    figures = (
        f"{early >> 20} MiB at a fifth, {late >> 20} MiB at {messages:,}; a fresh message costs"
        f" {alone} µs alone and {beside} µs beside them; after a restart {waiting:,} wait"
    )
    if not on_sqs:
        assert next_due is not None, figures
        figures += f", the first for {next_due - time.time():.0f} s"
    assert late - early < _MOST_GROWTH_BYTES and beside < 2 * alone, figures
    return figures


def outlasts_consumer_timeout(rig):
    rig.publish(b"bad")
    with Subscriber(rig, retry={"delays": [delay := 75]}) as subscriber:
        subscriber.until(lambda: "dead-lettered" in subscriber.process.output, "the dead letter")
        assert subscriber.process.stop() == 0
    (first, _), (second, _) = subscriber.failures()
    assert second - first >= delay
    output = subscriber.process.output
    assert output.count("subscribed to") == 1 and "timed out" not in output, output
    return f"2 calls, {second - first:.1f} s apart, and no timeout"


def _run(rig_type, server, name, scenario):
    with (
        tempfile.TemporaryDirectory(prefix="ackwire-soak-") as folder,
        rig_type(Path(folder), server) as rig,
    ):
        try:
            outcome, passed = scenario(rig), True
        except AssertionError:
            outcome, passed = f"FAILED: {traceback.format_exc()}", False
    print(f"{rig_type.name}, {name}: {outcome}\n", end="", flush=True)  # One write for each thread.
    return passed


@contextlib.contextmanager
def _started(server_type):
    with server_type() if server_type else contextlib.nullcontext() as server:
        if server_type is RabbitServer:
            server.control("eval", _SHORT_CONSUMER_TIMEOUT)
        yield server


def _run_all(rig_type, server, given):
    scenarios = {
        f"{'kills' if kill else 'stops'}, {'held' if ordered else 'unordered'}": partial(
            restarted_in_each_wait, kill=kill, ordered=ordered
        )
        for kill in (False, True)
        for ordered in (False, True)
    }
    if rig_type.server_type is RabbitServer:
        scenarios["consumer_timeout"] = outlasts_consumer_timeout
    run = partial(_run, rig_type, server)
    # Kafka's rigs share a port, and those of SQS an environment variable.
    at_once = 1 if rig_type.plugin() in ("kafka", "sqs") else len(scenarios)
    with ThreadPoolExecutor(at_once) as pool:
        passed = [] if given.only_many else list(pool.map(run, scenarios, scenarios.values()))
    if given.messages:
        passed.append(run("many wait", partial(many_wait, messages=given.messages)))
    return all(passed)


def main(arguments=None):
    rigs = {rig.name: rig for rig in all_rigs() if rig.can("acknowledges") and rig.can("stores")}
    parser = argparse.ArgumentParser(prog="python -m tests.soak waiting", description=__doc__)
    parser.add_argument("--rig", choices=rigs, nargs="+", default=["rabbitmq-classic"])
    parser.add_argument("--messages", type=int, default=100_000, help="default: 100000; 0 skips")
    parser.add_argument("--only-many", action="store_true", help="leave out the restarts")
    given, passed = parser.parse_args(arguments), []
    for server_type, its_rigs in groupby(map(rigs.get, given.rig), attrgetter("server_type")):
        with _started(server_type) as server:
            passed += [_run_all(rig_type, server, given) for rig_type in its_rigs]
    return 0 if all(passed) else 1
