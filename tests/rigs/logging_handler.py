"""The handler of `Process`. It appends a line of JSON to `handler.log` for all that happens.

A body that starts with `hold` waits for a file named `release`; `raise` raises; `die` kills the
process. `params.sleep` slows every call.
"""

import json
import os
import signal
import time
from pathlib import Path

FOLDER = Path(__file__).parent
LOG = os.open(FOLDER / "handler.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def write(event, **fields):
    # One unbuffered write, so that a kill loses nothing and processes do not interleave.
    os.write(LOG, json.dumps({"event": event, "pid": os.getpid(), **fields}).encode() + b"\n")


def on_start():
    write("start")


def on_message(message, subscriber):
    body = message.body[:40].decode(errors="replace").rstrip()
    write("begin", body=body, redelivered=message.redelivered)
    if body.startswith("die"):
        os.kill(os.getpid(), signal.SIGKILL)
    if body.startswith("raise"):
        raise ValueError("asked to raise")
    while body.startswith("hold") and not (FOLDER / "release").exists():
        time.sleep(0.01)
    if pause := subscriber.params.get("sleep"):
        time.sleep(pause)
    write("end", body=body)


def on_error(error):
    write("error", kind=type(error).__name__, text=str(error))


def on_stop():
    write("stop")
