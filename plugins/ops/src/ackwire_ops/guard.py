"""What every request must pass before it is routed, and the check of the token."""

import hmac
from collections.abc import Callable

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ackwire_ops.documents import refusal
from ackwire_ops.settings import Ops, as_ip, split_address

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_PROBES = ("/healthz", "/readyz", "/metrics")


class Guard:
    def __init__(self, app: ASGIApp, settings: Callable[[], Ops]) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self._app
        try:
            _screen(Request(scope), self._settings())
        except HTTPException as error:
            app = refusal(error.status_code, error.detail, {"connection": "close"})
        await app(scope, receive, send_with_headers)


def _screen(request: Request, settings: Ops) -> None:
    headers, listening_on = request.headers, settings.address[0]
    host = headers.get("host", "localhost")
    name = _name(host)
    # A site can point a DNS name of its own at us, but neither an address nor one of these.
    known = as_ip(name) or name in ("localhost", listening_on, *settings.hosts)
    # Across a network, scrapers and probes come under whatever name their platform gives us.
    if not (known or (request.scope["path"] in _PROBES and not _is_loopback(listening_on))):
        raise HTTPException(421, "this host name is not known here; add it to ops.hosts")
    if (origin := headers.get("origin")) is not None:
        site = origin.partition("://")[2]
        # A reverse proxy may have replaced the host, but leaves the origin.
        if site != host and _name(site) not in settings.hosts:
            raise HTTPException(403, "requests from other sites are refused; see ops.hosts")
    if headers.get("content-length", "0") != "0" or "transfer-encoding" in headers:
        raise HTTPException(413, "requests have no body; parameters go in the query")


def _name(address: str) -> str:
    try:
        return split_address(address)[0]
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    address = as_ip(host)
    return address.is_loopback if address else host == "localhost"


def has_token(request: Request, settings: Ops) -> bool:
    """False if the request offers none. A wrong one is refused."""
    scheme, _, offered = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or settings.token is None:
        return False
    if not hmac.compare_digest(
        offered.strip().encode(), settings.token.get_secret_value().encode()
    ):
        raise _unauthorized("the token is wrong")
    return True


def require_token(request: Request, settings: Ops) -> None:
    if settings.token is None:
        raise HTTPException(403, "changes and message contents are off: ops.token is not set")
    if not has_token(request, settings):
        raise _unauthorized("this needs the token, in the header `Authorization: Bearer ...`")


def _unauthorized(reason: str) -> HTTPException:
    return HTTPException(401, reason, {"www-authenticate": "Bearer"})
