"""Verbs that come too late, too often, or never."""

import time

import pytest

from ackwire import Stalled
from ackwire.testing.conformance import Probe
from tests.faults.support import numbered

pytestmark = pytest.mark.needs("acknowledges")


def failure_code(rig, name):
    return next(verb.failed for verb in rig.declared().verbs_for("manual") if verb.name == name)


def test_a_verb_from_before_a_reconnect_fails_and_settles_no_other_message(rig):
    # The first is gone afterwards, so the second's old tag or packet id is now the third's.
    with Probe(rig, b"first", b"second", b"third", ack="manual", hasty=True) as probe:
        probe.until_ended(3)
        first, second, _ = sorted(probe.calls, key=lambda message: message.body)
        assert first.ack() == 0
        rig.revoke()
        probe.until(lambda: {b"second", b"third"} <= set(probe.bodies[3:]), "new deliveries")
        assert second.ack() == failure_code(rig, "*ACK")
        assert second.nack() == failure_code(rig, "*NACK")
    with Probe(rig) as probe:
        probe.until(lambda: {b"second", b"third"} <= set(probe.bodies), "both again")


@pytest.mark.parametrize("ack", ["on_success", "on_receipt"])
def test_surplus_verbs_leave_the_connection_up(rig, ack):
    codes = []
    bodies = numbered(10)

    def answer_thrice(message):
        codes.append((message.ack(), message.ack(), message.nack()))

    with Probe(rig, *bodies[:5], act=answer_thrice, ack=ack) as probe:
        probe.until_ended(5)
        rig.publish(*bodies[5:])
        probe.until_ended(10)
    failures = (failure_code(rig, "*ACK"), failure_code(rig, "*NACK"))
    assert codes == [(0, 0, 0) if ack == "on_receipt" else (0, *failures)] * 10
    assert (probe.errors, probe.status.reconnects) == ([], 0)
    rig.expect_held(0)


def test_a_window_full_of_unanswered_messages_is_reported_as_a_stall(rig):
    with Probe(rig, *numbered(20), ack="manual", prefetch=5, stalled_after=0.2) as probe:
        probe.until(lambda: probe.errors, "on_error")
        assert isinstance(probe.errors[0], Stalled)
        assert "unsettled" in probe.until(lambda: probe.status.stalled, "the stall")
    rig.expect_held(20)


def test_refusing_a_message_for_ever_is_no_hot_loop(rig):
    retry = {"attempts": float("inf"), "delay": 0.1}
    with Probe(rig, b"unwanted", act=lambda message: message.nack(), retry=retry) as probe:
        probe.until_ended(1)
        began = time.monotonic()
        probe.until_ended(6)
        waited = time.monotonic() - began
    # The first refusal is not delayed; the next four wait 0.1, 0.2, 0.4 and 0.8 seconds.
    assert waited > 1.0
    rig.expect_held(1)
