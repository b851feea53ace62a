"""The keys of `options`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ackwire.broker import NetworkOptions
from ackwire_stomp.message import PLAIN_NAME

Headers = dict[str, str | bool | int]


def _without(*owned: str) -> AfterValidator:
    def check(headers: Headers) -> Headers:
        for name, value in headers.items():
            if name in owned:
                raise ValueError(f"ackwire sets the header {name} itself")
            if not PLAIN_NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot be the name of a header")
            if set(str(value)) & set("\0\r\n"):
                raise ValueError(f"the header {name} cannot hold a line end or NUL")
        return {
            name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in headers.items()
        }

    return AfterValidator(check)


class StompOptions(NetworkOptions):
    version: Literal["1.2", "1.1"] = "1.2"
    """The protocol's version."""
    subscribe_headers: Annotated[Headers, _without("destination", "ack", "receipt")] = Field({})
    """Added to SUBSCRIBE, such as `selector`, `durable` or `x-queue-type`."""
    send_headers: Annotated[
        Headers, _without("destination", "receipt", "content-length", "transaction", "persistent")
    ] = Field({})
    """Added to each SEND, such as `content-type` or `expiration`."""
    connect_headers: Annotated[
        Headers, _without("accept-version", "heart-beat", "host", "login", "passcode")
    ] = Field({})
    """Added to CONNECT, such as `client-id`."""
