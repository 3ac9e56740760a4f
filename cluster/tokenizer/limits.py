"""Size limits on one request, which docs/security.md states. Sampling's are in `core.protocol.sampling`."""

import json
from collections.abc import Iterator
from typing import Any

from crossfeed.core.errors import RequestError

REQUEST_BYTES = 32 * 2**20  # a million tokens fit, as text or as ids, in protobuf or in JSON
JSON_VALUES = 2**21  # parsing holds the GIL, for a time that grows with the values more than with the bytes
ITEMS = 2**18  # JSON's strings, keys, lists and objects, or protobuf's fields, which cost more than numbers
OBJECT_VALUES = 2**17  # in a schema or arguments, which are encoded again under the GIL
OBJECT_KEYS = 128  # in the body, or in a message or another object whose fields we name
TOKEN_IDS = 2**22  # in a gRPC request, resumed choices included
ANSWER_BYTES = 16 * 2**20
COPIED_BYTES = 16 * 2**20  # of options for each further prompt, or of fields that an answer repeats
CHOICES = 128  # prompts times n
MESSAGES = 4096
TOOL_CALLS = 4096  # in all messages
TOOLS = 128
STOP_STRINGS = 32
STOP_CHARACTERS = 128
ALTERNATIVES = 4096
SALT_CHARACTERS = 1024
SCHEMA_BYTES = 128 * 2**10  # also of a regex
CFG_BYTES = 32 * 2**10  # of a client's GBNF or Lark
GBNF_RULES = 256
BAD_WORDS = 256  # each as long as a stop string
OVERLONG_PROMPT_TOKENS = 2**18  # to be counted or truncated, unless the context is longer
UNBROKEN_TEXT_BYTES = 2**21  # of a prompt without a word's end, which must be tokenized at once
JSON_DEPTH = 64
GRAMMAR_BYTES = 2**20
SMALL_GRAMMAR_CHARACTERS = 2**13  # such a grammar neither waits for larger ones, nor yields the CPU to them
GRAMMAR_CPU_SECONDS = 2.0

_SCAN_CHARACTERS = 2**18


def prompt_characters(context: int) -> int:
    """Bounds the tokenizer's work, which a count of tokens does not: one token can be a long run of spaces."""
    return max(8 * context, 2**21)


def check_count(what: str, count: int, limit: int, param: str | None = None) -> None:
    if count > limit:
        raise RequestError(f"{what}: {count} exceed the limit of {limit}", param=param)


def load_json(what: str, text: str) -> Any:
    """Counts the values in JSON, and only then parses it. Raises RequestError, ValueError or RecursionError."""
    if len(text) <= _SCAN_CHARACTERS:
        return json.loads(text)
    _check_json_values(what, text)
    # The parser keeps the GIL, except while it calls Python functions.
    return json.loads(text, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))


def _check_json_values(what: str, text: str) -> None:
    values = items = quotes = start = 0
    while start < len(text):
        piece = text[start : start + _SCAN_CHARACTERS].replace("\\\\", "")
        start += _SCAN_CHARACTERS + piece.endswith("\\")  # past the character that it escapes
        parts = piece.replace('\\"', "").split('"')
        outside_strings = "".join(parts[quotes % 2 :: 2])
        containers = outside_strings.count("[") + outside_strings.count("{")
        quotes, items = quotes + len(parts) - 1, items + containers
        values += containers + outside_strings.count(",")
        if items + quotes // 2 > ITEMS:
            raise RequestError(f"{what} has more strings, keys, lists and objects than the limit of {ITEMS}")
        if values > JSON_VALUES:
            raise RequestError(f"{what} has more values than the limit of {JSON_VALUES}")


def parse_object(what: str, text: str, max_bytes: int = REQUEST_BYTES) -> dict[str, Any]:
    """Parses a JSON object that is shallow enough to recurse over, and can be serialized again."""
    check_count(f"bytes in {what}", len(text.encode()), max_bytes)
    try:
        parsed = load_json(what, text)
        check_values(what, parsed)
        if sum(1 for _ in _levels(parsed)) > JSON_DEPTH:
            raise _too_deep(what)
        json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError(f"{what} must be a JSON object")
    return parsed


def check_values(what: str, value: object) -> None:
    check_count(f"values in {what}", sum(map(len, _levels(value))), OBJECT_VALUES)


def _levels(value: object) -> Iterator[list[object]]:
    """The contents of all lists and objects at each depth."""
    level = [value]
    while containers := [
        one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
    ]:
        yield (level := [inner for container in containers for inner in container])


def _too_deep(what: str) -> RequestError:
    return RequestError(f"{what} is nested deeper than the limit of {JSON_DEPTH}")
