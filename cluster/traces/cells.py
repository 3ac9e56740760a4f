"""Parses a trace's numbers and dates, as programs and spreadsheets write them. Raises ValueError with the cause."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from dateutil import parser

from crossfeed.cluster.deployment.fields import parse_duration

_DAY_AND_MONTH = re.compile(r"\s*(\d\d?)([./-])(\d\d?)\2\d{2,4}")
_WITH_COMMA = re.compile(r"\d+,\d+")
_SECONDS_SINCE_1970 = (1e9, 4e9)


def read_count(value: object) -> int:
    text = str(value).strip()
    if not text.isdecimal():
        if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
            raise ValueError(f"{text!r} may be {text[:-4]} or {text[:-4]}000; write it without the separator")
        if re.fullmatch(r"[1-9]\d{0,2}([,.'\u2019\s]\d{3})+", text):
            text = re.sub(r"\D", "", text)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not (number.is_integer() and 0 <= number < 2**31):
        raise ValueError(f"should be a whole number of tokens, not {value!r}")
    return int(number)


def read_time(value: object, unit: float | None, day_first: bool, decimal_comma: bool) -> float:
    """Parses a timestamp into seconds. `unit` is that of a bare number, if the format or column name gives one."""
    text = str(value).strip()
    if decimal_comma and _WITH_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    if re.fullmatch(r"[-+]?\d+(\.\d*)?([eE][-+]?\d\d?)?", text):
        return _in_seconds(float(text), unit)
    if re.fullmatch(r"[\d.]+ ?[a-zA-Z]+", text):
        return parse_duration(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            text = re.sub(r"(:\d\d),(\d)", r"\1.\2", text)
            moment = parser.parse(
                text, default=datetime.min, dayfirst=day_first and bool(_DAY_AND_MONTH.match(text))
            )
        except (ValueError, ArithmeticError):  # dateutil lets overflows and decimal's errors through
            moment = datetime.min
        if moment.year == 1 or ":" not in text:
            example = (
                "a number, such as 1200.5" if unit else "a date and time, such as 2023-11-16 18:15:46.68"
            )
            raise ValueError(f"should be {example}, not {value!r}") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def days_come_first(values: Iterable[object]) -> bool | None:
    """Whether dates such as 01/02/2024 have the day first. None if that is ambiguous, and matters."""
    dates = {match.groups() for value in values if (match := _DAY_AND_MONTH.match(str(value)))}
    if any(int(first) > 12 or mark == "." for first, mark, _ in dates):
        return True
    return False if len(dates) <= 1 or any(int(second) > 12 for _, _, second in dates) else None


def commas_are_decimal(values: Iterable[object]) -> bool:
    """Whether any number has a comma that can only be decimal, as in 0,5 but not in 1,250."""
    texts = (str(value).strip() for value in values)
    return any(
        _WITH_COMMA.fullmatch(text) and not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) for text in texts
    )


def _in_seconds(number: float, unit: float | None) -> float:
    if unit and abs(number * unit) >= _SECONDS_SINCE_1970[1]:
        raise ValueError(f"{number:.0f} is too large for {'seconds' if unit == 1 else 'milliseconds'}")
    if unit:
        return number * unit
    for scale in (1, 1e-3, 1e-6, 1e-9):
        if _SECONDS_SINCE_1970[0] <= number * scale < _SECONDS_SINCE_1970[1]:
            return number * scale
    raise ValueError(f"{number:g} has no unit; write dates, or name the column timestamp_s or timestamp_ms")
