"""How many requests it makes, and what it does when AWS refuses or throttles them."""

import time

import pytest

import ackwire
from ackwire import Outgoing
from ackwire.testing.conformance import Probe
from ackwire.testing.conformance.probe import NAME
from tests.faults.support import numbered
from tests.plugins.sqs.front import error

THROTTLED = [
    error(400, "RequestThrottled"),
    error(403, "ThrottlingException", "RequestThrottled"),
    error(400, "KmsThrottled", "KMS.ThrottlingException"),
    error(403, "OverLimit"),
    error(503, "ServiceUnavailable"),
]


@pytest.mark.parametrize(("count", "seconds"), [(300, 0), (300, 0.005)])
def test_a_backlog_costs_a_request_for_four_messages_at_most(standard, front, count, seconds):
    with Probe(standard, *numbered(count), act=lambda _: time.sleep(seconds)) as probe:
        probe.app.watch_backlog()
        probe.until_ended(count)
    standard.expect_held(0)
    assert len(front.requests) <= count / 4, front.counts()


def test_several_batches_are_in_flight(standard, front):
    front.answer = lambda action, request: time.sleep(0.1)
    with ackwire.Publisher(standard.url) as publisher:
        publisher.publish_many([Outgoing(standard.source, number) for number in range(150)])
    with Probe(standard, prefetch=100) as probe:
        probe.until_ended(150)
    assert front.counts()["SendMessageBatch"] == 15
    assert all(front.most_open[verb] > 1 for verb in front.counts() if "Message" in verb)


def test_idle_it_has_one_long_poll_and_a_stop_gives_back_what_that_takes(standard, front):
    with Probe(standard, options={"wait": 20}, stop_timeout=0.5) as probe:
        probe.app.watch_backlog()
        probe.until(lambda: front.open["ReceiveMessage"], "the long poll")
        time.sleep(2.5)
        assert front.counts() == {"GetQueueUrl": 1, "GetQueueAttributes": 1, "ReceiveMessage": 1}
        probe.app.stop()
        assert not probe.app.wait(1)
        standard.publish("late")
        assert probe.app.wait(10)
    assert (probe.calls, probe.errors) == ([], [])
    assert dict(front.requests)["ReceiveMessage"]["WaitTimeSeconds"] == 20
    assert standard.server.counts(standard.source) == [1, 0, 0]


def test_throttling_is_an_outage(standard, front):
    with Probe(standard, hasty=True) as probe, ackwire.Publisher(standard.url) as publisher:
        probe.until_connected()
        front.answer = lambda action, _: "Message" in action and THROTTLED[0]
        with pytest.raises(ackwire.ConnectionLost, match="RequestThrottled"):
            publisher.publish(standard.source, "throttled")
        probe.until(lambda: probe.errors, "on_error")
        front.answer = lambda *_: None
        publisher.publish(standard.source, "after")
        probe.until_ended(1)
    assert {type(one) for one in probe.errors} == {ackwire.ConnectionLost}
    assert (probe.bodies, standard.dead_letters()) == ([b"after"], [])


def test_a_mishap_of_any_passing_kind_costs_no_held_message(standard, front):
    mishaps = list(THROTTLED)

    def every_other_poll(action, _):
        if action == "ReceiveMessage" and front.counts()[action] % 2 and mishaps:
            return mishaps.pop()
        return None

    front.answer = every_other_poll
    with Probe(standard, *numbered(50), ack="manual", prefetch=60) as probe:
        probe.until_ended(50)
        assert [message.ack() for message in probe.calls] == [0] * 50
    assert (mishaps, probe.errors) == ([], [])


@pytest.mark.parametrize(
    "refusal",
    [
        error(403, "AccessDeniedException", "AccessDenied"),
        error(403, "UnrecognizedClientException", "InvalidClientTokenId"),
    ],
    ids=["permission", "credentials"],
)
def test_a_refusal_fails_the_subscriber(standard, front, refusal):
    front.answer = lambda action, _: action == "ReceiveMessage" and refusal
    with Probe(standard, may_fail=True) as probe:
        assert probe.app.wait(standard.timeout)
    assert probe.app.failed
    assert [isinstance(one, ackwire.BrokerRefused) for one in probe.errors] == [True]
    assert standard.source in str(probe.errors[0])


