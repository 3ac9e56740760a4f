"""The actor of `crossfeed doctor`: a rank without a model, on the links that a real one would use."""

import os

import ray
import torch

from crossfeed.core.model_options import AllToAllBackend
from crossfeed.models.parallel.all_to_all import DispatchConfig
from crossfeed.models.parallel.choice import open_all_to_all
from crossfeed.models.parallel.contract import check_contract
from crossfeed.models.parallel.node_capabilities import (
    NodeCapabilities,
    detect_node_capabilities,
    gather_node_capabilities,
)
from crossfeed.models.platform import PLATFORMS
from crossfeed.workers.collectives import join_group, open_store, select_interface
from crossfeed.workers.transfer.agent import Agent
from crossfeed.workers.transfer.probe import offer_probe, read_probe
from crossfeed.workers.transfer.reader import Reader
from crossfeed.workers.worker import DeviceInfo, Probe, RankConfig, Rendezvous

# DeepSeek V3's shapes, which every back end supports, in steps that are small enough for a CPU.
_DISPATCH = DispatchConfig(
    hidden=7168, top_k=8, slots=8, dtype=torch.bfloat16, max_tokens=128, max_decodes=16
)


class DiagnosticWorker:
    def __init__(self, platform: str, backend: AllToAllBackend) -> None:
        self._address: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._platform, self._backend = PLATFORMS[platform], backend
        select_interface(self._address)
        torch.set_num_threads(1)

    def device_info(self) -> tuple[DeviceInfo, NodeCapabilities]:
        self._platform.check_available()
        self._capabilities = detect_node_capabilities(self._platform, self._backend)
        return DeviceInfo(os.getpid(), self._address, device=self._capabilities.device), self._capabilities

    def offer_probe(self) -> bytes:
        self._reader = Reader(Agent(self._platform))
        return offer_probe(self._reader)

    def read_probe(self, offer: bytes, seconds: float) -> Probe:
        return read_probe(self._reader, offer, seconds)

    def open_rendezvous(self) -> Rendezvous:
        self._store = open_store(self._address)
        return Rendezvous(self._address, self._store.port)

    def check_all_to_all(self, config: RankConfig, fp8: bool) -> tuple[str, list[str]]:
        """Runs the all-to-all contract on every rank together. Returns the back end, and this rank's failed cases."""
        platform, dispatch = self._platform, _DISPATCH._replace(fp8=fp8, at_once=2)
        group = join_group(config, platform, has_experts=True).ep
        assert group is not None
        nodes = gather_node_capabilities(self._capabilities, group, platform.device)
        choice, all_to_all = open_all_to_all(self._backend, dispatch, nodes, group, platform.device)
        in_graph = choice.max_graph_tokens if platform.asynchronous else 0
        return choice.description, check_contract(all_to_all, dispatch, platform.device, in_graph)
