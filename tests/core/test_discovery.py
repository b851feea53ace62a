"""Plugins and extensions from third parties, sound and broken."""

import os
from pathlib import Path

import pytest

BROKER = "from ackwire.testing.memory import MemoryBroker\nclass B(MemoryBroker):\n    {}\n"


def installed(group, name, source):
    """An environment in which one more distribution is installed."""
    info = Path("site/third-1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: third\nVersion: 1.0\n")
    target = "third:B" if group == "brokers" else "third"
    (info / "entry_points.txt").write_text(f"[ackwire.{group}]\n{name} = {target}\n")
    Path("site/third.py").write_text(source)
    here = Path.cwd()
    return os.environ | {"PYTHONPATH": str(here / "site"), "XDG_CACHE_HOME": str(here / "cache")}


@pytest.mark.parametrize(
    ("scheme", "source", "says"),
    [
        ("third", "import its_client", "failed to import: ModuleNotFoundError"),
        ("third", "assert False, 'old'", "failed to import: AssertionError"),
        ("third", "B = 5", "not a subclass of ackwire.Broker"),
        ("third", BROKER.format("api_version = 2"), "built for API version 2"),
        ("amqp", BROKER.format("pass"), "claimed by ackwire_rabbitmq:RabbitBroker and third:B"),
    ],
)
def test_a_broken_plugin_is_named_and_leaves_the_others_working(cli, scheme, source, says):
    env = installed("brokers", scheme, source)
    done = cli("publish", f"{scheme}://", "q", env=env)
    assert (done.code, done.err.count("\n")) == (2, 1)
    assert says in done.err
    listed = cli("brokers", env=env)
    assert (listed.code, says in listed.err, "kafka" in listed.out) == (0, True, True)


@pytest.mark.parametrize("source", ["import its_client", "def on_start(nonsense): pass"])
def test_a_broken_extension_is_left_out(cli, source):
    done = cli("publish", "memory://", "q", env=installed("hooks", "third", source))
    assert (done.code, done.err.count("the extension third is left out")) == (0, 1)


EXTENSION = """
import click
def add_commands(cli): cli.add_command(click.Command("hello", callback=lambda: print("hi")))
def config_keys(): return {"third": dict[str, int]}
def on_app_start(app): print("app", app.config.extras)
def on_start(subscriber): print("start", subscriber.name)
def on_message(message): print("saw", message.body); raise RuntimeError
def on_response(response): print("response", response.verb)
"""


def test_an_extension_observes_and_adds_commands_and_keys(cli):
    env = installed("hooks", "third", EXTENSION)
    assert cli("hello", env=env).out == "hi\n"
    Path("h.py").write_text(
        "def on_start(subscriber): subscriber.publish('q', 'a')\n"
        "def on_message(message): message.stop()\n"
    )
    Path("ackwire.toml").write_text(
        '[third]\nn = 1\n[subscribers.s]\nurl = "memory://"\nsource = "q"\nhandler = "h"'
    )
    done = cli("run", env=env)
    assert done.code == 0
    assert done.out.splitlines() == [
        *("app {'third': {'n': 1}}", "start s", "saw b'a'", "response *STOP", "response *ACK")
    ]
