"""A batch's results. The file is also the record from which an interrupted batch resumes."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

from crossfeed.cluster.batch.input_file import ID_PREFIX, BatchLine
from crossfeed.core.errors import SetupError

_START = f'{{"id": "{ID_PREFIX}'.encode()  # of every line


class BatchOutput:
    def __init__(self, file: BinaryIO, pending: list[BatchLine]) -> None:
        self._file = file
        self.pending = pending  # the lines that had no successful result at the start
        self.failed = 0

    def write(self, line: BatchLine, response: dict[str, Any] | None, error: dict[str, str] | None) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        # A lone surrogate becomes its JSON escape.
        self._file.write(json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._file.flush()
        self.failed += error is not None


@contextmanager
def open_output(path: Path, lines: Sequence[BatchLine]) -> Iterator[BatchOutput]:
    """Keeps an earlier run's successes, and removes its failures, which are tried again. Raises SetupError."""
    if path.exists() and not path.is_file():
        raise SetupError(f"cannot write {path}: it must be a regular file")
    try:
        with ExitStack() as files:
            file = _lock(files.enter_context(path.open("a+b")), path)
            succeeded, stale = _earlier_results(file, path, lines)
            if stale:
                target = path.resolve()
                copy = target.with_name(f".{target.name}.partial")
                old, file = file, _lock(files.enter_context(copy.open("w+b")), path)
                files.callback(copy.unlink, missing_ok=True)  # after a failure, it would keep a disk full
                shutil.copymode(target, copy)
                old.seek(0)
                file.writelines(text for number, text in enumerate(old, 1) if number not in stale)
                file.flush()
                copy.replace(target)
            _end_last_line(file)
            yield BatchOutput(file, [line for line in lines if line.id not in succeeded])
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def _lock(file: BinaryIO, path: Path) -> BinaryIO:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(f"another batch is writing {path}") from None
    return file


def _end_last_line(file: BinaryIO) -> None:
    if file.seek(0, os.SEEK_END):
        file.seek(-1, os.SEEK_END)
        if file.read() != b"\n":
            file.write(b"\n")


def _earlier_results(file: BinaryIO, path: Path, lines: Sequence[BatchLine]) -> tuple[set[str], set[int]]:
    """The ids that succeeded, and the numbers of the lines that hold no success."""
    ids = {line.custom_id: line.id for line in lines if not line.error}
    succeeded, stale = set(), set()
    file.seek(0)
    for number, text in enumerate(file, 1):
        if not text.strip():
            stale.add(number)
            continue
        try:
            result = json.loads(text)
            expected, response = ids.get(result["custom_id"], result["id"]), result["response"]
            is_success = response is not None and response["status_code"] == HTTPStatus.OK
        except (ValueError, LookupError, TypeError):
            if not text.endswith(b"\n") and _START.startswith(text[: len(_START)]):  # cut off
                stale.add(number)
                continue
            raise SetupError(f"{path} exists, and its line {number} is not a batch's result") from None
        if not is_success:
            stale.add(number)
        elif result["id"] != expected:
            raise SetupError(
                f"{path}, line {number}: custom_id {result['custom_id']!r} has the result of a different request. "
                "Delete that line, or choose another output file"
            )
        else:
            succeeded.add(expected)
    return succeeded, stale
