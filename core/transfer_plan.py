"""Which bytes a transfer moves."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crossfeed.core.errors import ErrorCode, RequestError


class ByteRange(NamedTuple):
    """Offsets are from the start of each pool."""

    source: int
    target: int
    length: int


def plan_read(source_pages: Sequence[int], target_pages: Sequence[int], page_bytes: int) -> list[ByteRange]:
    """Pages that are neighbours on both sides share a range: a range's cost hardly depends on its size."""
    ranges: list[ByteRange] = []
    for source_page, target_page in zip(source_pages, target_pages, strict=True):
        source, target = source_page * page_bytes, target_page * page_bytes
        last = ranges[-1] if ranges else None
        if last and source - last.source == target - last.target == last.length:
            ranges[-1] = last._replace(length=last.length + page_bytes)
        else:
            ranges.append(ByteRange(source, target, page_bytes))
    return ranges


def check_same_format(source: Mapping[str, str], target: Mapping[str, str]) -> None:
    for field in sorted({*source, *target}):
        if source.get(field) != target.get(field):
            raise RequestError(
                f"prefill and decode differ in {field}: {source.get(field)} and {target.get(field)}",
                ErrorCode.INTERNAL,
            )
