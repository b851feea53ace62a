"""The conformance suite on every rig."""

import pytest

from ackwire.testing.conformance import Conformance
from tests.rigs import PLUGINS, all_rigs, rigs_of


@pytest.mark.parametrize("plugin", PLUGINS)
def test_every_rig_is_collected(plugin):
    rigs = rigs_of(plugin)
    assert rigs
    assert all(rig.declared().name for rig in rigs)
    assert set(rigs) <= set(all_rigs())


class OnRig:
    @pytest.fixture
    def client(self, open_rig):
        return open_rig(self.client_type)


for _rig in all_rigs():
    _name = f"Test_{_rig.name}"
    globals()[_name] = type(_name, (OnRig, Conformance), {"client_type": _rig})
