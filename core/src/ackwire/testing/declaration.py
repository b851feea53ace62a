"""What a plugin declares, read without connecting."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ackwire.broker import Broker
from ackwire.discovery import open_broker


def declared(url: str, options: Mapping[str, Any], folder: Path) -> Broker[Any]:
    """The plugin for a URL, or for a bare scheme, as these options set it up."""
    return open_broker(url if "://" in url else f"{url}://localhost", options, folder=folder)


def acknowledges(broker: Broker[Any]) -> bool:
    return any(verb.name == "*ACK" for verb in broker.verbs_for("on_success"))
