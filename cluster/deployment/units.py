"""Quantities that a user writes with a unit. They are plain floats once read, and are written back as text."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TERM = re.compile(rf"\s*({_NUMBER})\s*([a-zµμ]+)")
_MICROSECONDS = {
    name: size
    for size, names in (
        (1, "us µs μs microsecond microseconds"),
        (10**3, "ms msec millisecond milliseconds"),
        (10**6, "s sec secs second seconds"),
        (60 * 10**6, "m min mins minute minutes"),
        (3600 * 10**6, "h hr hrs hour hours"),
        (86400 * 10**6, "d day days"),
    )
    for name in names.split()
}
_RATE = re.compile(rf"({_NUMBER})\s*([kKmMgGtT][iI]?)?(B/[sS]|bit/s|bps)")


def parse_duration(text: str) -> float:
    """Reads `2s`, `2000 ms` or `1h30m` as seconds. Only zero needs no unit."""
    written = text.strip().lower()
    if re.fullmatch(_NUMBER, written):
        if float(written) == 0:
            return 0.0
        raise ValueError(f"{written} needs a unit, such as {written}s or {written}ms")
    terms = _TERM.findall(written)
    if not terms or _TERM.sub("", written) or any(unit not in _MICROSECONDS for _, unit in terms):
        raise ValueError(f"should be a duration, such as 50ms, 1.5s, 5m or 1h, not {text!r}")
    return round(sum(float(number) * _MICROSECONDS[unit] for number, unit in terms), 3) / 10**6


def parse_bandwidth(text: str) -> float:
    """Reads `1 GB/s`, `500 MiB/s` or `100 Gbit/s` as bytes per second."""
    written = text.strip()
    if re.fullmatch(_NUMBER, written):
        if float(written) == 0:
            return 0.0
        raise ValueError(f"{written} needs a unit, such as {written} GB/s")
    if not (match := _RATE.fullmatch(written)):
        raise ValueError(f"should be bytes or bits a second, such as 1 GB/s or 100 Gbit/s, not {text!r}")
    number, prefix, unit = match[1], (match[2] or "").lower(), match[3]
    scale = (1024 if prefix.endswith("i") else 1000) ** ("kmgt".index(prefix[0]) + 1) if prefix else 1
    return float(number) * scale / (1 if unit.startswith("B") else 8)


def _text_schema(pattern: str, example: str) -> WithJsonSchema:
    text = {"type": "string", "pattern": pattern}
    return WithJsonSchema({"anyOf": [text, {"const": 0}], "examples": [example]})


# Whatever a user writes arrives as text. A number comes only from code, and is in the base unit.
Duration = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    BeforeValidator(lambda value: parse_duration(value) if isinstance(value, str) else value),
    PlainSerializer(lambda seconds: f"{seconds:.15g}s", return_type=str),
    _text_schema(rf"^\s*(0|({_NUMBER}\s*[A-Za-zµμ]+\s*)+)$", "2s"),
]
Bandwidth = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    BeforeValidator(lambda value: parse_bandwidth(value) if isinstance(value, str) else value),
    PlainSerializer(lambda rate: f"{rate / 10**6:.15g} MB/s", return_type=str),
    _text_schema(rf"^\s*(0|{_RATE.pattern})\s*$", "1 GB/s"),
]