def test_an_entry_that_aws_refuses_costs_no_other(standard, front):
    failed = {"Id": "1", "SenderFault": True, "Code": "InvalidParameterValue", "Message": "too big"}
    front.answer = lambda action, _: "Send" in action and (200, {"Failed": [failed]}, {})
    sent = [Outgoing(standard.source, number) for number in range(3)]
    with ackwire.Publisher(standard.url) as publisher:
        assert {at: str(why) for at, why in publisher.send(sent).items()} == {
            1: "InvalidParameterValue: too big"
        }
        failed |= {"SenderFault": False, "Code": "InternalError"}
        with pytest.raises(ackwire.ConnectionLost):
            publisher.send(sent)


def test_a_delete_that_aws_refuses_is_reported(standard, front):
    failed = {"Id": "0", "SenderFault": True, "Code": "ReceiptHandleIsInvalid"}
    front.answer = lambda action, _: "Delete" in action and (200, {"Failed": [failed]}, {})
    with Probe(standard, "x", options={"ack_delay": 0}) as probe:
        [reported] = probe.until(lambda: probe.errors, "on_error")
    assert isinstance(reported, ackwire.VerbFailed)
    assert probe.status.reconnects == 0


def test_only_the_newest_delivery_of_a_message_counts(standard):
    with Probe(standard, "x", ack="manual", prefetch=5) as probe:
        probe.until_ended(1)
        standard.sqs.change_message_visibility(
            QueueUrl=standard.server.queue_url(standard.source),
            ReceiptHandle=probe.calls[0].raw["ReceiptHandle"],
            VisibilityTimeout=0,
        )
        probe.until_ended(2)
        assert [message.ack() for message in probe.calls] == [-20, 0]
    standard.expect_held(0)


def test_a_long_retry_waits_in_the_queue_and_counts_on_in_another_process(standard, front):
    def fail_once(message):
        assert message.attempt == 2

    keys = {"act": fail_once, "retry": {"delays": [2, 600]}}
    with Probe(standard, "x", **keys) as first:
        first.until(lambda: front.counts()["ChangeMessageVisibilityBatch"], "the refusal")
    with Probe(standard, state_dir="another", **keys) as second:
        second.until_ended(1)
    assert len(first.calls) == len(second.calls) == 1
    standard.expect_held(0)


def test_a_delivery_that_did_not_fail_uses_no_attempt(standard):
    standard.publish("x")
    url = standard.server.queue_url(standard.source)
    for _ in range(3):  # As other replicas would that are stopping.
        assert standard.sqs.receive_message(QueueUrl=url, VisibilityTimeout=0)["Messages"]

    def refuse_twice_then_fail(message):
        assert message.meta["receive_count"] < 6
        message.nack(delay=1)

    with Probe(standard, act=refuse_twice_then_fail, retry={"delays": [600]}) as probe:
        probe.until(lambda: probe.status.failed, "the failure")
        assert (probe.status.retries, probe.status.dead_letters) == (1, 0)
    assert [message.attempt for message in probe.calls] == [1, 1, 1]
    standard.expect_held(1)


def test_dead_letters_are_kept_for_as_long_as_sqs_allows_and_looking_hides_none(standard, front):
    dead = standard.dead_letter_destination()
    with Probe(standard, act=lambda message: message.term()) as probe:
        plan = probe.app.config.plans[NAME]
        assert list(ackwire.list_dead_letters(plan)) == []
        assert "CreateQueue" not in front.counts()
        standard.publish(*numbered(45))
        probe.until(lambda: probe.status.dead_letters == 45, "the dead letters")
    assert dict(front.requests)["CreateQueue"]["Attributes"] == {
        "MessageRetentionPeriod": "1209600"
    }
    assert len(ackwire.list_dead_letters(plan)) == 45
    assert standard.server.counts(dead) == [45, 0, 0]
