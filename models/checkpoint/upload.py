"""Reads a rank's next tensors onto its GPU while it builds the present layer.

Threads read the files straight into pinned memory. Copying from a mapped file would cost a page fault every few pages.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.checkpoint.files import DTYPES, ShardReader, TensorRead
from crossfeed.models.checkpoint.read_ahead import FileRange, file_ranges
from crossfeed.models.quantization.storage import Kind, Shape

_PIECE_BYTES = 2**24  # of one host-to-device copy, and of each thread's pinned buffer
_WINDOW_BYTES = 2**29  # of device memory, besides the largest tensor
_THREADS = 8
_ALIGNMENT = 256


class _Placed(NamedTuple):
    """Where a read lies in the buffer that it shares with its neighbours, so that small tensors share a copy."""

    read: TensorRead
    stored: FileRange
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.stored.length


class _Upload(NamedTuple):
    memory: Tensor
    copies: list[Future[None]]


class Uploader:
    """A tensor source that knows the `reads` to come, and returns them on `device`, for its default stream."""

    def __init__(self, shards: ShardReader, reads: Iterable[TensorRead], device: torch.device) -> None:
        self._shards, self._device = shards, device
        self._waiting = deque(_pack(file_ranges(shards, dict.fromkeys(reads))))
        self._started: dict[TensorRead, _Upload] = {}
        self._started_bytes = 0
        self._threads = ThreadPoolExecutor(_THREADS, "upload")
        self._per_thread = threading.local()

    @property
    def shapes(self) -> Mapping[str, Shape]:
        return self._shards.shapes

    def read(self, name: str, shape: Shape, kind: Kind, rows: range | None) -> Tensor:
        while self._waiting and self._started_bytes < _WINDOW_BYTES:
            self._start(self._waiting.popleft())
        if (name, rows) not in self._started:  # as when it is read a second time
            self._start(next(_pack(file_ranges(self._shards, [(name, rows)]))))
        memory, copies = self._started.pop((name, rows))
        self._started_bytes -= len(memory)
        for copy in copies:
            copy.result()
        whole = self.shapes[name]
        dtype = DTYPES[self._shards.tensors[name].dtype]
        return memory.view(dtype).view(whole if rows is None else (len(rows), *whole[1:]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._started.clear()

    def _start(self, reads: list[_Placed]) -> None:
        buffer = torch.empty(reads[-1].end, dtype=torch.uint8, device=self._device)
        copies = [
            self._threads.submit(self._copy, buffer[start : start + _PIECE_BYTES], start, reads)
            for start in range(0, len(buffer), _PIECE_BYTES)
        ]
        for placed in reads:
            self._started[placed.read] = _Upload(buffer[placed.offset : placed.end], copies)
            self._started_bytes += placed.stored.length

    @torch.inference_mode()  # which may write to a tensor whichever mode made it
    def _copy(self, piece: Tensor, start: int, reads: list[_Placed]) -> None:
        """Fills the piece that lies at `start` in the reads' buffer."""
        if not hasattr(self._per_thread, "pinned"):
            self._per_thread.pinned = torch.empty(
                _PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=piece.is_cuda
            )
        pinned = self._per_thread.pinned[: len(piece)]
        host, by_shard = memoryview(pinned.numpy()), defaultdict(list)
        for placed in reads:
            first, end = max(placed.offset, start), min(placed.end, start + len(piece))
            if first < end:
                position = placed.stored.start + first - placed.offset
                by_shard[placed.stored.shard].append((host[first - start : end - start], position))
        for shard, parts in by_shard.items():
            try:
                with shard.open("rb", buffering=0) as file:
                    for target, position in parts:
                        _read_fully(file.fileno(), target, position)
            except OSError as error:
                raise SetupError(f"cannot read shard {shard}: {error}") from None
        piece.copy_(pinned)  # it blocks, so the next piece may reuse the pinned memory


def _pack(ranges: Iterable[tuple[TensorRead, FileRange]]) -> Iterator[list[_Placed]]:
    """Groups consecutive reads that fit into one piece. A larger read is alone."""
    group: list[_Placed] = []
    for read, stored in ranges:
        offset = -(-group[-1].end // _ALIGNMENT) * _ALIGNMENT if group else 0
        if group and offset + stored.length > _PIECE_BYTES:
            yield group
            group, offset = [], 0
        group.append(_Placed(read, stored, offset))
    if group:
        yield group


def _read_fully(descriptor: int, target: memoryview, position: int) -> None:
    while len(target):
        if not (count := os.preadv(descriptor, [target], position)):
            raise OSError(f"it ends at {position:,} bytes")
        target, position = target[count:], position + count
