"""Reads the text, JSON and key files that a user supplies. Every failure is a SetupError."""

import json
import re
from pathlib import Path
from typing import Any

from crossfeed import InvalidRequestError, _files
from crossfeed.core.errors import SetupError

_KEY = re.compile(r"[!-~]+")  # what a header can carry


def read_text(path: Path, errors: _files.DecodeErrors = "strict") -> str:
    try:
        return _files.read_text(path, errors)
    except InvalidRequestError as error:
        raise SetupError(str(error)) from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    """Reads a JSON object. An `optional` file that does not exist reads as empty."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} is not a JSON object")
    return content


def read_keys(path: Path) -> list[str]:
    """Reads API keys, one per line. Blank lines and `#` comments are skipped."""
    lines = enumerate(map(str.strip, read_text(path, "replace").splitlines()), 1)
    keys = {number: line for number, line in lines if line and not line.startswith("#")}
    for number, key in keys.items():
        if not _KEY.fullmatch(key):
            raise SetupError(f"line {number} of {path} has a space, or is not ASCII")
    if not keys:
        raise SetupError(f"{path} has no key")
    return list(keys.values())
