import contextlib
import uuid
from types import SimpleNamespace

import pytest

import ackwire
from ackwire.testing.store import Store
from tests.plugins.ops.support import Http, Service
from tests.rigs.nats import NatsPull


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ACKWIRE_TOKEN", raising=False)


@pytest.fixture
def http():
    return Http()


@pytest.fixture
def store():
    name = uuid.uuid4().hex
    store = Store.named(name)
    store.url = f"memory://{name}"
    yield store
    Store.forget(name)


@pytest.fixture
def serve(http, store):
    """`serve(on_message)` hosts the subscriber `main` on the source `in` of the memory broker."""
    with contextlib.ExitStack() as stack:

        def start(on_message=lambda: None, *, name="main", ops=None, top=None, **keys):
            table = {"url": store.url, "source": "in", "retry": {"attempts": 1}}
            table |= {"handler": SimpleNamespace(on_message=on_message)} | keys
            config = {"ops": http.table | (ops or {}), "subscribers": {name: table}}
            return stack.enter_context(ackwire.serve(config | (top or {})))

        yield start


@pytest.fixture
def broker(open_rig):
    """A real broker whose subscribers compete."""
    return open_rig(NatsPull)


@pytest.fixture
def service(tmp_path):
    """`service(document)` starts `ackwire run`. It is killed after the test."""
    started = []

    def start(document, *arguments):
        started.append(Service(tmp_path, document, *arguments))
        return started[-1]

    yield start
    for one in started:
        one.kill()
        print(one.output[-4000:])
