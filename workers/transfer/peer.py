"""What a NIXL agent keeps for a peer that it reads from, and when it lets go of it."""

import functools
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from crossfeed.proto.handoff_pb2 import Process
from crossfeed.workers.transfer import cuda_ipc

_IDLE_SECONDS = 600.0  # in a large cluster, a given pair of ranks meets seldom, and connecting is slow
_UNSEEN_IDLE_SECONDS = (
    5.0  # for a peer in another container, whose GPU memory is mapped but whose exit is unseen
)


@functools.cache
def this_process() -> Process:
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return Process(boot_id=boot_id, pid_namespace=Path("/proc/self/ns/pid").stat().st_ino, pid=os.getpid())


class Peer:
    def __init__(self, process: Process) -> None:
        own = this_process()
        self._is_on_this_node = process.boot_id == own.boot_id
        self._process: psutil.Process | None = None
        if self._is_on_this_node and process.pid_namespace == own.pid_namespace:
            with suppress(psutil.Error):
                self._process = psutil.Process(process.pid)
        self._mappings: dict[bytes, int | None] = {}  # by IPC handle
        self._last_read = time.monotonic()
        self._failed = False

    def map(self, ipc_handle: bytes) -> None:
        """Maps the peer's GPU memory, if it is on this node."""
        if self._is_on_this_node and ipc_handle and ipc_handle not in self._mappings:
            self._mappings[ipc_handle] = cuda_ipc.open_handle(ipc_handle)

    def unmap(self) -> None:
        for address in filter(None, self._mappings.values()):
            cuda_ipc.close_handle(address)
        self._mappings.clear()

    def note_read(self, failed: bool) -> None:
        self._last_read, self._failed = time.monotonic(), failed

    @property
    def is_expired(self) -> bool:
        """Whether its last read failed, it has been idle for long, or it has exited."""
        is_unseen = not self.is_visible and any(self._mappings.values())
        limit = _UNSEEN_IDLE_SECONDS if is_unseen else _IDLE_SECONDS
        return self._failed or time.monotonic() - self._last_read > limit or self.has_exited

    @property
    def is_visible(self) -> bool:
        """Whether this process would see it exit."""
        return self._process is not None

    @property
    def has_exited(self) -> bool:
        if self._process is None:
            return False
        try:
            return not self._process.is_running() or self._process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
