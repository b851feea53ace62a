import contextlib

import pytest

import ackwire
from ackwire.testing import wait_until


class Recorder:
    """A handler that notes what it gets, and then does as `act` says."""

    def __init__(self, act):
        self._act = act
        self.messages, self.errors, self.results = [], [], []

    def on_message(self, message):
        self.messages.append(message)
        if self._act:
            self.results.append(self._act(message))

    def on_error(self, error):
        self.errors.append(error)

    @property
    def bodies(self):
        return [message.body for message in self.messages]

    @property
    def status(self):
        return self.app.status()["main"]

    def until(self, body):
        wait_until(lambda: body in self.bodies, lambda: f"{body}: {self.bodies} {self.errors}")

    def until_error(self, text):
        wait_until(lambda: text in str(self.errors), lambda: f"{text!r} in {self.errors}")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """`with serve(rig, act, **keys) as seen` enters once the subscriber is connected."""
    monkeypatch.chdir(tmp_path)

    @contextlib.contextmanager
    def start(rig, act=None, *, connects=True, **keys):
        seen = Recorder(act)
        table = rig.subscriber(handler=seen, **keys)
        with ackwire.serve({"subscribers": {"main": table}}) as seen.app:
            if connects:
                wait_until(lambda: seen.status.connected, lambda: f"a connection: {seen.errors}")
            yield seen

    return start


@pytest.fixture
def publisher():
    """`publisher(rig, **options)` is closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda rig, url=None, **options: stack.enter_context(
            ackwire.Publisher(url or rig.url, {**rig.options, **options})
        )
