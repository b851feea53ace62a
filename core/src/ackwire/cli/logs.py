"""Log lines on standard error, as text or as JSON, with passwords masked."""

import json
import logging
from datetime import UTC, datetime

from ackwire.secrets import redact


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Indented, so that text from a message cannot pass for a log line of its own.
        return "\n    ".join(redact(super().format(record)).splitlines())


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "subscriber": getattr(record, "subscriber", None),
            "message_id": getattr(record, "message_id", None),
            "text": redact(record.getMessage()),
            "exception": record.exc_info and redact(self.formatException(record.exc_info)),
        }
        return json.dumps({key: value for key, value in fields.items() if value}, default=str)


def configure_logging(style: str, level: str) -> None:
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_Json() if style == "json" else text)
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
