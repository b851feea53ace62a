"""Mosquitto, on 3.1.1 and 5, seen through `mosquitto_pub` and plain paho."""

import base64
import contextlib
import getpass
import hashlib
import json
import socket
import subprocess
import time
from pathlib import Path

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from ackwire import Outgoing
from tests.rigs.base import WRONG_PASSWORD, Rig
from tests.rigs.server import HOST, Server, program

PASSWORD = "mqtt-s3cret"
INSTALL = "apt-get install mosquitto mosquitto-clients"


def account(name, *roles):
    salt, rounds = b"twelve bytes", 101
    digest = hashlib.pbkdf2_hmac("sha512", PASSWORD.encode(), salt, rounds)
    return {
        "username": name,
        "password": base64.b64encode(digest).decode(),
        "salt": base64.b64encode(salt).decode(),
        "iterations": rounds,
        "roles": [{"rolename": role} for role in roles],
    }


class StockMosquitto(Server):
    """Every limit is at its default."""

    def settings(self):
        return []

    def prepare(self):
        lines = [f"user {getpass.getuser()}", "allow_anonymous true", "set_tcp_nodelay true"]
        lines += [f"listener {self.port} {HOST}", *self.settings()]
        (self.folder / "mosquitto.conf").write_text("\n".join(lines) + "\n")

    def launch(self):
        self.spawn([program("mosquitto", INSTALL), "-c", "mosquitto.conf"])


class Mosquitto(StockMosquitto):
    """Keeps any backlog, also over a restart. The user `barred` may only connect."""

    def settings(self):
        # A plain ACL file grants every subscription, and then delivers nothing.
        plugin = next(Path("/usr").glob("lib*/**/mosquitto_dynamic_security.so"))
        actions = ["publishClientSend", "publishClientReceive", "subscribe", "unsubscribe"]
        denials = [
            {"acltype": kind, "topic": "#", "allow": False, "priority": 0}
            for kind in ("subscribePattern", "publishClientSend")
        ]
        access = {
            "defaultACLAccess": dict.fromkeys(actions, True),
            "clients": [account("app"), account("barred", "nothing")],
            "roles": [{"rolename": "nothing", "acls": denials}],
        }
        (self.folder / "access.json").write_text(json.dumps(access))
        return [
            "max_queued_messages 0",
            "max_inflight_messages 1000",
            "persistence true",
            f"plugin {plugin}",
            f"plugin_opt_config_file {self.folder / 'access.json'}",
        ]


class Visit:
    """A plain paho connection that acknowledges nothing. With a `session`, it resumes that."""

    def __init__(self, port, session=None):
        self.messages = []
        self.answers = 0
        self.client = client = Client(
            CallbackAPIVersion.VERSION2, session, protocol=MQTTProtocolVersion(5), manual_ack=True
        )
        client.on_message = lambda _, __, message: self.messages.append(message)
        client.on_connect = client.on_subscribe = client.on_unsubscribe = self._count
        client.on_publish = self._count
        client.max_inflight_messages = 0
        asked = Properties(PacketTypes.CONNECT)
        asked.SessionExpiryInterval = 2**32 - 1 if session else 0
        asked.ReceiveMaximum = 65535
        client.connect(HOST, port, clean_start=not session, properties=asked)
        client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.wait()

    def _count(self, *_):
        self.answers += 1

    def wait(self, answers=1):
        deadline = time.monotonic() + 60
        while self.answers < answers:
            assert self.client.loop(0.1) == 0, "Mosquitto hung up"
            assert time.monotonic() < deadline, "Mosquitto did not answer"
        self.answers -= answers

    def waiting(self):
        """What the session holds: any answer comes behind it."""
        self.client.unsubscribe("nothing")
        self.wait()
        return self.messages

    def close(self):
        self.client.disconnect()


class Mqtt5(Rig):
    name = "mqtt-5"
    scheme = "mqtt"
    server_type = Mosquitto
    hasty_options = {"heartbeat": 1}
    patience = 4.5
    has_repeated_headers = True

    @property
    def version(self):
        return self.options.get("version", 5)

    def url_at(self, port, user="app", password=PASSWORD):
        return f"mqtt://{user}:{password}@{HOST}:{port}"

    def destination(self, word):
        return f"{self.group}/{word}"

    def visit(self, session=None):
        return contextlib.closing(Visit(self.server.port, session))

    def open(self):
        self._sessions = {self.group}
        self.subscribe(self.group, self.source)

    def create(self, destination):
        self.subscribe(f"reader of {destination}", destination)

    def subscribe(self, session, topic):
        self._sessions.add(session)
        with self.visit(session) as visit:
            visit.client.subscribe(topic, qos=1)
            visit.wait()

    def mosquitto_pub(self, topic, *arguments, qos=1, stdin=b""):
        command = [program("mosquitto_pub", INSTALL), "-h", HOST, "-p", self.server.port]
        command += ["-V", "5" if self.version == 5 else "311", "-q", qos, "-t", topic, *arguments]
        subprocess.run([str(word) for word in command], input=stdin, check=True, timeout=60)

    def send(self, messages):
        """`mosquitto_pub` takes one message per process, so paho sends the longer lists."""
        if len(messages) <= 5:
            for message in messages:
                arguments = ["-s" if message.body else "-n"]
                for name, value in self._headers(message):
                    arguments += ["-D", "publish", "user-property", name, value]
                self.mosquitto_pub(message.destination, *arguments, stdin=message.body)
            return
        with self.visit() as visit:
            for start in range(0, len(messages), 500):
                for message in (some := messages[start : start + 500]):
                    properties = None
                    if headers := self._headers(message):
                        properties = Properties(PacketTypes.PUBLISH)
                        properties.UserProperty = headers
                    visit.client.publish(message.destination, message.body, 1, False, properties)
                visit.wait(len(some))

    def _headers(self, message):
        return message.headers_with_key() if self.has_headers else []

    def held(self, session=None):
        with self.visit(session or self.group) as visit:
            return len(visit.waiting())

    def read(self, destination):
        with self.visit(f"reader of {destination}") as visit:
            return [
                Outgoing(
                    got.topic, got.payload, headers=getattr(got.properties, "UserProperty", [])
                )
                for got in visit.waiting()
            ]

    def close(self):
        for session in self._sessions:
            client = Client(CallbackAPIVersion.VERSION2, session, clean_session=True)
            client.connect(HOST, self.server.port)
            client.loop(5)
            client.disconnect()

    def wrong_password(self):
        return {"url": self.url_at(self.proxy.port, password=WRONG_PASSWORD)}

    def forbidden(self):
        return {"url": self.url_at(self.proxy.port, user="barred")}

    def delete_source(self):
        self.close()


class Mqtt3(Mqtt5):
    name = "mqtt-3"
    options = {"version": 3, "window": 1000}
    has_headers = has_keys = has_repeated_headers = False


RIGS = [Mqtt5, Mqtt3]
