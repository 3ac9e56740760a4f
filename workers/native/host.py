"""Brings the native engine up on one device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from crossfeed.core.pulse import ExpertReport, Pulse
from crossfeed.core.roles import Role
from crossfeed.core.scheduler import SchedulerLimits
from crossfeed.models.builder import Declarations
from crossfeed.models.checkpoint import Checkpoint, Location, fetch_weights
from crossfeed.models.parallel import AllToAll, SingleRank, TorchAllToAll
from crossfeed.models.platform import PLATFORMS
from crossfeed.workers.collectives import join_group, keep_on_loopback_if_local, open_store
from crossfeed.workers.engine import Engine
from crossfeed.workers.host import Probe, Rendezvous, Seat, Started
from crossfeed.workers.native.engine import NativeEngine
from crossfeed.workers.native.replica import Replica
from crossfeed.workers.transfer.probe import offer_probe, read_probe


@dataclass(frozen=True)
class NativeSettings:
    """With nothing left on `auto`."""

    location: Location
    platform: str
    dtype: str
    limits: SchedulerLimits
    shares_experts: bool  # otherwise each replica holds the whole model, and steps alone

    @property
    def environment(self) -> Mapping[str, str]:
        return PLATFORMS[self.platform].process_environment

    def build(self, host: str) -> "NativeHost":
        return NativeHost(self, host)


class NativeHost:
    def __init__(self, settings: NativeSettings, host: str) -> None:
        self._settings = settings
        self._host = host
        self._platform = PLATFORMS[settings.platform]
        self._declared = Declarations()
        self._engine: NativeEngine | None = None
        keep_on_loopback_if_local(host)

    def device_identity(self) -> str:
        self._platform.check_available()
        return self._platform.device_identity()

    def free_bytes(self) -> int:
        return self._platform.free_memory()

    def open_rendezvous(self) -> Rendezvous:
        self._store = open_store(self._host)
        return Rendezvous(self._host, self._store.port)

    def load(self, seat: Seat) -> None:
        torch.set_num_threads(seat.threads)
        all_to_all: AllToAll = SingleRank()
        votes = None
        if self._settings.shares_experts:
            experts, votes = join_group(seat, self._platform)
            all_to_all = TorchAllToAll(experts)
        checkpoint = Checkpoint(fetch_weights(self._settings.location))
        model = checkpoint.load(self._settings.dtype, self._platform.device, all_to_all, self._declared)
        self._platform.return_freed_host_memory()
        self._replica = Replica(model, self._platform, self._settings.limits, votes)
        self._replica.warm_up()

    def start(self, pages: int | None) -> tuple[Started, Engine | None]:
        assert pages is not None
        limits = self._settings.limits
        limits = replace(limits, max_context=min(limits.max_context, pages * limits.page_size))
        model, commit = self._settings.location
        weights = {"engine": "native", "model": model, "revision": str(commit), "dtype": self._settings.dtype}
        engine, self._lockstep = self._replica._replace(limits=limits).build_engine(pages, weights)
        self._engine, self._reader = engine, engine.reader
        transfer_format = dict(engine.reader.own_source.format)
        return Started(limits.max_context, limits.page_size, limits.max_running, transfer_format), engine

    def connect(self, peer_addresses: Sequence[str]) -> None:
        self._lockstep.connect(peer_addresses)

    def follow(self) -> None:
        raise NotImplementedError

    def loaded_bytes(self) -> int:
        return self._declared.weight_bytes

    def offer_probe(self) -> bytes:
        return offer_probe(self._reader)

    def read_probe(self, offer: bytes, seconds: float) -> Probe:
        return read_probe(self._reader, offer, seconds)

    def take_role(self, role: Role) -> None:
        """A replica does whichever part of a request it is sent."""

    def pulse(self) -> Pulse:
        return self._engine.pulse() if self._engine else Pulse()

    def expert_report(self) -> ExpertReport | None:
        return None
