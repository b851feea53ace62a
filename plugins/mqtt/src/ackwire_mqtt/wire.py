"""The socket that paho talks to: buffered both ways, with the messages taken out.

paho connects and subscribes. Messages, their acknowledgements and pings pass it by: it spends more
on each than all the rest of ackwire, and it hangs up on packets that brokers do send, such as a
property with U+FEFF, which would then come again at each connection.
"""

import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, Final, Self

from ackwire.broker import ConnectionLost
from ackwire_mqtt.backlog import Packet

PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = 0x30, 0x40, 0x50, 0x62, 0x70
_PINGRESP: Final = 0xD0
_READ_BYTES: Final = 64 * 2**10
_WOULD_BLOCK: Final = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Wire:
    """`tls_set_context` is paho's one public way to wrap its socket, so this poses as a context."""

    check_hostname = False
    """Tells paho to leave verification to the real context."""
    _socket: socket.socket

    def __init__(self, tls: ssl.SSLContext | None, deliver: Callable[[list[Packet], int], object]):
        self.unsent = bytearray()
        self.for_paho = bytearray()
        self.pongs = 0
        self.heard_at = time.monotonic()
        self.broken: OSError | None = None
        """Why writing failed. What the broker sent before that can still be read."""
        self.kinds = {PUBLISH}
        """The packets that go to `deliver`, with the bytes read, and not to paho."""
        self.deliver = deliver
        self._tls = tls
        self._pieces: list[bytes] = []
        self._missing = 0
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

    def recv(self, size: int) -> bytes:
        if not self.for_paho:
            raise BlockingIOError
        data = bytes(self.for_paho[:size])
        del self.for_paho[:size]
        return data

    def send(self, data: bytes) -> int:
        self.unsent += data
        return len(data)

    def close(self) -> None:
        """paho calls it before the last packets are written; `hang_up` comes after."""

    # What the connection calls.

    def hang_up(self) -> None:
        self._socket.close()

    def flush(self) -> None:
        """Write as much as the socket takes now."""
        try:
            while self.unsent:
                del self.unsent[: self._socket.send(self.unsent)]
                if self._blocked:
                    # Only a live broker makes room, and a ping would wait behind a long upload.
                    self._blocked, self.heard_at = False, time.monotonic()
        except _WOULD_BLOCK:
            self._blocked = True
        except OSError as error:
            self.broken = error
            self.unsent.clear()

    def read(self) -> bool:
        """Read once, without waiting. False if there was nothing."""
        try:
            data = self._socket.recv(max(_READ_BYTES, min(self._missing, 16 * _READ_BYTES)))
        except _WOULD_BLOCK:
            if self.broken:
                raise self.broken from None
            return False
        if not data:
            raise ConnectionResetError("the broker closed the connection")
        self.heard_at = time.monotonic()
        self._pieces.append(data)
        self._missing -= len(data)
        if self._missing <= 0:
            self._split(b"".join(self._pieces))
        return True

    def _split(self, data: bytes) -> None:
        packets: list[Packet] = []
        kinds, start, size, missing = self.kinds, 0, len(data), 0
        try:
            while start < size:
                length, at = data[start + 1], start + 2
                if length > 127:
                    length, at = read_length(data, start + 1)
                end = at + length
                if end > size:
                    missing = end - size
                    break
                first = data[start]
                if first & 0xF0 in kinds:
                    packets.append((first, data[at:end]))
                elif first == _PINGRESP:
                    self.pongs += 1
                else:
                    self.for_paho += data[start:end]
                start = end
        except IndexError:
            pass  # The data ends inside a length.
        self._pieces, self._missing = [data[start:]] if start < size else [], missing
        if packets:
            self.deliver(packets, start)


def read_length(data: bytes, at: int) -> tuple[int, int]:
    """A variable-size integer, and where it ends."""
    length = 0
    for shift in (0, 7, 14, 21):
        byte = data[at]
        at += 1
        length |= (byte & 127) << shift
        if byte < 128:
            return length, at
    raise ConnectionLost("the broker's answer is not MQTT")


def write_length(length: int) -> bytes:
    if length < 128:
        return b"%c" % length
    return b"%c%b" % (length & 127 | 128, write_length(length >> 7))


def sized(data: bytes) -> bytes:
    """A string or binary field."""
    return len(data).to_bytes(2) + data
