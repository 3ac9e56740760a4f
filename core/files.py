"""Reads the text and JSON files that a user supplies. Every failure is a SetupError."""

import json
from pathlib import Path
from typing import Any

from crossfeed import InvalidRequestError, _files
from crossfeed.core.errors import SetupError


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
