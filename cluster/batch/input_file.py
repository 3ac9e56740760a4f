"""Reads a batch's requests, one JSON object per line."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text

ID_PREFIX = "batch_req_"
_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_FIELDS = {"custom_id", "method", "url", "body"}
_LINE_BREAK = re.compile(r"\r*\n|\r")  # `splitlines` also breaks at characters that a JSON string may hold


class BatchLine(NamedTuple):
    id: str  # a digest of the request, by which a later run knows its result
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    error: str = ""  # why it cannot be sent


def read_batch(path: Path) -> list[BatchLine]:
    """Raises SetupError only if the file as a whole is not JSON Lines."""
    texts = enumerate(_LINE_BREAK.split(read_text(path, "surrogateescape")), 1)
    first_use: dict[str, int] = {}
    lines = [_read_line(number, text, first_use) for number, text in texts if text.strip()]
    if not first_use:
        cause = lines[0].error if lines else "it is empty"
        raise SetupError(f"{path} has no line that is a JSON object with a custom_id; {cause}")
    return lines


def _read_line(number: int, text: str, first_use: dict[str, int]) -> BatchLine:
    custom_id = None
    try:
        fields = _parse(text)
        if not isinstance(fields.get("custom_id"), str):
            raise ValueError("custom_id must be a string")
        custom_id = fields["custom_id"]
        if first_use.setdefault(custom_id, number) != number:
            raise ValueError(f"line {first_use[custom_id]} has the same custom_id")
        _check(fields)
        body = json.dumps(fields["body"], ensure_ascii=False, separators=(",", ":")).encode()
    except (ValueError, RecursionError) as error:
        return BatchLine(_id(number), custom_id, error=f"line {number}: {error}")
    return BatchLine(_id(custom_id, fields["url"], fields["body"]), custom_id, fields["url"], body)


def _parse(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text.encode())  # as bytes, it may start with a BOM, as where files were joined
    except UnicodeEncodeError:
        raise ValueError("not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON, at column {error.colno}: {error.msg}") from None
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object")
    return fields


def _check(fields: dict[str, Any]) -> None:
    if unknown := fields.keys() - _FIELDS:
        raise ValueError(f"unknown field {min(unknown)!r}; a line has custom_id, method, url and body")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise ValueError("method must be POST")
    if fields.get("url") not in _URLS:
        raise ValueError(f"url must be one of {', '.join(_URLS)}")
    if not isinstance(fields.get("body"), dict):
        raise ValueError("body must be a JSON object")
    if fields["body"].get("stream"):
        raise ValueError("a batch cannot stream")


def _id(*identity: object) -> str:
    # Keys are not sorted, since the order of a schema's properties changes the answer.
    return ID_PREFIX + hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
