"""The actor of `crossfeed doctor`: a rank without a model, on the links that a real one would use."""

import os

import ray
import torch

from crossfeed.core.model_options import AllToAllBackend
from crossfeed.models.parallel.all_to_all import DispatchConfig
from crossfeed.models.parallel.choice import choose
from crossfeed.models.parallel.contract import check_contract
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, gather_node_capabilities, survey
from crossfeed.models.platform import PLATFORMS
from crossfeed.workers.collectives import join_group, keep_on_loopback_if_local, open_store
from crossfeed.workers.transfer.agent import Agent
from crossfeed.workers.transfer.probe import offer_probe, read_probe
from crossfeed.workers.transfer.reader import Reader
from crossfeed.workers.worker import DeviceInfo, Probe, RankConfig, Rendezvous

# DeepSeek V3's tokens, which every back end can carry, in steps that are small enough for a CPU.
_TRAFFIC = DispatchConfig(hidden=7168, top_k=8, slots=8, dtype=torch.bfloat16, max_tokens=128, max_decodes=16)


class DiagnosticWorker:
    def __init__(self, platform: str, backend: AllToAllBackend) -> None:
        self._address: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._platform, self._backend = PLATFORMS[platform], backend
        keep_on_loopback_if_local(self._address)
        torch.set_num_threads(1)

    def survey(self) -> tuple[DeviceInfo, NodeCapabilities]:
        self._platform.check_available()
        self._site = survey(self._platform, self._backend)
        return DeviceInfo(os.getpid(), self._address, device=self._site.device), self._site

    def offer_probe(self) -> bytes:
        self._reader = Reader(Agent(self._platform))
        return offer_probe(self._reader)

    def read_probe(self, offer: bytes, seconds: float) -> Probe:
        return read_probe(self._reader, offer, seconds)

    def open_rendezvous(self) -> Rendezvous:
        self._store = open_store(self._address)
        return Rendezvous(self._address, self._store.port)

    def check_all_to_all(self, seat: RankConfig, fp8: bool) -> tuple[str, list[str]]:
        """On every rank together. Returns the back end, and the cases that failed here."""
        platform, traffic = self._platform, _TRAFFIC._replace(fp8=fp8, at_once=2)
        group = join_group(seat, platform, has_experts=True).experts
        assert group is not None
        sites = gather_node_capabilities(self._site, group, platform.device)
        choice = choose(self._backend, traffic, sites)
        all_to_all = choice.open(group, traffic, sites, platform.device)
        in_graph = platform.asynchronous and choice.allows_graphs
        return choice.description, check_contract(all_to_all, traffic, platform.device, in_graph)
