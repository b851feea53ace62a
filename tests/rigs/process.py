"""`ackwire run` as a real process, with a handler that writes down what happens to it."""

import json
import shutil
import signal
import sys
from collections import defaultdict
from pathlib import Path

import tomli_w

from ackwire.testing import wait_until
from tests.rigs.server import Child

HANDLER = Path(__file__).with_name("logging_handler.py")


class Log:
    """What the handler of every process in a folder has written, across restarts."""

    def __init__(self, folder):
        self._path = folder / "handler.log"
        self._path.touch()
        self._events, self._position = defaultdict(list), 0

    def events(self, kind, skip=0):
        """Those of one kind: `start`, `begin`, `end`, `error` or `stop`."""
        with self._path.open("rb") as file:
            file.seek(self._position)
            lines = file.read().split(b"\n")[:-1]
        self._position += sum(map(len, lines)) + len(lines)
        for event in map(json.loads, lines):
            self._events[event["event"]].append(event)
        return self._events[kind][skip:]

    def bodies(self, kind="end"):
        return [event["body"] for event in self.events(kind)]


class Process:
    """Runs one subscriber's table in `folder`. Without a `handler` it gets `logging_handler`."""

    def __init__(self, folder, table, *arguments, log=None):
        shutil.copy(HANDLER, folder)
        if "forward" not in table:
            table = {"handler": HANDLER.stem} | table
        number = len(list(folder.glob("run-*.toml")))
        self.config = folder / f"run-{number}.toml"
        self.config.write_text(tomli_w.dumps({"subscribers": {"main": table}}))
        self.log = log or Log(folder)
        self._output = self.config.with_suffix(".out")
        command = [sys.executable, "-m", "ackwire", "run", self.config, *arguments]
        with self._output.open("wb") as output:
            self._child = Child(command, cwd=folder, stdout=output, stderr=output)
        self.pid = self._child.pid

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    @property
    def alive(self):
        return self._child.poll() is None

    def until(self, condition, what="a condition", timeout=60):
        """As `wait_until`, but it fails at once if the process ends first."""

        def met():
            alive, value = self.alive, condition()
            assert value or alive, f"ended with {self._child.returncode} before {what}"
            return value

        return wait_until(met, what, timeout)

    def signal(self, number=signal.SIGTERM):
        self._child.send_signal(number)

    def wait(self, timeout=60):
        """The exit status."""
        return self._child.wait(timeout)

    def stop(self):
        """SIGTERM, then the exit status."""
        self.signal()
        return self.wait()

    def kill(self):
        self._child.end()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
