import pytest

from ackwire import BrokerRefused
from tests.rigs.mqtt import Mqtt3, Mqtt5, StockMosquitto
from tests.rigs.server import HOST, free_port
from tests.rigs.tls import Certificates


class TlsMosquitto(StockMosquitto):
    """Has a second listener, for `localhost` only, that wants a client certificate."""

    def settings(self):
        self.tls_port = free_port()
        self.files = files = Certificates(self.folder / "tls", names=["localhost"])
        return [
            f"listener {self.tls_port} {HOST}",
            f"cafile {files.ca}",
            f"certfile {files.server_cert}",
            f"keyfile {files.server_key}",
            "require_certificate true",
        ]


@pytest.fixture(params=[Mqtt5, Mqtt3])
def secure(request, open_rig):
    return open_rig(type("Secure", (request.param,), {"server_type": TlsMosquitto}))


def over_tls(rig, host="localhost", **changes):
    files = rig.server.files
    tls = {"ca_file": files.ca, "cert_file": files.client_cert, "key_file": files.client_key}
    tls = {key: value for key, value in (tls | changes).items() if value is not None}
    return {"url": f"mqtts://{host}:{rig.server.tls_port}", "options": {"tls": tls}}


def test_messages_go_both_ways_with_a_client_certificate(secure, serve, publisher):
    keys, large = over_tls(secure), bytes(range(256)) * 30_000
    with serve(secure, **keys) as seen:
        publisher(secure, keys["url"], **keys["options"]).publish(secure.source, large)
        secure.publish(b"end")
        seen.until(b"end")
    assert seen.bodies == [large, b"end"]
    assert secure.held() == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ca_file": None}, "certificate verify failed"),
        ({"host": HOST}, "mismatch"),
        ({"cert_file": None, "key_file": None}, "certificate required"),
    ],
)
def test_a_wrong_or_missing_certificate_fails_the_subscriber(secure, serve, changes, cause):
    with serve(secure, connects=False, **over_tls(secure, **changes)) as seen:
        assert seen.app.wait(30)
    assert isinstance(seen.errors[-1], BrokerRefused)
    assert cause in str(seen.errors[-1])


def test_verification_can_be_turned_off(secure, serve):
    secure.publish(b"a")
    with serve(secure, **over_tls(secure, HOST, ca_file=None, verify=False)) as seen:
        seen.until(b"a")


def test_a_wrong_password_fails_the_subscriber_and_is_not_shown(rig, serve, caplog):
    with serve(rig, connects=False, url=rig.url_at(rig.proxy.port, password="abc")) as seen:
        assert seen.app.wait(30)
    assert isinstance(seen.errors[0], BrokerRefused)
    assert "password" in str(seen.errors[0])
    assert ":abc" not in caplog.text + repr(seen.status)
