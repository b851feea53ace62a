import json

from tests.faults.support import dead_bodies, subscribed

ORDERS = """
from pathlib import Path

from pydantic import BaseModel


class Order(BaseModel):
    number: int


def on_start(subscriber):
    subscriber.state = []


def on_message(message, payload: Order, subscriber):
    if payload.number == 2 and message.attempt == 1:
        raise TimeoutError("the warehouse is slow")
    subscriber.state.append(payload.number)
    if len(subscriber.state) == 3:
        message.stop()


def on_stop(subscriber):
    Path("taken.json").write_text(str(sorted(subscriber.state)))
"""


def test_one_handler_file_runs_unchanged_on_every_broker(rig, run):
    (rig.folder / "orders.py").write_text(ORDERS)
    process = subscribed(run, rig, handler="orders", retry={"delay": 0.01})
    rig.publish({"number": 1}, b"not an order", {"number": 2}, {"number": 3})
    assert process.wait() == 0
    assert json.loads((rig.folder / "taken.json").read_text()) == [1, 2, 3]
    assert dead_bodies(rig) == [b"not an order"]
    rig.expect_held(0)
