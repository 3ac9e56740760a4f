"""A rank's NIXL agent, with its pool registered."""

import os
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crossfeed.core.transfer_plan import ByteRange
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.proto.handoff_pb2 import Source

_IDLE_POLL_MICROSECONDS = 100_000
PROBE_BYTES = 16 * 2**20


def known_bytes(agent: str) -> NDArray[np.uint8]:
    """What an agent offers to probes. They follow from its name, so no other agent's can pass for them."""
    return np.random.PCG64(int(agent, 16)).random_raw(PROBE_BYTES // 8).view(np.uint8)


class _Handle(NamedTuple):
    transfer: Any
    registration: Any  # of memory outside the pool, or None


class Agent:
    """Not thread-safe: once built, only the reader's thread calls it."""

    def __init__(self, pool: StatePool, platform: Platform, page_format: Mapping[str, str]) -> None:
        if platform.nixl_memory == "VRAM":
            # Without this, UCX reads another process's GPU memory a hundred times more slowly, in silence.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        name = uuid.uuid4().hex  # new for each start, so that a peer's stale state cannot match it
        self._nixl = _start_quiet_agent(name)
        self._nixl.register_memory(pool.memory)
        self._known = torch.from_numpy(known_bytes(name)).to(platform.device)
        self._nixl.register_memory(self._known)
        self.platform = platform
        self._peers = {name}
        self.source = Source(
            agent=name,
            agent_metadata=self._nixl.get_agent_metadata(),
            pool_address=pool.memory.data_ptr(),
            rings_offset=pool.rings_offset,
            device_index=max(pool.memory.get_device(), 0),
            format=page_format,
        )
        self.probe_source = Source()
        self.probe_source.CopyFrom(self.source)
        self.probe_source.pool_address = self._known.data_ptr()

    def start_read(self, source: Source, ranges: list[ByteRange], landing: Tensor | None) -> _Handle:
        """Returns a handle for `has_ended`. On one host, the whole copy may happen in this call."""
        there = [(source.pool_address + r.source, r.length, source.device_index) for r in ranges]
        target = self.source.pool_address if landing is None else landing.data_ptr()
        here = [(target + r.target, r.length, self.source.device_index) for r in ranges]
        if source.agent not in self._peers:
            self._nixl.add_remote_agent(source.agent_metadata)
            self._peers.add(source.agent)
        registration = None if landing is None else self._nixl.register_memory(landing)
        transfer = self._nixl.initialize_xfer(
            "READ", self._describe(here), self._describe(there), source.agent
        )
        self._nixl.transfer(transfer)
        return _Handle(transfer, registration)

    def has_ended(self, handle: _Handle) -> bool:
        """A failed read raises. NIXL's exceptions share no base class."""
        state: str = self._nixl.check_xfer_state(handle.transfer)
        if state == "ERR":
            raise ConnectionError("NIXL reported an error")
        if state == "DONE" and handle.registration is not None:
            handle.transfer.release()
            self._nixl.deregister_memory(handle.registration)
        return state == "DONE"

    def _describe(self, ranges: list[tuple[int, int, int]]) -> Any:
        return self._nixl.get_xfer_descs(np.array(ranges, dtype=np.uint64), self.platform.nixl_memory)


def _start_quiet_agent(name: str) -> Any:
    """NIXL's wrapper fixes the progress thread's delay at 0, which burns a core. So its inner agent is replaced."""
    import nixl  # reads its settings from the environment as it is imported

    agent = nixl.nixl_agent(f"{name}-unused", nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
    config = nixl._bindings.nixlAgentConfig()
    config.useProgThread = True
    config.pthrDelay = _IDLE_POLL_MICROSECONDS
    agent.name, agent.agent = name, nixl._bindings.nixlAgent(name, config)
    agent.create_backend("UCX", {})
    return agent
