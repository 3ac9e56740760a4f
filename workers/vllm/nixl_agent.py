"""The NIXL agent that vLLM's connector gets. It maps same-node peers' KV pools as the native engine does."""

import threading
import time
from typing import Any

from crossfeed.models.platform import Platform
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer import cuda_ipc
from crossfeed.workers.transfer.agent import start_nixl_agent
from crossfeed.workers.transfer.peer import Peer, this_process

_SWEEP_SECONDS = 0.5


class ConnectorAgent:
    """NIXL's agent, whose metadata also has the pool's CUDA IPC handles. See `cuda_ipc` for why.

    A mapping only saves time. Without one, as for a peer in another container, UCX maps the pool for each read.
    """

    def __init__(self, name: str, platform: Platform) -> None:
        # The connector's handshake threads load peers while the engine's thread posts reads.
        self.nixl = start_nixl_agent(name, platform, telemetry=True, thread_safe=True)
        self._platform = platform
        self._ipc_handles: set[bytes] = set()
        self._peers: list[Peer] = []
        self._lock = threading.Lock()
        threading.Thread(target=self._unmap_exited_peers, name="ipc-sweep", daemon=True).start()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.nixl, name)

    def get_reg_descs(self, ranges: list[tuple[int, int, int, str]], memory_type: str) -> Any:
        if memory_type == "VRAM" and self._platform.vendor == "nvidia":
            self._ipc_handles |= {cuda_ipc.export_handle(address) for address, *_ in ranges}
        return self.nixl.get_reg_descs(ranges, memory_type)

    def get_agent_metadata(self) -> bytes:
        metadata, handles = self.nixl.get_agent_metadata(), b"".join(self._ipc_handles)
        return Source(agent_metadata=metadata, process=this_process(), ipc_handle=handles).SerializeToString()

    def add_remote_agent(self, metadata: bytes) -> Any:
        source = Source.FromString(metadata)
        name, peer = self.nixl.add_remote_agent(source.agent_metadata), Peer(source.process)
        if peer.is_visible:
            for start in range(0, len(source.ipc_handle), cuda_ipc.HANDLE_BYTES):
                peer.map(source.ipc_handle[start : start + cuda_ipc.HANDLE_BYTES])
            with self._lock:
                self._peers.append(peer)
        return name

    def _unmap_exited_peers(self) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            with self._lock:
                exited = [peer for peer in self._peers if peer.has_exited]
                self._peers = [peer for peer in self._peers if peer not in exited]
            for peer in exited:
                self._platform.attach_thread()
                peer.unmap()
