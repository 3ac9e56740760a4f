"""Brings the native engine up on one device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection

import torch
from llguidance import LLTokenizer

from crossfeed.core.eplb import ExpertTally
from crossfeed.core.errors import RequestError
from crossfeed.core.kv_cache.cpu_offload import NO_HOST_TIER, HostSize
from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.model_options import NO_FP8, ExpertOptions, Fp8Options
from crossfeed.core.protocol.grammar import load_tokenizer
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.models.builder import Declarations
from crossfeed.models.checkpoint import Checkpoint, Location, fetch_weights
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.models.parallel.parallel_state import ParallelState
from crossfeed.models.platform import PLATFORMS
from crossfeed.workers.collectives import ProcessGroups, join_group, listen
from crossfeed.workers.device_worker import DeviceWorker
from crossfeed.workers.engine import Engine
from crossfeed.workers.native.engine import NativeEngine
from crossfeed.workers.native.engine_builder import EngineBuilder
from crossfeed.workers.native.follower import Follower
from crossfeed.workers.native.step_broadcast import accept_followers, join_leader
from crossfeed.workers.transfer.reader import Reader
from crossfeed.workers.worker import EngineInfo, RankConfig


@dataclass(frozen=True)
class NativeSettings:
    """With nothing left on `auto`."""

    location: Location
    platform: str
    dtype: str
    limits: SchedulerLimits
    experts: ExpertOptions = field(default_factory=ExpertOptions)
    transfer_timeout: float = 10.0  # seconds without progress
    fp8: Fp8Options = NO_FP8
    draft: Location | None = None  # of EAGLE-3's checkpoint
    host_tier: HostSize = NO_HOST_TIER

    @property
    def environment(self) -> Mapping[str, str]:
        return PLATFORMS[self.platform].process_environment

    def build(self, host: str) -> "NativeWorker":
        return NativeWorker(self, host)


class NativeWorker(DeviceWorker):
    def __init__(self, settings: NativeSettings, host: str) -> None:
        super().__init__(settings.platform, host)
        self._settings = settings
        self._declared = Declarations()
        self._experts = ExpertGroup()
        self._loop: NativeEngine | Follower | None = None

    def load(self, seat: RankConfig) -> None:
        torch.set_num_threads(seat.threads)
        settings, layout, place = self._settings, seat.layout, seat.layout.coords(seat.rank)
        self._seat = seat
        self._checkpoint = Checkpoint(
            fetch_weights(settings.location),
            settings.fp8,
            settings.limits.speculation,
            settings.draft and fetch_weights(settings.draft),
        )
        if seat.rank == 0:
            self._checkpoint.verify()  # the controller may have no weights on its own disk
        groups = join_group(seat, self._platform, self._checkpoint.has_experts)
        crew = self._gather_crew(groups)
        self._experts = ExpertGroup.join(
            settings.experts,
            groups.experts,
            self._platform,
            config=self._checkpoint.config,
            dtype=settings.dtype,
            max_tokens=layout.dispatched(settings.limits.max_step_tokens),
            max_decodes=layout.dispatched(settings.limits.max_decode_tokens),
        )
        model = self._checkpoint.load(
            settings.dtype,
            self._platform.device,
            self._experts.all_to_all,
            self._declared,
            ParallelState.at(layout, place, groups.shards, groups.strands),
            settings.experts,
        )
        model = self._experts.attach(model)
        self._tokenizer = self._load_tokenizer() if place.is_driver else ""
        self._platform.return_freed_host_memory()
        limits = replace(settings.limits, pp_size=layout.pp_size)
        self._replica = EngineBuilder(model, self._platform, limits, groups, self._experts, crew, seat.rank)
        self._replica.warm_up()

    def start(self, pages: int | None) -> tuple[EngineInfo, Engine | None]:
        assert pages is not None
        limits = self._replica.limits
        limits = replace(limits, max_context=min(limits.max_context, pages * limits.page_size))
        replica = replace(self._replica, limits=limits, host_tier=self._settings.host_tier)
        whole = StateLayout(self._checkpoint.whole_states(self._settings.dtype), limits.page_size)
        transfer_format = self._transfer_format(whole)
        started = EngineInfo(
            limits.max_context,
            limits.page_size,
            limits.max_running,
            transfer_format,
            self._experts.description,
            limits.max_step_tokens,
            whole.page_bytes / limits.page_size,
            lookahead=limits.speculation.lookahead,
            lends_prefixes=True,
        )
        if not replica.is_driver:
            self._loop = replica.build_follower(pages)
            return started, None
        self._loop = replica.build_engine(
            pages, transfer_format, self._settings.transfer_timeout, self._tokenizer
        )
        return started, self._loop

    def connect(self, peer_addresses: Sequence[str]) -> None:
        assert isinstance(self._loop, NativeEngine)
        self._loop.connect(peer_addresses)

    def follow(self) -> None:
        assert isinstance(self._loop, Follower)
        self._loop.run()

    def loaded_bytes(self) -> int:
        return self._declared.weight_bytes

    def pulse(self) -> Heartbeat:
        return self._loop.pulse() if self._loop else Heartbeat()

    def expert_tally(self) -> ExpertTally | None:
        return self._experts.tally()

    def _probe_reader(self) -> Reader:
        assert self._loop is not None
        return self._loop.puller.reader

    def _gather_crew(self, groups: ProcessGroups) -> list[Connection]:
        size, rank = self._seat.layout.replica_ranks, self._seat.rank
        if size == 1:
            return []
        if rank % size == 0:
            listener = listen(self._host)
            groups.gather(listener.getsockname()[1])
            return accept_followers(listener, size - 1)
        leader = rank - rank % size
        return [join_leader(self._seat.surveys[leader].host, groups.gather(0)[leader], rank % size - 1)]

    def _load_tokenizer(self) -> LLTokenizer | str:
        """A model whose tokenizer llguidance cannot read still serves everything but grammars."""
        checkpoint = self._checkpoint
        try:
            return load_tokenizer(checkpoint.folder, checkpoint.config.vocab_size, checkpoint.eos_token_ids)
        except RequestError as error:
            return str(error)

    def _transfer_format(self, whole: StateLayout) -> dict[str, str]:
        """Nothing in it depends on the group's layout, which the transfer adapts to."""
        settings = self._settings
        return {
            "engine": "native",
            "model": settings.location.model,
            "revision": str(settings.location.commit),
            "dtype": settings.dtype,
            "cache.dtype": "fp8" if settings.fp8.cache else "auto",
            "page_size": str(settings.limits.page_size),
            "draft model": str(settings.draft or (settings.limits.speculation.has_model and "mtp") or "none"),
            "state": str(whole.states),
        }
