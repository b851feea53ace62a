"""The socket, buffered both ways. It knows nothing of MQTT.

Left alone, paho makes three system calls to read a message and another to acknowledge it.
"""

import socket
import ssl
import time
from typing import Any, Final, Self

_LEAST_READ: Final = 2**15
_MOST_READ: Final = 2**20
_WOULD_BLOCK: Final = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Wire:
    """`tls_set_context` is paho's one public way to wrap its socket, so this poses as a context."""

    check_hostname = False
    """Tells paho to leave verification to the real context."""
    _socket: socket.socket

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self.unsent = bytearray()
        self.received = bytearray()
        self.position = 0
        """Where the unread part of `received` starts."""
        self.missing = 0
        """What paho has asked for in vain since the last read."""
        self.heard_at = self.wrote_at = time.monotonic()
        self.broken: OSError | None = None
        """Why writing failed. What the broker sent before that can still be read."""
        self._tls = tls
        self._blocked = False

    # What paho calls.

    def wrap_socket(self, plain: socket.socket, server_hostname: str, **_: Any) -> Self:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tls = self._tls
        self._socket = tls.wrap_socket(plain, server_hostname=server_hostname) if tls else plain
        self.settimeout = self._socket.settimeout
        self.setblocking = self._socket.setblocking
        self.fileno = self._socket.fileno
        return self

    def do_handshake(self) -> None:
        """Done in `wrap_socket`."""

    def recv(self, size: int) -> bytearray:
        if data := self.received[self.position : self.position + size]:
            self.position += len(data)
            return data
        self.missing = size
        raise BlockingIOError

    def send(self, data: bytes) -> int:
        self.unsent += data
        return len(data)

    def close(self) -> None:
        """paho calls it before the last bytes are written; `hang_up` comes after."""

    # What the connection calls.

    def hang_up(self) -> None:
        self._socket.close()

    def flush(self) -> None:
        """Write as much as the socket takes now."""
        try:
            while self.unsent:
                del self.unsent[: self._socket.send(self.unsent)]
                self.wrote_at = time.monotonic()
                if self._blocked:
                    # Only a live broker makes room, and a ping would wait behind a long upload.
                    self._blocked, self.heard_at = False, self.wrote_at
        except _WOULD_BLOCK:
            self._blocked = True
        except OSError as error:
            self.broken = error
            self.unsent.clear()

    def fill(self) -> int:
        """Read once, without waiting. Return the size."""
        del self.received[: self.position]
        self.position = 0
        # The reads grow with an unfinished packet.
        wanted = max(_LEAST_READ, self.missing, 4 * len(self.received))
        try:
            data = self._socket.recv(min(wanted, _MOST_READ))
        except _WOULD_BLOCK:
            if self.broken:
                raise self.broken from None
            return 0
        if not data:
            raise ConnectionResetError("the broker closed the connection")
        self.received += data
        self.missing = 0
        self.heard_at = time.monotonic()
        return len(data)
