"""Frames to and from bytes.

stomp.py's own codec replaces header bytes that are not UTF-8, leaves header names unescaped, and
decodes every header of every frame. Here a frame's head stays bytes until somebody asks.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ackwire.broker import ConnectionLost

_COMMAND = re.compile(rb"[^\r\n]")
_HEAD_END = re.compile(rb"\n\r?\n")
_CONTENT_LENGTH = re.compile(rb"\ncontent-length:(\d{1,18})\r?\n")
_ESCAPE = re.compile(rb"\\[\\ncr]")
_UNESCAPED = {b"\\\\": b"\\", b"\\n": b"\n", b"\\c": b":", b"\\r": b"\r"}
_ESCAPED_IN_NAMES = str.maketrans({"\\": "\\\\", "\n": "\\n", ":": "\\c", "\r": "\\r"})


class Frame(NamedTuple):
    head: bytes
    """The command and the headers, each with its line end."""
    body: bytes


def text(value: bytes) -> str:
    """Text that turns back into the same bytes when it is sent."""
    return value.decode(errors="surrogateescape")


def header(head: bytes, name: bytes) -> str | None:
    """The first of that name. The server's own come before a publisher's."""
    start = head.find(b"\n" + name + b":")
    if start < 0:
        return None
    start += len(name) + 2
    return text(_unescape(head[start : head.index(b"\n", start)].removesuffix(b"\r")))


def headers(head: bytes) -> dict[str, bytes]:
    """In STOMP the first of a repeated name is the value, and the rest is its history."""
    found: dict[str, bytes] = {}
    for line in head.split(b"\n")[1:-1]:
        name, _, value = line.removesuffix(b"\r").partition(b":")
        found.setdefault(text(_unescape(name)), _unescape(value))
    return found


def escape_name(name: str) -> str:
    return name.translate(_ESCAPED_IN_NAMES)


def encode(command: str, escaped: Mapping[str, object], body: bytes) -> bytes:
    lines = "".join([f"{name}:{value}\n" for name, value in escaped.items()])
    return b"".join([f"{command}\n{lines}\n".encode(errors="surrogateescape"), body, b"\0"])


def _unescape(value: bytes) -> bytes:
    return _ESCAPE.sub(lambda match: _UNESCAPED[match[0]], value) if b"\\" in value else value


class Splitter:
    """Cuts a stream into frames, in time proportional to its length."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._missing = 0
        """Bytes that the unfinished frame is known to lack."""

    def feed(self, chunk: bytes) -> list[Frame]:
        if self._pieces or _COMMAND.search(chunk):
            self._pieces.append(chunk)
        self._missing -= len(chunk)
        if self._missing > 0 or b"\0" not in chunk:
            return []
        data = b"".join(self._pieces)
        self._pieces.clear()
        frames = []
        position = 0
        while command := _COMMAND.search(data, position):
            start, end = command.start(), -1
            if blank := _HEAD_END.search(data, start):
                head_end, body_start = blank.span()
                if length := _CONTENT_LENGTH.search(data, start, head_end + 1):
                    end = body_start + int(length[1])
                else:
                    end = data.find(b"\0", body_start)
            if blank is None or not 0 <= end < len(data):
                self._pieces.append(data[start:])
                self._missing = end + 1 - len(data)
                break
            if data[end]:
                raise ConnectionLost("the server sent a frame with a wrong content-length")
            frames.append(Frame(data[start : head_end + 1], data[body_start:end]))
            position = end + 1
        return frames
