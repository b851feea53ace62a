"""The conformance suite on every rig."""

from importlib.metadata import entry_points
from pathlib import Path

import pytest

from ackwire.testing.conformance import Conformance
from tests.rigs import PLUGINS, all_rigs, rigs_of


@pytest.mark.parametrize("plugin", PLUGINS)
def test_every_rig_is_collected(plugin):
    rigs = rigs_of(plugin)
    assert rigs
    assert all(rig.declared().name for rig in rigs)
    assert set(rigs) <= set(all_rigs())


def test_every_built_in_broker_has_a_rig():
    modules = {point.module.split(".")[0] for point in entry_points(group="ackwire.brokers")}
    built_in = {path.name for path in Path(__file__).parents[2].glob("plugins/*/src/*")} & modules
    assert {f"ackwire_{plugin}" for plugin in PLUGINS} == built_in


class OnRig:
    @pytest.fixture
    def client(self, open_rig):
        return open_rig(self.client_type)


for _rig in all_rigs():
    _name = f"Test_{_rig.name}"
    globals()[_name] = type(_name, (OnRig, Conformance), {"client_type": _rig})
