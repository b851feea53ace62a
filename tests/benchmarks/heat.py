"""One case on one broker: its contenders take turns, and one that fails leaves the rest running."""

import signal
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

from tests.benchmarks.contender import Entrant


@dataclass(frozen=True)
class Effort:
    rounds: int
    scale: float
    """Multiplies every duration and count."""
    patience: int
    """Seconds that one contender gets for one step."""

    def of(self, number):
        return max(1, round(number * self.scale))


@contextmanager
def deadline(seconds):
    def late(*_):
        # Not a TimeoutError, which client libraries would take for one of their own.
        raise RuntimeError(f"not done after {seconds} s")

    signal.signal(signal.SIGALRM, late)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


class Heat:
    def __init__(self, case, broker, effort):
        self.case, self.broker, self.effort = case, broker, effort
        self.entrants = {}
        self.failures = {}
        self.notes = []
        self._samples = defaultdict(lambda: defaultdict(list))

    def run(self):
        """{contender: {metric: the median of its rounds}}, for those that did not fail."""
        try:
            for contender in self.case.contenders(self.broker.name):
                with self._guard(contender.label):
                    self.entrants[contender.label] = Entrant(contender, self.broker, self.case)
            self.case.method(self)
        finally:
            for label in list(self.entrants):
                self.withdraw(label)
        return {
            label: {metric: median(values) for metric, values in metrics.items()}
            for label, metrics in self._samples.items()
            if label not in self.failures
        }

    @contextmanager
    def _guard(self, label, patience=1):
        try:
            with deadline(self.effort.patience * patience):
                yield
        except Exception as error:
            account = self.entrants[label].account() if label in self.entrants else ""
            self.failures[label] = f"{type(error).__name__}: {error}; {account}"
            self.withdraw(label)

    def withdraw(self, label):
        if entrant := self.entrants.pop(label, None):
            entrant.close()

    def each(self, step, backwards=False, patience=1):
        results = {}
        for label in list(self.entrants)[:: -1 if backwards else 1]:
            with self._guard(label, patience):
                results[label] = step(self.entrants[label])
        return results

    def measure(self, step, rounds=None):
        """`step` returns {metric: value}. Every other round runs in the opposite order."""
        for number in range(rounds or self.effort.rounds):
            for label, metrics in self.each(step, backwards=number % 2).items():
                for metric, value in metrics.items():
                    self._samples[label][metric].append(value)

    def start(self):
        """Launch them all, and see each of them through its first messages."""
        self.each(Entrant.launch)
        self.each(Entrant.subscribed)
        self.each(lambda entrant: entrant.give(max(2, self.case.subscribers)))
        self.each(Entrant.finished)

    def finish(self):
        self.each(Entrant.settle)
        self.each(Entrant.ask_to_stop)
        self.each(Entrant.stop)
        self.each(Entrant.confirm)
