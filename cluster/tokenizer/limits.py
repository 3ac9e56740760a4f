"""Size limits on one request, which docs/security.md states. Sampling's are in `core.protocol.sampling`."""

import json
from typing import Any

from crossfeed.core.errors import RequestError

REQUEST_BYTES = 32 * 2**20  # a million tokens fit, as text or as ids, in protobuf or in JSON
JSON_VALUES = 2**21  # parsing holds the GIL, for a time that grows with the values more than with the bytes
CHOICES = 128  # prompts times n
MESSAGES = 4096
TOOL_CALLS = 4096  # in all messages
TOOLS = 128
STOP_STRINGS = 32
STOP_CHARACTERS = 128
ALTERNATIVES = 4096
SALT_CHARACTERS = 1024
SCHEMA_BYTES = 128 * 2**10  # also of a regex
JSON_DEPTH = 64
GRAMMAR_BYTES = 2**20
GRAMMAR_CPU_SECONDS = 2.0


def check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(f"{what}: {count} exceed the limit of {limit}")


def check_json_values(what: str, text: str | bytes) -> None:
    """Bounds the number of JSON values without parsing, so commas and brackets inside strings count too."""
    marks = sum(map(text.count, ",[{")) if isinstance(text, str) else sum(map(text.count, b",[{"))
    check_count(f"commas and brackets in {what}", marks, JSON_VALUES)


def parse_object(what: str, text: str, max_bytes: int = REQUEST_BYTES) -> dict[str, Any]:
    """Parses a JSON object that is shallow enough to recurse over, and can be serialized again."""
    check_count(f"bytes in {what}", len(text.encode()), max_bytes)
    check_json_values(what, text)
    try:
        parsed = json.loads(text)
        _check_depth(what, parsed)
        json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError(f"{what} must be a JSON object")
    return parsed


def _check_depth(what: str, value: object) -> None:
    level = [value]
    for _ in range(JSON_DEPTH + 1):
        containers = [
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
        ]
        if not containers:
            return
        level = [inner for container in containers for inner in container]
    raise _too_deep(what)


def _too_deep(what: str) -> RequestError:
    return RequestError(f"{what} is nested deeper than the limit of {JSON_DEPTH}")
