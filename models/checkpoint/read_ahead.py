"""Reads a CPU rank's next tensors into the page cache while it copies the present one.

Page faults on a mapped shard fetch little at a time, and one after another, which leaves a network volume mostly idle.
"""

import json
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from torch import Tensor

from crossfeed.models.checkpoint.files import HEADER_LENGTH_BYTES, ShardReader, TensorRead
from crossfeed.models.quantization.storage import Kind, Shape

log = logging.getLogger(__name__)

PIECE_BYTES = 16 * 2**20
_WINDOW_BYTES = 2**30  # so that the page cache need not hold a whole model
_THREADS = 8


class FileRange(NamedTuple):
    shard: Path
    start: int
    length: int


class ReadAhead:
    """A tensor source that knows the `reads` to come, in their order."""

    def __init__(self, shards: ShardReader, reads: Iterable[TensorRead]) -> None:
        self._shards = shards
        self._pieces: deque[tuple[int, FileRange]] = deque()  # each with the bytes that come before it
        self._ends: dict[TensorRead, int] = {}  # the bytes up to and including each read
        total = 0
        for read, whole in file_ranges(shards, dict.fromkeys(reads)):
            for offset in range(0, whole.length, PIECE_BYTES):
                length = min(PIECE_BYTES, whole.length - offset)
                self._pieces.append((total + offset, FileRange(whole.shard, whole.start + offset, length)))
            total = self._ends[read] = total + whole.length
        self._threads = ThreadPoolExecutor(_THREADS, "read-ahead")
        self._has_failed = False

    @property
    def shapes(self) -> Mapping[str, Shape]:
        return self._shards.shapes

    def read(self, name: str, shape: Shape, kind: Kind, rows: range | None) -> Tensor:
        limit = self._ends.get((name, rows), 0) + _WINDOW_BYTES
        while self._pieces and self._pieces[0][0] < limit:
            self._threads.submit(self._fetch, self._pieces.popleft()[1])
        return self._shards.read(name, shape, kind, rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _fetch(self, piece: FileRange) -> None:
        try:
            if not self._has_failed:
                fill_page_cache(piece)
        except OSError as error:
            self._has_failed = True
            log.warning("Loading goes on without read-ahead: %s", error)


def fill_page_cache(piece: FileRange) -> None:
    """Sending to /dev/null copies nothing. `posix_fadvise` is only a hint, which a file system may cut short."""
    start, end = piece.start, piece.start + piece.length
    with piece.shard.open("rb", buffering=0) as file, Path(os.devnull).open("wb", buffering=0) as sink:
        while start < end and (sent := os.sendfile(sink.fileno(), file.fileno(), start, end - start)):
            start += sent


def file_ranges(shards: ShardReader, reads: Iterable[TensorRead]) -> Iterator[tuple[TensorRead, FileRange]]:
    offsets = cache(_read_offsets)
    for name, rows in reads:
        stored = shards.tensors[name]
        start, end = offsets(stored.shard)[stored.name]
        if rows is not None:
            row_bytes = (end - start) // shards.shapes[name][0]
            start, end = start + rows.start * row_bytes, start + rows.stop * row_bytes
        yield (name, rows), FileRange(stored.shard, start, end - start)


def _read_offsets(shard: Path) -> dict[str, list[int]]:
    """Where each tensor starts and ends. The safetensors library has checked these, but does not tell them."""
    with shard.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")))
        header.pop("__metadata__", None)
        data = file.tell()
    return {name: [data + offset for offset in entry["data_offsets"]] for name, entry in header.items()}
