"""The socket under stomp.py's protocol classes, turned by its owner with no thread of its own.

stomp.py's own transport needs two threads, waits without a deadline, and can miss a closed TLS
connection.
"""

import math
import selectors
import socket
import ssl
from time import monotonic
from typing import Any

from ackwire.broker import BrokerError, BrokerRefused, ConnectionLost, Doorbell, Tls, Url
from ackwire_stomp import frames
from ackwire_stomp.options import StompOptions

_CHUNK_BYTES = 256 * 1024
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_MISSED_BEATS = 3


class Transport:
    def __init__(self, url: Url, options: StompOptions) -> None:
        secure = url.scheme == "stomp+ssl"
        context = (options.tls or Tls()).context() if secure else None
        for self.current_host_and_port in url.addresses(61614 if secure else 61613):
            try:
                self._socket = self._connect(context, options.timeout)
                break
            except OSError as error:
                failure = self._failure(error)
        else:
            raise failure
        self.vhost = url.path or "/"
        self.escapes_cr = False
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._doorbell: Doorbell | None = None
        self._splitter = frames.Splitter()
        self._outbox = bytearray()
        self._beat_every = self._longest_silence = math.inf
        self._wrote_at = self._heard_at = monotonic()

    @property
    def address(self) -> str:
        return "{}:{}".format(*self.current_host_and_port)

    @property
    def unwritten(self) -> int:
        return len(self._outbox)

    def set_listener(self, name: str, listener: object) -> None:
        """stomp.py registers its heart-beat thread here. `turn` does that work."""

    def transmit(self, frame: Any) -> None:
        """stomp.py hands over each frame, with its header values escaped."""
        headers = frame.headers
        if self.escapes_cr:
            headers = {name: str(value).replace("\r", "\\r") for name, value in headers.items()}
        self._outbox += frames.encode(frame.cmd, headers, frame.body or b"")

    def beat(self, send_seconds: float, receive_seconds: float) -> None:
        """Keep to the agreed heart-beats. 0 means none."""
        self._beat_every = send_seconds / 2 or math.inf
        self._longest_silence = receive_seconds * _MISSED_BEATS or math.inf

    def turn(self, timeout: float, doorbell: Doorbell | None) -> tuple[list[frames.Frame], bool]:
        """Write what is due and wait once. Return what came, and whether the doorbell rang."""
        try:
            self._write()
            rung = self._wait(min(timeout, self._beat_every), doorbell)
            return self._read(), rung
        except OSError as error:
            raise self._failure(error) from error

    def close(self) -> None:
        self._selector.close()
        self._socket.close()

    def _connect(self, context: ssl.SSLContext | None, timeout: float) -> socket.socket:
        connection = socket.create_connection(self.current_host_and_port, timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if context:
            host = self.current_host_and_port[0]
            connection = context.wrap_socket(connection, server_hostname=host)
        connection.setblocking(False)
        return connection

    def _write(self) -> None:
        now = monotonic()
        if not self._outbox and now - self._wrote_at >= self._beat_every:
            self._outbox += b"\n"
        try:
            while self._outbox:
                del self._outbox[: self._socket.send(self._outbox[:_CHUNK_BYTES])]
                self._wrote_at = now
        except _NOT_NOW:
            pass
        except (BrokenPipeError, ConnectionResetError):
            # The server's last words may say why, and are still there to be read.
            self._outbox.clear()

    def _wait(self, timeout: float, doorbell: Doorbell | None) -> bool:
        if doorbell is not self._doorbell:
            if self._doorbell:
                self._selector.unregister(self._doorbell)
            if doorbell:
                self._selector.register(doorbell, selectors.EVENT_READ)
            self._doorbell = doorbell
        writing = selectors.EVENT_WRITE if self._outbox else 0
        self._selector.modify(self._socket, selectors.EVENT_READ | writing)
        return any(key.fileobj is doorbell for key, _ in self._selector.select(timeout))

    def _read(self) -> list[frames.Frame]:
        try:
            # A TLS record fits in a chunk, so nothing decrypted is left where a select is blind.
            chunk = self._socket.recv(_CHUNK_BYTES)
        except _NOT_NOW:
            if (silence := monotonic() - self._heard_at) > self._longest_silence:
                raise TimeoutError(f"silent for {silence:.1f} s") from None
            return []
        if not chunk:
            raise ConnectionResetError("it closed the connection")
        self._heard_at = monotonic()
        return self._splitter.feed(chunk)

    def _failure(self, error: OSError) -> BrokerError:
        final = isinstance(error, ssl.SSLCertVerificationError) or (
            isinstance(error, ssl.SSLError) and "ALERT" in str(error.reason)
        )
        kind = BrokerRefused if final else ConnectionLost
        return kind(f"the STOMP server at {self.address}: {error}")
