"""The Ray actor: one process on one device."""

import gc
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import ray
import torch

from crossfeed.core.scheduler import SchedulerLimits
from crossfeed.models.builder import Declarations
from crossfeed.models.checkpoint import Checkpoint, Location, fetch_weights
from crossfeed.models.parallel import AllToAll, SingleRank, TorchAllToAll
from crossfeed.models.platform import PLATFORMS
from crossfeed.workers.collectives import Rendezvous, join_group, keep_on_loopback_if_local, open_store
from crossfeed.workers.native.replica import Replica
from crossfeed.workers.server import ReplicaServer


@dataclass(frozen=True)
class RankSettings:
    """The same for every rank of a cluster, with nothing left on `auto`."""

    location: Location
    platform: str
    dtype: str
    limits: SchedulerLimits


class Survey(NamedTuple):
    pid: int
    host: str
    cores: int
    device: str  # equal for ranks that draw on the same memory
    free_bytes: int


class Rank:
    """The controller calls these methods in order, each on every rank together. Ray is not on the token path."""

    def __init__(self, settings: RankSettings, index: int, ranks: int) -> None:
        self._settings = settings
        self._index, self._ranks = index, ranks
        self._platform = PLATFORMS[settings.platform]
        self._host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._declared = Declarations()
        keep_on_loopback_if_local(self._host)

    def survey(self) -> Survey:
        self._platform.check_available()
        cores = len(os.sched_getaffinity(0))
        return Survey(os.getpid(), self._host, cores, self._platform.device_identity(), self.free_bytes())

    def open_rendezvous(self) -> Rendezvous:
        """On a group's first rank only."""
        self._store = open_store(self._host)
        return Rendezvous(self._host, self._store.port)

    def load(self, rendezvous: Rendezvous | None, threads: int) -> None:
        """Without a rendezvous the rank holds the whole model, and steps alone."""
        torch.set_num_threads(threads)
        all_to_all: AllToAll = SingleRank()
        votes = None
        if rendezvous is not None:
            experts, votes = join_group(rendezvous, self._index, self._ranks, self._platform)
            all_to_all = TorchAllToAll(experts)
        checkpoint = Checkpoint(fetch_weights(self._settings.location))
        model = checkpoint.load(self._settings.dtype, self._platform.device, all_to_all, self._declared)
        self._platform.return_freed_host_memory()
        self._replica = Replica(model, self._platform, self._settings.limits, votes)
        self._replica.warm_up()

    def loaded_bytes(self) -> int:
        """Called on another thread, during `load`."""
        return self._declared.weight_bytes

    def free_bytes(self) -> int:
        return self._platform.free_memory()

    def listen(self, pages: int, max_context: int) -> str:
        """Allocates the pool, and returns the address for routers."""
        replica = self._replica._replace(limits=replace(self._settings.limits, max_context=max_context))
        model, commit = self._settings.location
        weights = {"model": model, "revision": str(commit), "dtype": self._settings.dtype}
        engine, self._lockstep = replica.build_engine(pages, weights)
        self._server = ReplicaServer(engine, self._host)
        return self._server.address

    def serve(self, group_addresses: list[str]) -> None:
        """Returns only by raising, which tells the controller why the rank failed."""
        self._lockstep.connect([address for address in group_addresses if address != self._server.address])
        gc.freeze()  # a full collection would otherwise walk all of torch's objects in the middle of a step
        self._server.serve()
