"""The socket under stomp.py, which does the framing, parsing and heart-beats on its own threads.

Its stock socket hides why a connection failed, writes without a deadline and once for each frame,
and misses a closed TLS connection. So this fills in `BaseTransport` in its place.
"""

import contextlib
import selectors
import socket
import ssl
import threading
from collections.abc import Callable
from typing import Any

from stomp.transport import BaseTransport
from stomp.utils import convert_frame, pack

from ackwire.broker import BrokerError, BrokerRefused, ConnectionLost, Tls, Url, tls_refused
from ackwire_stomp.options import StompOptions

_MESSAGE = b"MESSAGE"
_READ_BYTES = 32 * 1024
_WRITE_BYTES = 256 * 1024
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Transport(BaseTransport):  # type: ignore[misc]
    def __init__(
        self,
        url: Url,
        options: StompOptions,
        on_frame: Callable[[bool, bytes], bool],
        on_pause: Callable[[], None],
    ) -> None:
        """`on_frame` may take a frame before the listeners, and is told if it is a message.

        `on_pause` ends a run of frames.
        """
        super().__init__(auto_decode=False, is_eol_fc=self._needs_no_parsing)
        self._chunk = b""
        self.vhost = url.path or "/"
        self.failure: BrokerError | None = None
        self.unframed = 0
        """Bytes read, line ends aside, that stomp.py has not made a frame of yet."""
        self._url, self._options = url, options
        self._on_frame, self._on_pause = on_frame, on_pause
        self._gathered: list[bytes] = []
        # A TLS socket must not be read and written at the same moment.
        self._using, self._writing = threading.Lock(), threading.Lock()

    def attempt_connection(self) -> None:
        secure = self._url.scheme == "stomp+ssl"
        context = (self._options.tls or Tls()).context() if secure else None
        for host, port in self._url.addresses():
            self.current_host_and_port = (host, port)
            try:
                connection = socket.create_connection((host, port), self._options.timeout)
                if context:
                    connection = context.wrap_socket(connection, server_hostname=host)
                break
            except OSError as error:
                failure = self.error(error)
        else:
            raise failure
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.setblocking(False)
        self._socket = connection
        self._readable, self._writable = selectors.DefaultSelector(), selectors.DefaultSelector()
        self._readable.register(connection, selectors.EVENT_READ)
        self._writable.register(connection, selectors.EVENT_WRITE)

    def transmit(self, frame: Any) -> None:
        """Frames wait for `flush`, and heart-beats do not. stomp.py would also log the password."""
        if frame.cmd:
            self._gathered += convert_frame(frame)
        else:
            super().transmit(frame)

    def flush(self) -> None:
        if self._gathered:
            gathered, self._gathered = self._gathered, []
            self.send(pack(gathered))

    def send(self, encoded_frame: bytes) -> None:
        rest = memoryview(encoded_frame)
        with self._writing:
            while rest:
                try:
                    with self._using:
                        rest = rest[self._socket.send(rest[:_WRITE_BYTES]) :]
                except _NOT_NOW:
                    if not self._writable.select(self._options.timeout):
                        raise TimeoutError("it has stopped reading") from None

    def receive(self) -> bytes:
        self._on_pause()
        try:
            # stomp.py copies an unfinished frame at each read, so the reads grow with the frame.
            while (chunk := self._read(max(_READ_BYTES, self.unframed))) is None:
                self._readable.select()
        except OSError as error:
            self.failure = self.failure or self.error(error)
            return b""
        # It counts only whole frames as signs of life, and a large one can take long.
        self.notify("heartbeat")
        if chunk and not self.unframed:
            # It takes two heart-beats in a row for the end of the headers, and loses that frame.
            chunk = chunk.lstrip(b"\n") or b"\n"
        self.unframed += len(chunk) - chunk.count(b"\n")
        self._chunk = chunk
        return chunk

    def process_frame(self, frame: Any, raw: bytes) -> None:
        if raw != b"\n":
            self.unframed -= len(raw) - raw.count(b"\n") + 1
            if self._on_frame(raw.startswith(_MESSAGE) or frame.cmd == "MESSAGE", raw):
                return
        super().process_frame(frame, raw)

    def _needs_no_parsing(self, data: bytes) -> bool:
        """stomp.py asks if a chunk, or a frame that it has cut out, is a mere line end.

        If so it passes that on as it is. Parsing is half of what a message costs, so messages go
        that way too, and are parsed when their headers are wanted.
        """
        return data == b"\n" or (data.startswith(_MESSAGE) and data is not self._chunk)

    def disconnect_socket(self) -> None:
        """Only stomp.py's heart-beat thread calls it."""
        self.failure = self.failure or self.error("its heart-beats have stopped")
        self.cleanup()

    def cleanup(self) -> None:
        self.running = False
        with self._using, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self, timeout: float) -> None:
        self.cleanup()
        self.io_thread.join(timeout)
        self._readable.close()
        self._writable.close()
        self._socket.close()

    def error(self, cause: object) -> BrokerError:
        host, port = self.current_host_and_port
        kind = BrokerRefused if tls_refused(cause) else ConnectionLost
        return kind(f"the STOMP server at {host}:{port}: {cause}")

    def _read(self, wanted: int) -> bytes | None:
        """What is there now; None if that is nothing, and empty at the end."""
        pieces: list[bytes] = []
        try:
            with self._using:
                while wanted > 0 and (piece := self._socket.recv(wanted)):
                    pieces.append(piece)
                    wanted -= len(piece)
        except OSError as error:
            if not pieces:
                if isinstance(error, _NOT_NOW):
                    return None
                raise
        return b"".join(pieces)
