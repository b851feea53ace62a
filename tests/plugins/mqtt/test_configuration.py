from types import SimpleNamespace

import pytest

import ackwire
from ackwire import ConfigError
from tests.rigs.mqtt import Mqtt5
from tests.rigs.server import free_port


def table(**keys):
    handler = SimpleNamespace(on_message=lambda: None)
    return {"url": f"mqtt://127.0.0.1:{free_port()}", "source": "a/b", "handler": handler} | keys


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"options": {"qos": 2}}, "on_receipt"),
        ({"options": {"qos": 3}}, "qos"),
        ({"options": {"version": 4}}, "version"),
        ({"options": {"version": 3, "session_expiry": 60}}, "session_expiry"),
        ({"options": {"share": "a/b"}}, "share"),
        ({"options": {"share": "a+"}}, "wildcard"),
        ({"options": {"client_id": "a\nb"}}, "client id"),
        ({"options": {"tls": {"verify": False}}}, "mqtts://"),
        ({"url": "mqtt://127.0.0.1:1/topic"}, "source"),
        ({"source": "a/#/b"}, "last"),
        ({"source": ["a", "b+"]}, "whole level"),
        ({"source": "$share/alone"}, "NAME/FILTER"),
        ({"source": "a\0b"}, "control characters"),
        ({"dead_letter": "a/dead"}, "store"),
        ({"verbs": ["*REJECT"]}, "REJECT"),
    ],
)
def test_a_wrong_configuration_is_refused_with_its_cause(keys, cause):
    with (
        pytest.raises(ConfigError, match=cause),
        ackwire.serve({"subscribers": {"x": table(**keys)}}),
    ):
        pass


def test_two_subscribers_cannot_have_one_client_id():
    first = table(group="same")
    second = table(url=first["url"], source="other", options={"client_id": "same"})
    config = {"subscribers": {"first": first, "second": second}}
    with pytest.raises(ConfigError, match="client id 'same'"), ackwire.serve(config):
        pass


@pytest.mark.parametrize(
    ("source", "topic", "matches"),
    [
        ("a/+", "a/b", True),
        ("a/+", "a/b/c", False),
        ("a/#", "a", True),
        ("$share/g/a/#", "a/b", True),
        ("#", "$SYS/load", False),
    ],
)
def test_a_source_matches_by_the_rules_of_filters(source, topic, matches):
    assert Mqtt5.declared().matches(source, topic) is matches
