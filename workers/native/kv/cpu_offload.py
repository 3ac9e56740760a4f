"""CPU offload on one rank: pages and state snapshots in pinned host memory, and the copies to and from it."""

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
    """Runs copies. Each direction has a thread and a CUDA stream, so that a load never queues behind a save."""

    def __init__(self, pool: StatePool, size: HostSize, platform: Platform) -> None:
        self.size = size
        self._pool = pool
        self._platform = platform
        self._rings_offset = size.pages * pool.layout.page_bytes
        self.memory = platform.pinned_bytes(self._rings_offset + size.snapshots * pool.layout.ring_bytes)
        self._threads = [ThreadPoolExecutor(1, name) for name in ("from-host", "to-host")]
        self._streams = [platform.side_stream() for _ in self._threads]

    def copy(self, copy: HostCopy) -> None:
        """Queues a copy after the steps launched so far, from the engine's thread. `on_end` is called on another."""
        self._threads[copy.to_host].submit(self._run, copy, self._platform.mark())

    def wait_until_idle(self) -> None:
        for thread in self._threads:
            thread.submit(lambda: None).result()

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
        ranges = [(device * page, host * page, count * page) for device, host, count in _runs(copy.pages)]
        ranges += [
            (pool.rings_offset + device * ring, self._rings_offset + host * ring, count * ring)
            for device, host, count in _runs(copy.rings)
        ]
        on_device: list[Tensor] = []
        in_host: list[Tensor] = []
        for device, host, length in ranges:
            on_device += torch.split(pool.memory[device : device + length], _PIECE_BYTES)
            in_host += torch.split(self.memory[host : host + length], _PIECE_BYTES)
        return on_device, in_host


def _runs(pairs: Pairs) -> list[list[int]]:
    """Joins indices that are consecutive on both sides, into [first on the device, first on the host, count]."""
    runs: list[list[int]] = []
    for device, host in sorted(pairs):
        if runs and device - runs[-1][0] == host - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([device, host, 1])
    return runs
