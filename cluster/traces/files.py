"""Reads traces: Mooncake's JSON lines, Azure's CSV, and those that the router records."""

import csv
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from crossfeed.cluster.traces.cells import commas_are_decimal, days_come_first, read_count, read_time
from crossfeed.cluster.traces.recorder import FORMAT, VERSION
from crossfeed.cluster.traces.trace import Trace, TraceRequest
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text

log = logging.getLogger(__name__)

_Row = tuple[int, dict[str, Any]]  # a line's number, and its values by normalised name
_Value = TypeVar("_Value")

_COLUMNS = {
    "time": ("timestamp", "time", "timestamps", "timestampms"),
    "prompt": ("contexttokens", "inputlength", "prompttokens"),
    "output": ("generatedtokens", "outputlength", "outputtokens"),
}
_MOONCAKE_BLOCK_TOKENS = 512
_COMMENT = re.compile(r"\s*#(?!([A-Z/0]+[!?]?|#+)[,;\t|])")  # but not a spreadsheet's #N/A or #### in a row
_CUT_OFF = re.compile(r"\{[^{}]*+(?!\})")  # a record that ends where the next begins, or with the file
_DAY_SECONDS = 86400
_MAX_GAP_DAYS = 20  # less than a mistyped month


class _LineError(Exception):
    """Its arguments are the line's number and the cause."""


def read_trace(path: Path) -> Trace:
    """Reads a trace, detecting its format. Raises SetupError, with the line, for anything invalid or ambiguous."""
    text = read_text(path, "replace")
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip(' \t,;|"')]
    try:
        is_json = any(line.lstrip(" \t[").startswith("{") for _, line in lines[:10])
        return _trace(list(_json_rows(text, lines) if is_json else _table_rows(text, lines)), path)
    except _LineError as error:
        raise SetupError(f"{path}, line {error.args[0]}: {error.args[1]}") from None


def _trace(rows: list[_Row], path: Path) -> Trace:
    headers = [row for row in rows if "format" in row[1]]
    rows = [row for row in rows if "format" not in row[1]]
    if not rows:
        raise SetupError(f"{path}: no requests")
    block_tokens = _block_tokens(headers) if headers else _MOONCAKE_BLOCK_TOKENS
    names = {column: _find(rows[0], column) for column in _COLUMNS}
    unit = {"time": 1.0 if headers else None, "timestamps": 1.0, "timestampms": 1e-3}.get(
        names["time"], 1e-3 if names["prompt"] == "inputlength" else None
    )
    times = [values.get(names["time"]) for _, values in rows]
    day_first, decimal_comma = days_come_first(times), commas_are_decimal(times)
    if day_first is None:
        written = rows[0][1][names["time"]]
        raise _LineError(rows[0][0], f"in {written!r} the day or the month may come first; write YYYY-MM-DD")
    requests = [
        TraceRequest(
            _cell(
                row, names["time"], "the time", lambda value: read_time(value, unit, day_first, decimal_comma)
            ),
            max(_cell(row, names["prompt"], "the prompt's length", read_count), 1),
            max(_cell(row, names["output"], "the output's length", read_count), 1),
            _cell(row, "hashids", "hash_ids", _read_hashes) if row[1].get("hashids") else (),
        )
        for row in rows
    ]
    _check_gaps([request.time for request in requests], rows, recorded=bool(headers))
    requests.sort()
    first = requests[0].time
    shifted = [request._replace(time=round(request.time - first, 6)) for request in requests]
    return Trace(shifted, block_tokens, first)


def _check_gaps(times: list[float], rows: list[_Row], recorded: bool) -> None:
    """A mistyped year would stall a live replay, and inflate a simulation's GPU-hours."""
    timeline = sorted(zip(times, (number for number, _ in rows), strict=True))
    for count, ((before, earlier), (after, later)) in enumerate(pairwise(timeline), 1):
        if (days := (after - before) / _DAY_SECONDS) > 1:
            # Blame the side that has fewer requests.
            number, side, other = (
                (earlier, "before", later) if 2 * count < len(rows) else (later, "after", earlier)
            )
            cause = f"the time is {days:,.1f} days {side} that of line {other}, with no request in between"
            if days > _MAX_GAP_DAYS and not recorded:
                raise _LineError(number, f"{cause}; correct the date, or split the trace there")
            log.warning("line %d: %s. A replay includes all of that time", number, cause)


