# mypy: allow-untyped-calls
"""One paho client, driven from the caller's thread."""

import contextlib
import math
import selectors
import ssl
import time
from collections.abc import Callable
from typing import Any, Final, cast

from paho.mqtt.client import Client, ConnectFlags, DisconnectFlags
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from ackwire.broker import BrokerError, BrokerRefused, ConnectionLost, Tls, Url
from ackwire_mqtt.backlog import Backlog
from ackwire_mqtt.options import NEVER, MqttOptions
from ackwire_mqtt.wire import Wire

_PINGREQ: Final = b"\xc0\x00"
_GOODBYE_SECONDS: Final = 0.5
_PASSING_REFUSALS: Final = (
    "Unspecified error",
    "Server unavailable",
    "Server busy",
    "Quota exceeded",
    "Connection rate exceeded",
    "Use another server",
)
_TLS_CUT_OFF: Final = (ssl.SSLEOFError, ssl.SSLSyscallError, ssl.SSLZeroReturnError)


class Connection:
    """Connected once built. It raises `ConnectionLost` or `BrokerRefused`, never an `OSError`."""

    def __init__(
        self, url: Url, address: tuple[str, int], options: MqttOptions, session: str, lasting: bool
    ) -> None:
        self.backlog = Backlog()
        self.resumed = False
        self.limits = Properties(PacketTypes.CONNACK)
        """What a version 5 broker says that it supports."""
        self._options = options
        self._rival = session if lasting else None
        self._name = "{}:{}".format(*address)
        self._ended: BrokerError | None = None
        self._accepted = False
        self._pings = 0
        self._pinged_at = self._waiting_since = time.monotonic()
        self._heartbeat = options.heartbeat

        tls = (options.tls or Tls()).context() if url.scheme == "mqtts" else None
        self.wire = Wire(tls, self.backlog.add)
        expiry = options.session_expiry if lasting else 0
        self.client = client = Client(
            CallbackAPIVersion.VERSION2,
            session,
            clean_session=expiry == 0 if options.version == 3 else None,
            protocol=MQTTProtocolVersion(5 if options.version == 5 else 4),
            reconnect_on_failure=False,
        )
        client.tls_set_context(cast(ssl.SSLContext, self.wire))
        client.username_pw_set(url.username or (url.password and ""), url.password)
        client.connect_timeout = options.timeout
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        version_5: dict[str, Any] = {}
        if options.version == 5:
            asked = Properties(PacketTypes.CONNECT)
            asked.SessionExpiryInterval = NEVER if expiry == "never" else expiry
            asked.ReceiveMaximum = options.in_flight
            version_5 = {"clean_start": expiry == 0, "properties": asked}
        # The broker waits one and a half times this, and counts in whole seconds.
        keepalive = min(65535, max(3, math.ceil(2 * options.heartbeat)))
        try:
            client.connect(*address, keepalive=keepalive, **version_5)
        except (OSError, UnicodeError) as error:
            raise self._explain(error) from error
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.wire, selectors.EVENT_READ)
        try:
            self.expect(lambda: self._accepted, options.timeout)
        except BaseException:
            self.close()
            raise
        self._heartbeat = min(options.heartbeat, (client.keepalive or math.inf) / 2)

    def read(self) -> bool:
        """Take in what has arrived, without waiting. False if nothing had."""
        if self._ended:
            raise self._ended
        try:
            found = self.wire.read()
        except OSError as error:
            self._ended = self._explain(error)
            raise self._ended from error
        while self.wire.for_paho and not self._ended:
            if self.client.loop_read():
                self._ended = self._ended or ConnectionLost(f"{self._name} broke the protocol")
        if self._ended:
            raise self._ended
        return found

    def keep_alive(self, listening: bool = True) -> float:
        """Ping if that is due, and write what waits. Return the seconds until the next ping.

        paho's own keep-alive would give up on an answer that waits behind unread messages.
        """
        now = time.monotonic()
        if not listening:
            self.wire.heard_at = now
        elif self._unanswered_since(now) > 2 * self._heartbeat and not self.read():
            self._ended = ConnectionLost(f"{self._name} has stopped answering pings")
            raise self._ended
        if now - self._pinged_at >= self._heartbeat:
            self.ping()
        self.wire.flush()
        return self._pinged_at + self._heartbeat - now

    def ping(self) -> Callable[[], bool]:
        """Return a test for its answer, which shows that the broker has read all before it."""
        self._pinged_at = time.monotonic()
        if self.wire.pongs >= self._pings:
            self._waiting_since = self._pinged_at
        self._pings = number = self._pings + 1
        self.wire.unsent += _PINGREQ
        return lambda: self.wire.pongs >= number

    def expect(self, done: Callable[[], object], patience: float) -> None:
        """Read and write until `done`. Give up once the broker has been silent for `patience`."""
        started = time.monotonic()
        while True:
            until_ping = self.keep_alive() if self._accepted else math.inf
            if done():
                return
            left = max(started, self.wire.heard_at) + patience - time.monotonic()
            if not self._wait(min(left, until_ping)) and left <= 0:
                raise ConnectionLost(f"{self._name} did not answer in {patience:g} s")

    def close(self) -> None:
        if self._accepted and not self._ended:
            # Closing with unread data resets the connection, and the broker may skip the rest.
            self.wire.deliver = lambda packets, size: None
            self.client.disconnect()
            deadline = time.monotonic() + _GOODBYE_SECONDS
            with contextlib.suppress(BrokerError):
                while (left := deadline - time.monotonic()) > 0:
                    self._wait(left)
        self._selector.close()
        self.wire.hang_up()
        self.backlog.close()

    def _wait(self, timeout: float) -> bool:
        """Wait for the socket, then write and read. False if nothing was read."""
        if not (self._ended or self.wire.broken):
            writing = selectors.EVENT_WRITE if self.wire.unsent else 0
            self._selector.modify(self.wire, selectors.EVENT_READ | writing)
            self._selector.select(timeout)
        self.wire.flush()
        return self.read()

    def _unanswered_since(self, now: float) -> float:
        if self.wire.pongs >= self._pings:
            return 0.0
        return now - max(self._waiting_since, self.wire.heard_at)

    def _on_connect(
        self, _: Client, __: Any, flags: ConnectFlags, code: ReasonCode, limits: Properties | None
    ) -> None:
        if code.is_failure:
            kind = ConnectionLost if code in _PASSING_REFUSALS else BrokerRefused
            self._ended = kind(f"{self._name} refused the connection: {code}{_advice(code)}")
        else:
            self._accepted, self.resumed = True, flags.session_present
            self.limits = limits or self.limits

    def _on_disconnect(
        self, _: Client, __: Any, flags: DisconnectFlags, code: ReasonCode, ___: Any
    ) -> None:
        if code == "Session taken over":
            self._ended = ConnectionLost(f"{self._name} closed the connection: {self._takeover()}")
        elif flags.is_disconnect_packet_from_server:
            self._ended = ConnectionLost(f"{self._name} closed the connection: {code}")

    def _explain(self, error: Exception) -> BrokerError:
        if self._accepted:
            # 3.1.1 has no way to say that a session was taken over, and not every broker does on 5.
            guess = f"; if the broker and the network are up, {self._takeover()}"
            return ConnectionLost(f"lost {self._name}: {error}{guess if self._rival else ''}")
        if isinstance(error, ssl.SSLError) and not isinstance(error, _TLS_CUT_OFF):
            return BrokerRefused(f"TLS with {self._name} failed: {error}")
        return ConnectionLost(f"cannot connect to {self._name}: {error}")

    def _takeover(self) -> str:
        return (
            f"another process has connected with the client id {self._rival!r} "
            "(give each replica its own options.client_id, and set options.share)"
        )


def _advice(code: ReasonCode) -> str:
    if code in ("Not authorized", "Bad user name or password"):
        return "; check the user name and password in the URL"
    return "; try another options.version" if code == "Unsupported protocol version" else ""


def connect(
    url: Url, hosts: list[tuple[str, int]], options: MqttOptions, client_id: str, *, lasting: bool
) -> Connection:
    """Connect to the first host that answers. A subscriber's session is `lasting`."""
    for address in hosts[:-1]:
        with contextlib.suppress(ConnectionLost):
            return Connection(url, address, options, client_id, lasting)
    return Connection(url, hosts[-1], options, client_id, lasting)
