"""One rank's pages and snapshots in host memory, and the copies to and from its device."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.host_tier import HostSize, Pairs
from crossfeed.core.transfer_plan import ByteRange, join_ranges
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.transfer.reads import OnEnd, ReadResult

_PIECE_BYTES = 8 * 2**20  # a step's own small copies share the bus, and get their turn between pieces


class HostCopy(NamedTuple):
    to_host: bool
    pages: Pairs
    rings: Pairs
    on_end: OnEnd


class HostMemory:
    """Each direction has a thread and, on a GPU, a stream, so that a hit never queues behind a save."""

    def __init__(self, pool: StatePool, size: HostSize, platform: Platform) -> None:
        self.size = size
        self._pool = pool
        self._platform = platform
        self._rings_offset = size.pages * pool.layout.page_bytes
        self.memory = platform.pinned_bytes(self._rings_offset + size.snapshots * pool.layout.ring_bytes)
        self._threads = [ThreadPoolExecutor(1, name) for name in ("from-host", "to-host")]
        self._streams = [platform.side_stream() for _ in self._threads]

    def copy(self, copy: HostCopy) -> None:
        """For the steps' thread, and returns at once. `on_end` is called on another."""
        self._threads[copy.to_host].submit(self._run, copy, self._platform.mark())

    def stop(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def _run(self, copy: HostCopy, steps_before: torch.cuda.Event | None) -> None:
        started, byte_count = time.perf_counter(), 0
        try:
            with self._streams[copy.to_host]:
                if steps_before is not None:
                    steps_before.wait()  # it is the stream that waits
                for on_device, in_host in self._pieces(copy):
                    target, source = (in_host, on_device) if copy.to_host else (on_device, in_host)
                    target.copy_(source, non_blocking=True)
                    byte_count += len(source)
                if (done := self._platform.mark()) is not None:
                    done.synchronize()
        except Exception as error:
            return copy.on_end(ReadResult.failed(error))
        copy.on_end(ReadResult(byte_count, time.perf_counter() - started))

    def _pieces(self, copy: HostCopy) -> Iterator[tuple[Tensor, Tensor]]:
        pool, page, ring = self._pool, self._pool.layout.page_bytes, self._pool.layout.ring_bytes
        ranges = [ByteRange(here * page, there * page, page) for here, there in copy.pages]
        ranges += [
            ByteRange(pool.rings_offset + here * ring, self._rings_offset + there * ring, ring)
            for here, there in copy.rings
        ]
        for here, there, length in join_ranges(sorted(ranges)):
            yield from zip(
                torch.split(pool.memory[here : here + length], _PIECE_BYTES),
                torch.split(self.memory[there : there + length], _PIECE_BYTES),
                strict=True,
            )
