import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest

import ackwire
from ackwire.testing.store import Store

QUICK_RETRY = {"attempts": 3, "delay": 0.01, "max_delay": 0.05}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Memory:
    """A fresh memory broker with the source `q`."""

    def __init__(self):
        self.name = uuid.uuid4().hex
        self.url = f"memory://{self.name}"
        self.store = Store.named(self.name)

    def publish(self, *bodies, **fields):
        self.store.add([ackwire.Outgoing("q", body, **fields) for body in bodies])

    def table(self, **keys):
        hooks = {name: keys.pop(name) for name in list(keys) if callable(keys[name])}
        handler = hooks.pop("handler", None) or SimpleNamespace(**hooks)
        table = {"url": self.url, "source": "q", "retry": QUICK_RETRY}
        return table | ({} if "forward" in keys else {"handler": handler}) | keys

    def serve(self, state=None, **keys):
        return ackwire.serve({"subscribers": {"main": self.table(**keys)}}, state=state)

    def held(self, destination="q"):
        return [message.body for message in self.store.held(destination)]

    @property
    def acked(self):
        return [message.body for message in self.store.acked]

    @property
    def dead(self):
        return self.held("main.dead")


@pytest.fixture
def memory():
    memory = Memory()
    yield memory
    Store.forget(memory.name)


@pytest.fixture
def cli(tmp_path):
    def run(*arguments, stdin=b"", env=None):
        command = [sys.executable, "-m", "ackwire", *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=90, env=env)
        return SimpleNamespace(
            code=done.returncode, out=done.stdout.decode(), err=done.stderr.decode()
        )

    return run
