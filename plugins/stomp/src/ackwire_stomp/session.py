"""One STOMP connection: logging in, receipts and errors."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator
from time import monotonic

from ackwire.broker import BrokerError, BrokerRefused, ConnectionLost, Doorbell, Url
from ackwire_stomp.frames import Frame, header, text
from ackwire_stomp.options import StompOptions
from ackwire_stomp.transport import Transport

_CLOSE_SECONDS = 2.0
# STOMP has no error codes, so refusals that end by themselves are known by their words.
_PASSING = re.compile(
    r"already connected|exclusive use|down or inaccessible|is reached|timeout|shut|stopp"
    r"|connection_forced|internal.error|connection died",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"'[^']*'")


class ErrorFrame(ConnectionLost):
    """The server sent ERROR. The connection is of no use after that, even if it stays open."""

    def __init__(self, frame: Frame) -> None:
        # The body may go on with a stack trace, or with a copy of our frame.
        detail = text(frame.body[:500]).partition("\n")[0]
        summary = header(frame.head, b"message") or ""
        words = detail if summary in detail else f"{summary}: {detail}".removesuffix(": ")
        super().__init__(f"the STOMP server answered: {words}")

    @property
    def other_arguments(self) -> bool:
        """RabbitMQ has the queue, but not as `/queue/` would declare it."""
        return "inequivalent arg" in str(self)

    @property
    def forbidden(self) -> bool:
        return bool(re.search("access.refused|not authorized", str(self), re.IGNORECASE))

    @property
    def passing(self) -> bool:
        return bool(_PASSING.search(_QUOTED.sub("", str(self)))) and not self.forbidden

    def as_refusal(self) -> BrokerError:
        """What it means to someone who is setting up."""
        # RabbitMQ reports any crash so: one of a stopping server, or one that a message caused.
        passing = self.passing or "Processing error" in str(self)
        return (ConnectionLost if passing else BrokerRefused)(str(self))


class Session:
    def __init__(self, url: Url, options: StompOptions) -> None:
        # Importing stomp.py looks this machine's name up, which checking a file should not need.
        from stomp.protocol import Protocol11, Protocol12
        from stomp.utils import calculate_heartbeats

        self.messages: list[Frame] = []
        self.awaited: dict[str, int] = {}
        """The receipts that have not come yet, each with a number of the caller's."""
        self._timeout = options.timeout
        self._receipts = map(str, itertools.count(1))
        self._welcome = b""
        self._failure: BrokerError | None = None
        self._transport = transport = Transport(url, options)
        self.protocol = (Protocol12 if options.version == "1.2" else Protocol11)(transport)
        beat = math.ceil(options.heartbeat * 1000)
        headers = {**options.connect_headers, "heart-beat": f"{beat},{beat}"}
        with self.closed_on_error():
            self.protocol.connect(
                url.username, url.password, headers=headers, with_connect_command=True
            )
            try:
                self.wait(lambda: self._welcome)
            except ErrorFrame as error:
                raise error.as_refusal() from error
        theirs = (header(self._welcome, b"heart-beat") or "0,0").replace(" ", "").split(",")
        transport.beat(*(ms / 1000 for ms in calculate_heartbeats(theirs, (beat, beat))))
        self.server = (header(self._welcome, b"server") or "").partition("/")[0]
        self.rabbitmq = self.server == "RabbitMQ"
        # 1.1 has no escape for CR, but RabbitMQ takes a bare one for a line end in any version.
        transport.escapes_cr = self.rabbitmq and options.version == "1.1"

    def receipt(self, number: int = 0) -> str:
        """An id for a frame's `receipt` header."""
        self.awaited[receipt := next(self._receipts)] = number
        return receipt

    def turn(self, timeout: float, doorbell: Doorbell | None = None) -> bool:
        """Write, wait once, and read. True if the doorbell rang."""
        if self._failure:
            raise self._failure
        try:
            arrived, rung = self._transport.turn(timeout, doorbell)
            for frame in arrived:
                if frame.head.startswith(b"MESSAGE"):
                    self.messages.append(frame)
                elif frame.head.startswith(b"RECEIPT"):
                    self.awaited.pop(header(frame.head, b"receipt-id") or "", None)
                elif frame.head.startswith(b"CONNECTED"):
                    self._welcome = frame.head
                else:
                    raise ErrorFrame(frame)
        except BrokerError as error:
            self._failure = error
            raise
        return rung

    def wait(self, done: Callable[[], object], seconds: float | None = None) -> None:
        """Turn until `done()`. Give the connection up once nothing has moved for `seconds`."""
        seconds = seconds or self._timeout
        progress, deadline = None, 0.0
        while not done():
            state = (len(self.awaited), len(self.messages), self._transport.unwritten)
            if progress != state:
                progress, deadline = state, monotonic() + seconds
            if (left := deadline - monotonic()) <= 0:
                self._failure = ConnectionLost(
                    f"the STOMP server at {self._transport.address} "
                    f"did not answer within {seconds:g} s"
                )
            self.turn(left)

    def await_receipts(self, seconds: float | None = None) -> None:
        self.wait(lambda: not self.awaited, seconds)

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._welcome and not self._failure:
            self.protocol.send_frame("DISCONNECT", {"receipt": self.receipt()})
            with contextlib.suppress(BrokerError):
                self.await_receipts(_CLOSE_SECONDS)
        self._failure = self._failure or ConnectionLost("the STOMP connection is closed")
        self._transport.close()
