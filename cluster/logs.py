"""Logging setup, as text or JSON lines, and the reading of log files."""

import atexit
import json
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path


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


def capture_output(log_format: str) -> None:
    """With JSON logs, wraps in JSON every other line that this process or its children write, such as Ray's.

    The filter is a process, so it also gets what native code writes, and the last words of a crash.
    """
    if LogFormat(log_format) is not LogFormat.JSON:
        return
    command = [sys.executable, "-I", "-S", __file__]
    log_filter = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, start_new_session=True)
    assert log_filter.stdin
    for descriptor in (1, 2):
        os.dup2(log_filter.stdin.fileno(), descriptor)
    log_filter.stdin.close()
    atexit.register(_wait_for_filter, log_filter)


def read_log_files(
    starts: Sequence[tuple[str, int]], limit: int, has_ended: bool
) -> list[tuple[list[str], int, bool]]:
    """Reads up to `limit` bytes from each (path, offset). Returns its lines, the next offset, and whether more wait."""
    pages = []
    for path, offset in starts:
        with Path(path).open("rb") as file:
            offset = file.seek(
                offset if offset <= os.fstat(file.fileno()).st_size else 0
            )  # 0: it was rotated
            content = file.read(limit)
        more, whole_lines = len(content) == limit, content[: content.rfind(b"\n") + 1]
        if more:
            content = whole_lines or content
        elif not has_ended:  # the last line may be half written
            content = whole_lines
        lines = [line for line in content.decode(errors="replace").splitlines() if not _RAY_MARK.match(line)]
        pages.append((lines, offset + len(content), more))
    return pages


def _wait_for_filter(log_filter: subprocess.Popen[bytes]) -> None:
    """A container ends with its main process, which would cut off the filter's last lines."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    with suppress(subprocess.TimeoutExpired):
        log_filter.wait(1)


def _filter_lines() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends when its last writer does
    for raw in sys.stdin.buffer:
        line = _COLOR.sub("", raw.decode(errors="replace")).strip()
        if line and not _is_json_object(line):
            level = "ERROR" if line.startswith("error:") else "WARNING"
            line = _JsonLines().format(
                logging.makeLogRecord({"name": "output", "levelname": level, "msg": line})
            )
        if line:
            with suppress(OSError):  # a full disk must not break the writers' pipe
                os.write(1, f"{line}\n".encode())


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


_RAY_MARK = re.compile(r":(job_id|actor_name|task_name|task_attempt_\w+):")  # for its own log monitor
_COLOR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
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


if __name__ == "__main__":
    _filter_lines()
