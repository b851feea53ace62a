"""Confirmed publishing, and the dead-letter topic."""

import pytest
from confluent_kafka import murmur2
from confluent_kafka.admin import ConfigResource, ResourceType

import ackwire
from ackwire import Outgoing
from ackwire.testing.conformance import Probe


def test_a_key_goes_to_the_partition_that_the_java_client_would_choose(rig):
    rig.add_partitions(6)
    keys = [f"key-{number}" for number in range(30)]
    with ackwire.Publisher(rig.url) as publisher:
        publisher.publish_many(Outgoing(rig.source, b"", key=key) for key in keys)
    with Probe(rig) as probe:
        probe.until_ended(len(keys))
    found = {message.key: message.meta["partition"] for message in probe.calls}
    assert found == {key: murmur2(key.encode(), 6) for key in keys}


def test_a_bad_message_is_refused_alone(rig):
    topic = rig.destination("strict")
    rig.create(topic, max_message_bytes=1000, cleanup_policy="compact")
    messages = [Outgoing(topic, b"%03d" % number * 50, key=number) for number in range(20)]
    bad = {
        2: (Outgoing(topic, b"x" * 2000, key="k"), "too large"),
        5: (Outgoing(topic, b"a compacted topic needs a key"), "validate record"),
        8: (Outgoing("no spaces", b""), "cannot name a Kafka topic"),
        9: (Outgoing(topic, b"", key="k", headers={"a\0b": "1"}), "NUL"),
        11: (Outgoing(topic, b"", key="k", headers={"\udcff": "1"}), "surrogates"),
        15: (Outgoing(rig.destination("missing"), b""), "Unknown topic"),
    }
    for position, (message, _) in bad.items():
        messages[position] = message
    with ackwire.Publisher(rig.url, {"timeout": 4}) as publisher:
        failures = publisher.send(messages)
    assert failures.keys() == bad.keys()
    for position, (_, reason) in bad.items():
        assert reason in str(failures[position])
    good = [message.body for position, message in enumerate(messages) if position not in bad]
    assert [message.body for message in rig.read(topic)] == good


def test_a_publish_that_is_not_confirmed_raises_and_the_next_one_connects_again(rig):
    with ackwire.Publisher(rig.url, {"timeout": 2}) as publisher:
        publisher.publish(rig.source, b"before")
        rig.proxy.cut()
        with pytest.raises(ackwire.ConnectionLost, match="cannot reach Kafka"):
            publisher.publish(rig.source, b"during")
        rig.proxy.restore()
        publisher.publish(rig.source, b"after")
    assert [message.body for message in rig.read(rig.source)] == [b"before", b"after"]


def test_a_10_mb_dead_letter_is_kept_in_a_topic_that_never_expires(rig):
    body = bytes(range(256)) * (10 * 2**12)

    def act(message):
        raise ackwire.Permanent("unwanted")

    with Probe(rig, body, act=act) as probe:
        probe.until(lambda: rig.committed() == {0: 1}, "the original to be acknowledged")
    assert [letter.body for letter in rig.dead_letters()] == [body]
    [answer] = rig.admin.describe_configs(
        [ConfigResource(ResourceType.TOPIC, f"{rig.group}.dead")]
    ).values()
    config = {name: entry.value for name, entry in answer.result().items()}
    assert (config["retention.ms"], config["max.message.bytes"]) == ("-1", "100000000")
