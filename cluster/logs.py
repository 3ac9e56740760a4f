"""Logging setup: text or JSON lines."""

import json
import logging
from datetime import UTC, datetime
from enum import StrEnum


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def log_progress(log_format: str = LogFormat.TEXT) -> None:
    """Sends the log to stderr, which leaves stdout to a command's result.

    A record logged with `extra={"fields": {...}}` shows them as `key=value`, or as members of its JSON object.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if LogFormat(log_format) is LogFormat.JSON else _TextLines())
    for name, level in (("crossfeed", logging.INFO), *((library, logging.WARNING) for library in _LIBRARIES)):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(level)
        logger.propagate = False


# Their warnings would otherwise appear bare, among the JSON lines.
_LIBRARIES = ("aiohttp", "asyncio", "grpc", "opentelemetry")


class _TextLines(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return " ".join([super().formatMessage(record), *(f"{key}={value}" for key, value in fields.items())])


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
