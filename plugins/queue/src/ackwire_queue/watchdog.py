"""Ends a request that gets no answer, which libpq would await for ever."""

import socket
import threading
from contextlib import suppress

_TICKS = 8


class Watchdog:
    """Shuts the socket down when what runs `with` it takes longer than `seconds + extra`."""

    def __init__(self, descriptor: int, seconds: float) -> None:
        self.seconds = seconds
        self.extra = 0.0
        self.fired = False
        # A duplicate, since libpq closes its descriptor on an error and the number gets reused.
        self._socket = socket.socket(fileno=socket.dup(descriptor))
        self._request: object = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ackwire-watchdog", daemon=True)
        self._thread.start()

    def __enter__(self) -> None:
        self._request = object()

    def __exit__(self, *_: object) -> None:
        self._request = None

    def _watch(self) -> None:
        # Ticks are counted, not the clock: a process that was suspended has not been waiting.
        tick, waited, watched = self.seconds / _TICKS, 0.0, None
        while not self._closed.wait(tick):
            request = self._request
            waited = waited + tick if request is not None and request is watched else 0.0
            watched = request
            if waited >= self.seconds + self.extra:
                self.fired = True
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._socket.close()