def _block_tokens(headers: list[_Row]) -> int:
    for number, header in headers:
        if header["format"] != FORMAT or header.get("version") not in (VERSION, str(VERSION)):
            found = f"{header['format']} version {header.get('version')}"
            raise _LineError(number, f"this release reads {FORMAT} version {VERSION}, not {found}")
        if header.get("blocktokens") != headers[0][1].get("blocktokens"):
            raise _LineError(number, "block_tokens differs from that of the first header")
    return max(_cell(headers[0], "blocktokens", "block_tokens", read_count), 1)


def _find(row: _Row, column: str) -> str:
    found = [name for name in _COLUMNS[column] if name in row[1]]
    if len(found) != 1:
        expected = "timestamp, input_length and output_length"
        raise _LineError(row[0], f"{'more than one' if found else 'no'} {column} field; expected {expected}")
    return found[0]


def _cell(row: _Row, name: str, meaning: str, read: Callable[[Any], _Value]) -> _Value:
    number, values = row
    if values.get(name) in (None, ""):
        raise _LineError(number, f"{meaning} is missing")
    try:
        return read(values[name])
    except ValueError as error:
        raise _LineError(number, f"{meaning} {error}") from None


def _read_hashes(value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"[^\[\],;\s]+", value) if isinstance(value, str) else value))
    except (TypeError, ValueError):
        raise ValueError("should be a list of whole numbers") from None


def _normalize_name(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _by_normalized_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if (normal := _normalize_name(name)) and normal in values:
            raise ValueError(f"{name} is repeated")
        values[normal] = value
    return values


def _json_rows(text: str, lines: list[tuple[int, str]]) -> Iterator[_Row]:
    """Yields consecutive JSON objects, however they are spread over lines, with or without a list around them."""
    decoder, between = (
        json.JSONDecoder(object_pairs_hook=_by_normalized_name),
        re.compile(r"(?:[\s,\[\]]|(?:#|//).*)*"),
    )
    title = re.match(r"(?:[^{\n]*\n)*", text)
    position, number, counted = title.end() if title else 0, 1, 0
    while (gap := between.match(text, position)) and gap.end() < len(text):
        number, counted = number + text.count("\n", counted, gap.end()), gap.end()
        try:
            values, position = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            if FORMAT in lines[0][1] and (cut_off := _CUT_OFF.match(text, gap.end())):
                log.warning(
                    "line %d has a record that was cut off as the router wrote it, which is left out", number
                )
                position = cut_off.end()
                continue
            raise _LineError(number, f"not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise _LineError(number, str(error)) from None
        if not isinstance(values, dict):
            raise _LineError(number, "expected a JSON object")
        yield number, values


def _table_rows(text: str, lines: list[tuple[int, str]]) -> Iterator[_Row]:
    lines = [(number, line) for number, line in lines if not _COMMENT.match(line)]
    if not lines:
        return
    at, delimiter, header = _find_header(lines)
    names, all_lines, last = list(map(_normalize_name, header)), text.splitlines(), 0
    for number, _ in lines[at + 1 :]:
        if number <= last:
            continue
        cells, last = _read_row(all_lines, number, delimiter, len(names))
        if list(map(_normalize_name, cells)) == names:  # files that were joined
            continue
        if any(cells[len(names) :]):
            raise _LineError(number, f"{len(cells)} cells, but the header has {len(names)}")
        yield number, dict(zip(names, cells, strict=False))


def _read_row(lines: list[str], number: int, delimiter: str, width: int) -> tuple[list[str], int]:
    """Returns the row that starts at line `number`, and its last line's number: a quoted cell may span lines."""
    if lines[number - 1].count('"') % 2:
        rest = (lines[index] for index in range(number - 1, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            cells, last = next(reader), number - 1 + reader.line_num
            # Stray quotes must not swallow the whole rows between them.
            if any(len(_split(line, delimiter)) < width for line in lines[number - 1 : last] if line.strip()):
                return [cell.strip() for cell in cells], last
    return _split(lines[number - 1], delimiter), number


def _find_header(lines: list[tuple[int, str]]) -> tuple[int, str, list[str]]:
    for index, (number, line) in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            header = _split(line, delimiter)
            if all(set(spellings) & set(map(_normalize_name, header)) for spellings in _COLUMNS.values()):
                try:
                    _by_normalized_name((name, None) for name in header)
                except ValueError as error:
                    raise _LineError(number, f"the column {error}") from None
                return index, delimiter, header
    raise _LineError(
        lines[0][0], "expected JSON lines, or a header of TIMESTAMP, ContextTokens and GeneratedTokens"
    )


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]
