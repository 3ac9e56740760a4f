"""Pulls pages on a thread of its own, since NIXL's calls can block."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from crossfeed.core.transfer_plan import ByteRange
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.agent import Agent

_SHORTEST_POLL, _LONGEST_POLL = 50e-6, 5e-3


class ReadResult(NamedTuple):
    byte_count: int
    seconds: float
    error: str | None = None


class Read(NamedTuple):
    """A read cannot be cancelled: until `on_end` is called, it may write to its target at any time."""

    source: Source
    ranges: list[ByteRange]
    on_end: Callable[[ReadResult], None]
    landing: Tensor | None = None  # the target, if that is not the pool


class _InFlight(NamedTuple):
    read: Read
    handle: Any
    started: float


class Reader:
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.own_source = agent.source
        self._new: queue.SimpleQueue[Read | None] = queue.SimpleQueue()
        self._in_flight: list[_InFlight] = []
        self._thread = threading.Thread(target=self._run, name="kv-reader", daemon=True)
        self._thread.start()

    def submit(self, read: Read) -> None:
        self._new.put(read)

    def stop(self) -> None:
        self._new.put(None)
        self._thread.join()

    def _run(self) -> None:
        self.agent.platform.attach_thread()
        while True:
            try:
                read = self._new.get(timeout=self._poll_interval())
            except queue.Empty:
                pass
            else:
                if read is None:
                    return
                self._start(read)
            self._in_flight = [flight for flight in self._in_flight if not self._finish(flight)]

    def _poll_interval(self) -> float | None:
        """Polling adds a small share to the newest read's time, and costs little while one is stalled."""
        if not self._in_flight:
            return None
        age = time.perf_counter() - self._in_flight[-1].started
        return min(max(age / 16, _SHORTEST_POLL), _LONGEST_POLL)

    def _start(self, read: Read) -> None:
        started = time.perf_counter()
        try:
            handle = self.agent.start_read(read.source, read.ranges, read.landing)
            self._in_flight.append(_InFlight(read, handle, started))
        except Exception as error:  # this thread must outlive any failure, or later reads would never end
            read.on_end(ReadResult(0, 0.0, f"{type(error).__name__}: {error}"))

    def _finish(self, flight: _InFlight) -> bool:
        try:
            if not self.agent.has_ended(flight.handle):
                return False
            result = ReadResult(
                sum(r.length for r in flight.read.ranges), time.perf_counter() - flight.started
            )
        except Exception as error:
            result = ReadResult(0, 0.0, f"{type(error).__name__}: {error}")
        flight.read.on_end(result)
        return True
