"""The base class of the deployment's sections, and field types: durations, sizes and bandwidths with units."""

import math
import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema

_MAX_CHARACTERS = 100  # the patterns take cubic time on a run of digits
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
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kKmMgGtT][iI]?)[bB]?|B)")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)


class SectionConflict(ValueError):
    """A section is valid alone, but its `key` does not fit the deployment."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def parse_duration(text: str) -> float:
    """Reads `2s`, `2000 ms` or `1h30m` as seconds. Only zero needs no unit."""
    written = _stripped(text).lower()
    if re.fullmatch(_NUMBER, written):
        if float(written) == 0:
            return 0.0
        raise ValueError(f"{written} needs a unit, such as {written}s or {written}ms")
    terms = _TERM.findall(written)
    if not terms or _TERM.sub("", written) or any(unit not in _MICROSECONDS for _, unit in terms):
        raise ValueError(f"should be a duration, such as 50ms, 1.5s, 5m or 1h, not {text!r}")
    return _finite(round(sum(float(number) * _MICROSECONDS[unit] for number, unit in terms), 3) / 10**6, text)


def parse_bandwidth(text: str) -> float:
    """Reads `1 GB/s`, `500 MiB/s` or `100 Gbit/s` as bytes per second."""
    written = _stripped(text)
    if re.fullmatch(_NUMBER, written):
        if float(written) == 0:
            return 0.0
        raise ValueError(f"{written} needs a unit, such as {written} GB/s")
    if not (match := _RATE.fullmatch(written)):
        raise ValueError(f"should be bytes or bits a second, such as 1 GB/s or 100 Gbit/s, not {text!r}")
    return _finite(float(match[1]) * _scale(match[2]) / (1 if match[3].startswith("B") else 8), text)


def parse_size(text: str) -> int:
    """Reads `64 GiB`, `500MB`, or `64Gi` as Kubernetes writes it, as bytes."""
    written = _stripped(text)
    if re.fullmatch(_NUMBER, written):
        if float(written) == 0:
            return 0
        raise ValueError(f"{written} needs a unit, such as {written} GiB")
    match = _SIZE.fullmatch(written)
    if not match or (size := float(match[1]) * _scale(match[2])) >= 2**53:
        raise ValueError(f"should be a size, such as 500 MB or 64 GiB, not {text!r}")
    return math.ceil(round(size, 3))


def _stripped(text: str) -> str:
    if len(written := text.strip()) > _MAX_CHARACTERS:
        raise ValueError(f"should be at most {_MAX_CHARACTERS} characters long, not {len(written)}")
    return written


def _finite(value: float, text: str) -> float:
    if math.isinf(value):
        raise ValueError(f"should be finite, not {text!r}")
    return value


def _scale(prefix: str | None) -> float:
    if not prefix:
        return 1
    return math.pow(1024 if len(prefix) == 2 else 1000, "kmgt".index(prefix[0].lower()) + 1)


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
Size = Annotated[
    int,
    Field(ge=0),
    BeforeValidator(lambda value: parse_size(value) if isinstance(value, str) else value),
    PlainSerializer(lambda size: f"{size} B", return_type=str),
    _text_schema(rf"^\s*(0|{_SIZE.pattern})\s*$", "64 GiB"),
]
PositiveDuration = Annotated[Duration, Field(gt=0)]
NonEmptyStr = Annotated[str, Field(min_length=1)]
ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
