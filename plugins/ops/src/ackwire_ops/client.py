"""Calls the API of a running process."""

import http.client
import json
import os
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from ackwire import AckwireError, ConfigError, describe, printable, read_extras

_CONNECT_SECONDS = 10.0
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class Client:
    """It follows no redirect and uses no proxy, so the token goes to this address alone."""

    def __init__(self, file: Path, url: str | None) -> None:
        self._token = os.environ.get("ACKWIRE_TOKEN", "").strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise ConfigError("ACKWIRE_TOKEN holds characters that no token has")
        if url is None:
            settings = read_extras(file).get("ops")
            if settings is None:
                raise ConfigError(f"{file} has no table [ops]; add one, or give --url")
            url = settings.url
            if settings.token and not self._token:
                self._token = settings.token.get_secret_value()
        self._url = url if "://" in url else f"http://{url}"

    def call(self, method: str, *path: str, timeout: float | None = None, **query: object) -> Any:
        """Without a `timeout`, it waits as long as a drain or a replay takes."""
        try:
            parts = urlsplit(self._url)
            connection = _CONNECTIONS[parts.scheme](parts.netloc, timeout=_CONNECT_SECONDS)
        except (KeyError, ValueError, http.client.InvalidURL):
            raise ConfigError("--url must look like http://127.0.0.1:9464") from None
        target = "/".join([parts.path.rstrip("/"), "api", *(quote(one, safe="") for one in path)])
        if given := {key: value for key, value in query.items() if value}:
            target += f"?{urlencode(given)}"
        headers = {"authorization": f"Bearer {self._token}"} if self._token else {}
        try:
            with closing(connection):
                connection.connect()
                connection.sock.settimeout(timeout)
                connection.request(method, target, headers=headers)
                response = connection.getresponse()
                document = json.load(response)
        except (OSError, http.client.HTTPException) as error:
            raise AckwireError(f"no answer from {self._url}: {describe(error)}") from error
        except ValueError:
            raise AckwireError(f"what answers at {self._url} is not ackwire") from None
        if response.status == 401 and not self._token:
            raise AckwireError("this needs the token; put it in ACKWIRE_TOKEN")
        if response.status != 200:
            reason = document.get("error") if isinstance(document, dict) else None
            raise AckwireError(printable(reason or f"{self._url} answered {response.status}"))
        return document
