"""Publishes sample orders to the embedded queue and handles them, in a scratch folder."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

COMMANDS = [
    "publish sqlite:///queue.db orders orders.jsonl --lines",
    "run --until-idle 0.5 --log-level warning",
    "dead list orders",
]

print("Order 2 is out of stock, 3 is unknown and 4 is malformed. The runtime gives its own *ACK")
print("for a message once its dead letter is stored.")
with tempfile.TemporaryDirectory() as folder:
    for name in ("ackwire.toml", "orders.py", "orders.jsonl"):
        shutil.copy(Path(__file__).with_name(name), folder)
    for command in COMMANDS:
        print(f"\n$ ackwire {command}", flush=True)
        subprocess.run([sys.executable, "-m", "ackwire", *command.split()], cwd=folder, check=True)
