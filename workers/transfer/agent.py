"""A rank's NIXL agent."""

import importlib
import os
import uuid
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crossfeed.core.kv_cache.transfer_plan import ByteRange
from crossfeed.models.platform import CPU, Platform
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.cuda_ipc import export_handle
from crossfeed.workers.transfer.peer import Peer, this_process

_IDLE_POLL_MICROSECONDS = 100_000
PROBE_BYTES = 16 * 2**20


def probe_pattern(agent: str) -> NDArray[np.uint8]:
    """The bytes that an agent offers to probes. Its name seeds them, so no other agent's can pass for them."""
    return np.random.PCG64(int(agent, 16)).random_raw(PROBE_BYTES // 8).view(np.uint8)


class XferHandle(NamedTuple):
    transfer: Any
    registration: Any  # of a target that was registered for this read alone, or None


class Agent:
    """Registers memory and issues NIXL reads. Once built, only the reader's thread may call it, except `describe`."""

    def __init__(self, platform: Platform, *memories: Tensor) -> None:
        """Registers `memories` and the probe pattern, for peers to read."""
        if platform.nixl_memory == "VRAM":
            # Without this, UCX reads another process's GPU memory a hundred times more slowly, with no warning.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
            os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")  # see cuda_ipc.py
        else:
            # These hooks serve a cache of registrations with RDMA cards, and installing them spins for 0.4 s.
            os.environ.setdefault("UCX_MEM_MMAP_HOOK_MODE", "none")
        # Otherwise, connecting to a peer that is cut off holds up the reads from every other.
        os.environ.setdefault("UCX_TCP_CONN_NB", "y")
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        self.platform = platform
        self._name = uuid.uuid4().hex  # new for each start, so that a peer's stale state cannot match it
        self._nixl = start_nixl_agent(self._name, platform)
        self._ipc_handles: dict[int, bytes] = {}  # by the address of each registered memory
        self.peers: dict[str, Peer] = {}
        self.probe_bytes = torch.from_numpy(probe_pattern(self._name)).to(platform.device)
        for memory in (self.probe_bytes, *memories):
            self.register(memory)
        self._metadata = self._nixl.get_agent_metadata()

    def describe(self, memory: Tensor) -> Source:
        return Source(
            agent=self._name,
            agent_metadata=self._metadata,
            address=memory.data_ptr(),
            device_index=_device_index(memory),
            process=this_process(),
            ipc_handle=self._ipc_handles[memory.data_ptr()],
        )

    def register(self, memory: Tensor) -> None:
        """Registers memory permanently, so the caller must keep it alive."""
        self._nixl.register_memory(memory)
        self._ipc_handles[memory.data_ptr()] = (
            export_handle(memory.data_ptr()) if memory.is_cuda and self.platform.vendor == "nvidia" else b""
        )

    def start_read(self, source: Source, ranges: list[ByteRange], target: Tensor) -> XferHandle:
        """Starts a read between memories of one kind, which on one host may complete in this call.

        NIXL's exceptions share no base class.
        """
        if source.agent != self._name:
            if source.agent not in self.peers:
                self._nixl.add_remote_agent(source.agent_metadata)
                self.peers[source.agent] = Peer(source.process)
            self.peers[source.agent].map(source.ipc_handle)
        address, device_index = target.data_ptr(), _device_index(target)
        remote = self._descriptors(
            [(source.address + r.source, r.length, source.device_index) for r in ranges], target
        )
        local = self._descriptors([(address + r.target, r.length, device_index) for r in ranges], target)
        handle = XferHandle(
            None, None if address in self._ipc_handles else self._nixl.register_memory(target)
        )
        try:
            handle = handle._replace(transfer=self._nixl.initialize_xfer("READ", local, remote, source.agent))
            self._nixl.transfer(handle.transfer)
        except Exception:
            self._release(handle)
            raise
        return handle

    def has_ended(self, handle: XferHandle) -> bool:
        """Polls a read, and raises if it failed. Either way, the handle is released once the read has ended."""
        state: str = "ERR"
        try:
            state = self._nixl.check_xfer_state(handle.transfer)
        finally:
            if state != "PROC":
                self._release(handle)
        if state == "ERR":
            raise ConnectionError("NIXL reported an error")
        return bool(state == "DONE")

    def remove_peers(self, names: Collection[str]) -> None:
        """Disconnects peers. A read still in flight from one would go on, and could no longer be polled."""
        if names:
            # NIXL waits for the GPU with the GIL held. If NCCL were waiting for such a peer, no thread could abort it.
            self.platform.wait_for_steps()
        for name in names:
            with suppress(Exception):  # NIXL itself drops a peer that it finds disconnected
                self._nixl.remove_remote_agent(name)
            self.peers.pop(name).unmap()

    def _release(self, handle: XferHandle) -> None:
        if handle.transfer is not None:
            handle.transfer.release()
        if handle.registration is not None:
            self._nixl.deregister_memory(handle.registration)

    def _descriptors(self, ranges: list[tuple[int, int, int]], like: Tensor) -> Any:
        kind = (CPU if like.is_cpu else self.platform).nixl_memory
        return self._nixl.get_xfer_descs(np.array(ranges, dtype=np.uint64), kind)


def start_nixl_agent(
    name: str, platform: Platform, telemetry: bool = False, thread_safe: bool = False
) -> Any:
    """Builds a NIXL agent that sleeps when idle.

    NIXL's wrapper fixes the progress thread's delay at 0, which burns a core, so its inner agent is replaced.
    """
    nixl = importlib.import_module(platform.nixl_module)  # reads the environment as it is imported
    agent = nixl.nixl_agent(f"{name}-unused", nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
    config = nixl._bindings.nixlAgentConfig()
    config.useProgThread = True
    config.pthrDelay = _IDLE_POLL_MICROSECONDS
    config.captureTelemetry = telemetry
    if thread_safe:
        config.syncMode = nixl._bindings.NIXL_THREAD_SYNC_RW
    agent.name, agent.agent = name, nixl._bindings.nixlAgent(name, config)
    agent.create_backend("UCX", {})
    return agent


def _device_index(memory: Tensor) -> int:
    return max(memory.get_device(), 0)
