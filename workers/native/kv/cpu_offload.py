"""One rank's pages and snapshots in host memory, and the copies to and from its device."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.kv_cache.cpu_offload import HostSize, Pairs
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
        started = time.perf_counter()
        try:
            on_device, in_host = self._pieces(copy)
            targets, sources = (in_host, on_device) if copy.to_host else (on_device, in_host)
            with self._streams[copy.to_host]:
                if steps_before is not None:
                    steps_before.wait()  # it is the stream that waits
                if sources:  # in one call, or the bus would idle while each piece waits for the GIL
                    torch._foreach_copy_(targets, sources, non_blocking=True)
                if (done := self._platform.mark()) is not None:
                    done.synchronize()
        except Exception as error:
            return copy.on_end(ReadResult.failed(error))
        copy.on_end(ReadResult(sum(map(Tensor.numel, sources)), time.perf_counter() - started))

    def _pieces(self, copy: HostCopy) -> tuple[list[Tensor], list[Tensor]]:
        pool, page, ring = self._pool, self._pool.layout.page_bytes, self._pool.layout.ring_bytes
        ranges = [(here * page, there * page, count * page) for here, there, count in _runs(copy.pages)]
        ranges += [
            (pool.rings_offset + here * ring, self._rings_offset + there * ring, count * ring)
            for here, there, count in _runs(copy.rings)
        ]
        on_device: list[Tensor] = []
        in_host: list[Tensor] = []
        for here, there, length in ranges:
            on_device += torch.split(pool.memory[here : here + length], _PIECE_BYTES)
            in_host += torch.split(self.memory[there : there + length], _PIECE_BYTES)
        return on_device, in_host


def _runs(pairs: Pairs) -> list[list[int]]:
    """Neighbours on both sides are joined: the first on each side, and how many."""
    runs: list[list[int]] = []
    for here, there in sorted(pairs):
        if runs and here - runs[-1][0] == there - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([here, there, 1])
    return runs
