"""The entry point for `[tracing]`. OpenTelemetry is imported only where that table is."""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

from ackwire import ConfigError

if TYPE_CHECKING:
    from ackwire import Config

_NEEDED = ("opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http")


def config_keys() -> dict[str, Any]:
    from ackwire_ops.settings import Tracing

    return {"tracing": Tracing}


def check_config(config: Config) -> None:
    for distribution in _NEEDED if "tracing" in config.extras else ():
        try:
            version(distribution)
        except PackageNotFoundError:
            raise ConfigError(
                f"tracing: {distribution} is not installed; from ackwire's source, run"
                " `pip install ./core './plugins/ops[tracing]'`"
            ) from None


def observer(config: Config) -> object | None:
    if "tracing" not in config.extras:
        return None
    from ackwire_ops.spans import Spans

    return Spans(config.extras["tracing"])
