"""Coalesces the small byte ranges that arise between different parallel layouts, through a staging buffer.

A NIXL descriptor costs the same whatever its size, and a read cannot make its source gather anything. So ranges
that lie close together at the source are read as one, with the gaps between them, into a staging buffer.
"""

import math
import time
from collections import defaultdict, deque
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.kv_cache.transfer_plan import ByteRange
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.reader import RangeRead, Reader
from crossfeed.workers.transfer.reads import OnEnd, ReadResult

_MIN_DIRECT_BYTES, _MAX_GAP_BYTES, _BUFFER_BYTES = 128 * 1024, 32 * 1024, 8 * 2**20
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class StagedRead(NamedTuple):
    """One filling of a staging buffer."""

    reads: list[ByteRange]  # from the source to the buffer
    copies: list[ByteRange]  # from the buffer to the pool


def coalesce_small_ranges(
    ranges: list[ByteRange], capacity: int = _BUFFER_BYTES
) -> tuple[list[ByteRange], list[StagedRead]]:
    """Returns the ranges to read directly, and staged reads for the rest."""
    direct = [r for r in ranges if r.length >= _MIN_DIRECT_BYTES]
    runs: list[list[ByteRange]] = []
    for new in sorted(r for r in ranges if r.length < _MIN_DIRECT_BYTES):
        near = runs and 0 <= new.source - _end(runs[-1][-1]) <= _MAX_GAP_BYTES
        if near and _end(new) - runs[-1][0].source <= capacity:
            runs[-1].append(new)
        else:
            runs.append([new])

    staged_reads: list[StagedRead] = []
    used = capacity
    for run in runs:
        if len(run) == 1:
            direct += run
            continue
        start, length = run[0].source, _end(run[-1]) - run[0].source
        if used + length > capacity:
            staged_reads.append(StagedRead([], []))
            used = 0
        staged_reads[-1].reads.append(ByteRange(start, used, length))
        staged_reads[-1].copies.extend(r._replace(source=used + r.source - start) for r in run)
        used += length
    return direct, staged_reads


def copy_ranges(source: Tensor, target: Tensor, ranges: list[ByteRange]) -> None:
    """Copies between flat uint8 tensors. Ranges of one length take one call, on windows at every word."""
    word = math.gcd(8, len(source), len(target), *(number for r in ranges for number in r))
    source, target = source.view(_WORDS[word]), target.view(_WORDS[word])
    by_length = defaultdict(list)
    for r in ranges:
        by_length[r.length // word].append((r.source // word, r.target // word))
    for length, starts in by_length.items():
        from_words, to_words = torch.tensor(starts, device=target.device).unbind(1)
        target.unfold(0, length, 1)[to_words] = source.unfold(0, length, 1)[from_words]


class _QueuedRead(NamedTuple):
    source: Source
    staged: StagedRead
    on_end: OnEnd
    queued: float


class StagingBuffers:
    """Runs staged reads on the reader's thread. Each peer fills one buffer at a time, so a stall pins only one."""

    def __init__(self, reader: Reader, pool: Tensor) -> None:
        self._reader = reader
        self._pool = pool
        self._jobs: dict[str, deque[_QueuedRead]] = {}  # by peer; the first is being read
        self._free: list[Tensor] = []
        # The copies must not wait behind a step.
        self._stream = torch.Stream(pool.device) if reader.agent.platform.asynchronous else None

    def read(self, source: Source, staged: StagedRead, on_end: OnEnd) -> None:
        jobs = self._jobs.setdefault(source.agent, deque())
        jobs.append(_QueuedRead(source, staged, on_end, time.perf_counter()))
        if len(jobs) == 1:
            self._start(jobs[0])

    def _start(self, job: _QueuedRead) -> None:
        try:
            buffer = self._free.pop() if self._free else self._allocate()
        except Exception as error:
            return self._end(job, ReadResult.failed(error))
        self._reader.submit(
            RangeRead(job.source, job.staged.reads, buffer, partial(self._unpack, job, buffer))
        )

    def _unpack(self, job: _QueuedRead, buffer: Tensor, result: ReadResult) -> None:
        try:
            if not result.error:
                with self._own_stream():
                    copy_ranges(buffer, self._pool, job.staged.copies)
                if self._stream is not None:
                    self._stream.synchronize()
        except Exception as error:
            result = ReadResult.failed(error)
        self._free.append(buffer)
        self._end(job, result)

    def _end(self, job: _QueuedRead, result: ReadResult) -> None:
        job.on_end(result._replace(seconds=time.perf_counter() - job.queued))
        jobs = self._jobs[job.source.agent]
        jobs.popleft()
        if jobs:
            self._reader.call(partial(self._start, jobs[0]))
        else:
            del self._jobs[job.source.agent]

    def _allocate(self) -> Tensor:
        with self._own_stream():  # the step's stream could hand out memory that a queued kernel still uses
            buffer = self._pool.new_empty(_BUFFER_BYTES)
        if self._stream is not None:
            self._stream.synchronize()
        self._reader.agent.register(buffer)
        return buffer

    def _own_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else self._stream


def _end(byte_range: ByteRange) -> int:
    return byte_range.source + byte_range.length
