import pytest

from ackwire.testing import wait_until

QUICK = {"delay": 0.01}


def test_each_code_is_produced(rig, serve):
    def answer(message):
        tries = [("*REJECT",), ("*ACK", True), ("*NACK", 1), (" ack ",), ("*ACK",), ("*NACK",)]
        return [message.respond(*words) for words in [*tries, ("*STOP",)]]

    rig.publish(b"a")
    with serve(rig, answer, ack="manual", connects=False) as seen:
        assert seen.app.wait(30)
    assert seen.results == [[-2, -3, -3, 0, -1, -1, 0]]
    assert rig.held() == 0


def test_an_ack_from_before_a_reconnect_fails_and_settles_nothing(rig, serve):
    rig.publish(b"a")
    with serve(rig, ack="manual") as seen:
        seen.until(b"a")
        rig.proxy.drop()
        wait_until(lambda: len(seen.messages) == 2)
        assert seen.messages[0].ack() == -1
    assert [message.redelivered for message in seen.messages] == [False, True]
    assert rig.held() == 1


def test_nack_delivers_again_on_the_same_connection(rig, serve):
    rig.publish(b"a", b"b")
    with serve(rig, lambda m: m.attempt < 3 and m.body == b"a" and m.nack(), retry=QUICK) as seen:
        seen.until(b"b")
        assert seen.status.reconnects == 0
    assert seen.bodies == [b"a", b"a", b"a", b"b"]
    assert rig.held() == 0


def test_a_nacked_message_stays_at_the_broker_until_it_is_handled(rig, serve):
    rig.publish(b"a")
    with serve(rig, lambda message: message.nack(), retry={"delay": 60}) as seen:
        seen.until(b"a")
    assert rig.held() == 1


def test_nack_uses_up_the_attempts(rig, serve):
    rig.publish(b"a")
    with serve(rig, lambda message: message.nack(), retry=QUICK | {"attempts": 3}) as seen:
        wait_until(lambda: seen.status.dead_letters == 1)
    assert seen.bodies == [b"a"] * 3
    assert rig.held() == 0


def test_acks_wait_behind_an_unanswered_message(rig, serve):
    rig.publish(b"a", b"gap", b"c")
    with serve(rig, lambda message: message.body == b"gap" or message.ack(), ack="manual") as seen:
        seen.until(b"c")
    assert rig.held() == 2


def test_at_qos_0_settling_verbs_are_accepted_and_send_nothing(rig, serve):
    with serve(rig, lambda message: message.ack(), ack="manual") as seen:
        rig.mosquitto_pub(rig.source, "-m", "a", qos=0)
        rig.publish(b"b")
        seen.until(b"b")
    assert seen.results == [0, 0]
    assert seen.errors == []
    assert rig.held() == 0


@pytest.mark.parametrize(
    ("subscribed", "ack"), [(0, "on_success"), (1, "manual"), (2, "on_receipt")]
)
def test_publishers_at_each_qos_are_served(rig, serve, subscribed, ack):
    with serve(rig, lambda message: message.ack(), ack=ack, options={"qos": subscribed}) as seen:
        for qos in range(3):
            rig.mosquitto_pub(rig.source, "-m", qos, qos=qos)
            seen.until(b"%d" % qos)
    assert [message.meta["qos"] for message in seen.messages] == [0, min(1, subscribed), subscribed]
    assert rig.held() == 0


def test_at_qos_2_a_stop_leaves_the_rest_for_the_next_run(rig, serve):
    keys = {"ack": "on_receipt", "options": {"qos": 2, "window": 5}}
    with serve(rig, **keys):
        pass
    rig.mosquitto_pub(rig.source, "-l", qos=2, stdin=b"".join(b"%d\n" % n for n in range(15)))
    with serve(rig, lambda message: message.stop(), connects=False, **keys) as first:
        assert first.app.wait(30)
    with serve(rig, **keys) as second:
        second.until(b"14")
    assert first.bodies + second.bodies == [b"%d" % n for n in range(15)]
