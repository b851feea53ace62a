"""Headers on their way out."""

import re
from urllib.parse import quote

from ackwire.broker import Outgoing, PublishError, text_or_bytes, to_bytes

_NAME_MARKS = "!#$%&'*+-.^_`|~"
_NAME = re.compile(rf"[0-9A-Za-z{re.escape(_NAME_MARKS)}]+")
_LINE_BREAKS = re.compile(rb"[\r\n]")
_FRAME_BYTES = len(b"NATS/1.0\r\n\r\n")
_LINE_BYTES = len(b": \r\n")


def for_the_wire(message: Outgoing) -> tuple[dict[str, str] | None, int]:
    """The headers for nats-py, and their size.

    What cannot be carried is refused in a new message. In a copy it is mended, because a
    dead letter or a forward would otherwise fail for ever.
    """
    pairs = message.headers_with_key()
    if not pairs:
        return None, 0
    is_copy = message.origin is not None
    headers: dict[str, str] = {}
    size = _FRAME_BYTES
    for name, given in pairs:
        value = b"" if given is None else to_bytes(given)
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            if not is_copy:
                raise PublishError(f"{name!r} is not a valid name for a NATS header")
            name = quote(to_bytes(name), _NAME_MARKS) or "%"
        if _LINE_BREAKS.search(value):
            if not is_copy:
                raise PublishError(f"the header {name} has a line break, which NATS cannot carry")
            value = _LINE_BREAKS.sub(b" ", value)
        if not isinstance(text := text_or_bytes(value), str):
            if not is_copy:
                raise PublishError(f"the header {name} is not UTF-8, which nats-py cannot send")
            text = quote(value)
        if is_copy and name.startswith("Nats-"):
            # These are orders to the server: Nats-Msg-Id would have it drop a copy as a duplicate.
            name = f"Original-{name}"
        size += len(name) + len(text.encode()) + _LINE_BYTES
        while name in headers:
            name += " "  # nats-py trims names, so this is how one repeats.
        headers[name] = text
    return headers, size
