"""STOMP on RabbitMQ, in each protocol version, and a private ActiveMQ."""

import contextlib
import queue
from typing import ClassVar

import stomp

from tests.rigs.proxy import Proxy
from tests.rigs.rabbitmq import RabbitQueues
from tests.rigs.server import HOST, Server, program

ACTIVEMQ_HOME = "/usr/share/activemq"


class ActiveMqServer(Server):
    """Speaks STOMP alone, to anyone."""

    heavy = True

    def launch(self):
        install = "apt-get install activemq"
        program("activemq", install)
        folders = [f"-Dactivemq.{name}={self.folder}" for name in ("base", "conf", "data")]
        broker = f"broker:(stomp://{HOST}:{self.port})?useJmx=false&dataDirectory={self.folder}"
        java = [program("java", install), "-Xmx256m", "-XX:TieredStopAtLevel=1", *folders]
        jar = [f"-Dactivemq.home={ACTIVEMQ_HOME}", "-jar", f"{ACTIVEMQ_HOME}/bin/activemq.jar"]
        self.spawn([*java, *jar, "start", broker])


class StompClient(stomp.ConnectionListener):
    """stomp.py's own connection, with a receipt for everything."""

    def __init__(self, port):
        self.messages, self._receipts = queue.SimpleQueue(), queue.SimpleQueue()
        self._connection = stomp.Connection12([(HOST, port)], vhost="/", auto_decode=False)
        self._connection.set_listener("test", self)
        self._connection.connect("guest", "guest", wait=True)

    def on_message(self, frame):
        self.messages.put(frame)

    def on_receipt(self, frame):
        self._receipts.put(frame)

    def send(self, destination, *bodies, headers=None):
        for body in bodies:
            self._connection.send(
                destination, body, headers=headers, persistent="true", receipt="r"
            )
        for _ in bodies:
            self._receipts.get(timeout=30)

    def subscribe(self, destination):
        self._connection.subscribe(destination, destination, receipt="r")
        self._receipts.get(timeout=30)

    def drain(self, destination):
        """Take all that a queue holds, up to a marker that is put behind it."""
        self.send(destination, b"the end")
        self.subscribe(destination)
        frames = []
        while (frame := self.messages.get(timeout=30)).body != b"the end":
            frames.append(frame)
        self._connection.unsubscribe(destination, receipt="r")
        self._receipts.get(timeout=30)
        return frames

    def close(self):
        with contextlib.suppress(OSError):
            self._connection.disconnect()


class Stomp12(RabbitQueues):
    """Its source is a bare name, so pika sees the same queue."""

    name = "stomp-1.2"
    scheme = "stomp"
    hasty_options: ClassVar = {"heartbeat": 1}
    patience = 4
    # stomp.py replaces header bytes that are not UTF-8.
    has_binary_headers = False

    def open_proxy(self):
        return Proxy(self.server.stomp_port)


class Stomp11(Stomp12):
    name = "stomp-1.1"
    options: ClassVar = {"version": "1.1"}


RIGS = [Stomp12, Stomp11]
