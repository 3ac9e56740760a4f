"""Runs NIXL reads on a dedicated thread, since NIXL's calls can block."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from torch import Tensor

from crossfeed.core.kv_cache.transfer_plan import ByteRange
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.agent import Agent, XferHandle
from crossfeed.workers.transfer.reads import OnEnd, ReadResult

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 50e-6, 5e-3
_SWEEP_SECONDS = 0.5


class RangeRead(NamedTuple):
    source: Source
    ranges: list[ByteRange]
    target: Tensor
    on_end: OnEnd  # called on the reader's thread


class _PendingRead(NamedTuple):
    read: RangeRead
    handle: XferHandle
    started: float


class Reader:
    """Starts and polls reads. They run concurrently, so a stalled read holds up no other."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self._calls: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._in_flight: list[_PendingRead] = []
        self._sweep_at = 0.0
        self._is_disconnecting = False
        self._thread = threading.Thread(target=self._run, name="kv-reader", daemon=True)
        self._thread.start()

    def submit(self, read: RangeRead) -> None:
        self.call(lambda: self._start(read))

    def call(self, function: Callable[[], None]) -> None:
        """Runs a function, which must not raise, on the reader's thread."""
        self._calls.put(function)

    def wait_until_idle(self, seconds: float) -> bool:
        """Returns whether every read ended in time, with the reads that it started in turn."""
        deadline = time.monotonic() + seconds
        answers: queue.Queue[bool] = queue.Queue()
        with suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                self.call(lambda: answers.put(not self._in_flight and self._calls.empty()))
                if answers.get(timeout=left):
                    return True
                time.sleep(_MAX_POLL_SECONDS)
        return False

    def stop(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def disconnect(self) -> None:
        """Returns at once. The thread drops its peers and ends as soon as no read is in flight."""
        self.call(partial(setattr, self, "_is_disconnecting", True))

    def _run(self) -> None:
        self.agent.platform.attach_thread()
        while self._in_flight or not self._is_disconnecting:
            try:
                function = self._calls.get(timeout=self._poll_interval())
            except queue.Empty:
                pass
            else:
                if function is None:
                    return
                function()
            self._in_flight = [pending for pending in self._in_flight if not self._finish(pending)]
            self._remove_expired_peers()
        self.agent.remove_peers(list(self.agent.peers))

    def _poll_interval(self) -> float | None:
        """Backs off with the newest read's age, so that polling adds little latency, and little CPU during a stall."""
        if self._in_flight:
            age = time.perf_counter() - self._in_flight[-1].started
            return min(max(age / 16, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
        return _SWEEP_SECONDS if self.agent.peers else None

    def _start(self, read: RangeRead) -> None:
        started = time.perf_counter()
        try:
            handle = self.agent.start_read(read.source, read.ranges, read.target)
        except Exception as error:  # this thread must outlive any failure, or later reads would never end
            self._end(read, ReadResult.failed(error))
        else:
            self._in_flight.append(_PendingRead(read, handle, started))

    def _finish(self, pending: _PendingRead) -> bool:
        try:
            if not self.agent.has_ended(pending.handle):
                return False
            byte_count = sum(r.length for r in pending.read.ranges)
            result = ReadResult(byte_count, time.perf_counter() - pending.started)
        except Exception as error:
            result = ReadResult.failed(error)
        self._end(pending.read, result)
        return True

    def _end(self, read: RangeRead, result: ReadResult) -> None:
        if peer := self.agent.peers.get(read.source.agent):
            peer.note_read(failed=bool(result.error))
        if result.error:
            self._sweep_at = 0.0  # so that the next read connects anew
        read.on_end(result)

    def _remove_expired_peers(self) -> None:
        if time.perf_counter() < self._sweep_at:
            return
        self._sweep_at = time.perf_counter() + _SWEEP_SECONDS
        busy = {pending.read.source.agent for pending in self._in_flight}
        peers = self.agent.peers.items()
        self.agent.remove_peers([name for name, peer in peers if name not in busy and peer.is_expired])
