"""One redis-py connection, with no pool, retries or reply conversion in the way."""

from collections.abc import Iterable
from typing import Any

import hiredis
import redis
from redis import exceptions

from ackwire.broker import BrokerError, BrokerRefused, ConnectionLost, Url, tls_refused
from ackwire_redis.options import RedisOptions

Command = tuple[str | bytes | int, ...]
_READ_BYTES = 2**17
# States that pass: a restart, a failover, a long script, or a stream or group deleted under us.
_PASSING = frozenset({"BUSY", "MASTERDOWN", "NOGROUP", "OOM", "READONLY", "UNBLOCKED"})


class Connection:
    """Its methods raise only ackwire's errors."""

    def __init__(self, url: Url, options: RedisOptions) -> None:
        self.options = options
        ((host, port),) = url.addresses()
        settings: dict[str, Any] = {
            "host": host,
            "port": port,
            "db": int(url.path or 0),
            "username": url.username,
            "password": url.password,
            "protocol": 2,
            "socket_timeout": options.timeout,
            "socket_connect_timeout": options.timeout,
            "socket_read_size": _READ_BYTES,
            "driver_info": None,
        }
        if tls := options.tls:
            tls.context()  # redis-py takes only paths, and would blame the network for a bad file.
            settings |= {
                "ssl_ca_certs": tls.ca_file,
                "ssl_certfile": tls.cert_file,
                "ssl_keyfile": tls.key_file,
                "ssl_password": tls.key_password and tls.key_password.get_secret_value(),
                "ssl_cert_reqs": "required" if tls.verify else "none",
                "ssl_check_hostname": tls.verify,
            }
        secure = tls or url.scheme == "rediss"
        self._wire: Any = (redis.SSLConnection if secure else redis.Connection)(**settings)

    def open(self) -> None:
        try:
            self._wire.connect()
        except redis.RedisError as error:
            raise translated(error) from error

    @property
    def is_open(self) -> bool:
        return bool(self._wire.is_connected)

    def send(self, *commands: Command) -> None:
        # redis-py would connect again, and hide the gap.
        if not self.is_open:
            raise ConnectionLost("the connection to Redis is closed")
        try:
            packed = b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]
            self._wire.send_packed_command([packed])
        except redis.RedisError as error:
            raise translated(error) from error

    def pipeline(self, commands: Iterable[Command]) -> list[Any]:
        """Each command's reply, or the `ResponseError` with which it was refused."""
        commands = list(commands)
        self.send(*commands)
        return self.replies(len(commands))

    def replies(self, count: int) -> list[Any]:
        replies = []
        for _ in range(count):
            try:
                replies.append(self._wire.read_response())
            except redis.ResponseError as error:
                replies.append(error)
            except redis.RedisError as error:
                raise translated(error) from error
        return replies

    def call(self, *command: str | bytes | int) -> Any:
        (reply,) = self.pipeline([command])
        if isinstance(reply, redis.ResponseError):
            raise translated(reply) from reply
        return reply

    def read_into(self, replies: list[Any], most: int, timeout: float) -> None:
        """Add what has come. Only the first is waited for. A reply that is half there is kept."""
        read = self._wire.read_response
        try:
            for _ in range(most):
                replies.append(read(timeout=timeout, disconnect_on_error=False))
                timeout = 0
        except redis.TimeoutError:
            pass
        except redis.RedisError as error:
            raise translated(error) from error

    def close(self) -> None:
        self._wire.disconnect()


def translated(error: redis.RedisError) -> BrokerError:
    code = getattr(error, "status_code", None)
    text = str(error) if not code or str(error).startswith(code) else f"{code} {error}"
    if (cause := error.__context__) and tls_refused(cause):
        return BrokerRefused(f"TLS failed: {text}")
    if isinstance(error, exceptions.AuthenticationError):
        return BrokerRefused(f"Redis refused the credentials: {text}")
    if isinstance(error, redis.ResponseError) and not (code in _PASSING or "no such key" in text):
        return BrokerRefused(f"Redis refused: {text}")
    return ConnectionLost(f"Redis: {text}")
