"""docs/examples/hub runs as its README says."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from ackwire.testing import wait_until
from tests.rigs import rabbitmq
from tests.rigs.server import Child

HUB = Path(__file__).parents[3] / "docs/examples/hub"


@pytest.mark.xdist_group("rabbitmq")
def test_the_hub_shares_what_rabbitmq_brings_among_three_services(open_rig, tmp_path):
    rig = open_rig(rabbitmq.RIGS[0])
    folder = shutil.copytree(
        HUB, tmp_path / "hub", ignore=shutil.ignore_patterns("archived", "hub.db*")
    )
    place = {"cwd": folder, "env": os.environ | {"RABBIT_URL": rig.url}}
    log = tmp_path / "hub.log"
    with log.open("wb") as output:
        hub = Child([sys.executable, "-m", "ackwire", "run"], stderr=output, **place)
    try:
        wait_until(lambda: log.read_text().count("subscribed to") == 4, log.read_text)
        subprocess.run([sys.executable, "send_samples.py"], check=True, **place)
        wait_until(lambda: log.read_text().count(" filed ") == 26, log.read_text)
        hub.terminate()
        assert hub.wait(60) == 0
    finally:
        hub.end()
    files = list(folder.glob("archived/*/*"))
    assert Counter((file.parent.name, file.name.partition("-")[2]) for file in files) == {
        ("small", "small-low.edifact"): 21,
        ("small", "small-ultra.edifact"): 1,
        ("small", "small-high.xml"): 1,
        ("bulk", "medium-low.xml"): 1,
        ("bulk", "large-low.edifact"): 1,
        ("giants", "exclusive-low.edifact"): 1,
    }
    assert rig.look("documents").message_count == 0
