"""Pulls bytes on a thread of its own, since NIXL's calls can block."""

import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from crossfeed.core.kv_cache.transfer_plan import ByteRange
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.agent import Agent, Handle
from crossfeed.workers.transfer.reads import OnEnd, ReadResult

_SHORTEST_POLL, _LONGEST_POLL = 50e-6, 5e-3
# Nothing tells of a peer's death between reads, and its GPU memory stays mapped for as long as it is known.
_FORGET_AFTER = 60.0


class Transfer(NamedTuple):
    source: Source
    ranges: list[ByteRange]
    target: Tensor
    on_end: OnEnd  # called on the reader's thread


class _InFlight(NamedTuple):
    transfer: Transfer
    handle: Handle
    started: float


class Reader:
    """Transfers run side by side, so one that is stalled holds up no other."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self._calls: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._in_flight: list[_InFlight] = []
        self._forget_at: dict[str, float] = {}  # by peer
        self._thread = threading.Thread(target=self._run, name="kv-reader", daemon=True)
        self._thread.start()

    def submit(self, transfer: Transfer) -> None:
        self.call(lambda: self._start(transfer))

    def call(self, function: Callable[[], None]) -> None:
        """Runs it on the reader's thread. It must not raise."""
        self._calls.put(function)

    def stop(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _run(self) -> None:
        self.agent.platform.attach_thread()
        while True:
            try:
                function = self._calls.get(timeout=self._poll_interval())
            except queue.Empty:
                pass
            else:
                if function is None:
                    return
                function()
            self._in_flight = [flight for flight in self._in_flight if not self._finish(flight)]
            self._forget_peers()

    def _poll_interval(self) -> float | None:
        """Polling adds a small share to the newest read's time, and costs little while one is stalled."""
        if self._in_flight:
            age = time.perf_counter() - self._in_flight[-1].started
            return min(max(age / 16, _SHORTEST_POLL), _LONGEST_POLL)
        return max(min(self._forget_at.values()) - time.perf_counter(), 0) if self._forget_at else None

    def _start(self, transfer: Transfer) -> None:
        started = time.perf_counter()
        try:
            handle = self.agent.start_read(transfer.source, transfer.ranges, transfer.target)
        except Exception as error:  # this thread must outlive any failure, or later reads would never end
            self._end(transfer, ReadResult.failed(error))
        else:
            self._in_flight.append(_InFlight(transfer, handle, started))

    def _finish(self, flight: _InFlight) -> bool:
        try:
            if not self.agent.has_ended(flight.handle):
                return False
            byte_count = sum(r.length for r in flight.transfer.ranges)
            result = ReadResult(byte_count, time.perf_counter() - flight.started)
        except Exception as error:
            result = ReadResult.failed(error)
        self._end(flight.transfer, result)
        return True

    def _end(self, transfer: Transfer, result: ReadResult) -> None:
        self._forget_at[transfer.source.agent] = time.perf_counter() + (0 if result.error else _FORGET_AFTER)
        transfer.on_end(result)

    def _forget_peers(self) -> None:
        now = time.perf_counter()
        for peer in [peer for peer, due in self._forget_at.items() if due <= now]:
            if all(flight.transfer.source.agent != peer for flight in self._in_flight):
                del self._forget_at[peer]
                self.agent.forget(peer)
