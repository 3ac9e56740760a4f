"""The native engine's worker: loads the model, warms up, allocates the KV cache and builds the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection

import torch
from llguidance import LLTokenizer

from crossfeed.core.eplb import ExpertLoadCounts
from crossfeed.core.errors import RequestError
from crossfeed.core.kv_cache.cpu_offload import NO_HOST_TIER, HostSize
from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.model_options import NO_FP8, ExpertOptions, Fp8Options
from crossfeed.core.protocol.grammar import load_tokenizer
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.step_shape import graph_buckets, max_bucket
from crossfeed.models.builder import Declarations
from crossfeed.models.checkpoint import Checkpoint, Location, fetch_weights
from crossfeed.models.kernels.moe_backend import choose_moe_backend
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.models.parallel.parallel_state import ParallelState
from crossfeed.models.platform import PLATFORMS
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.collectives import join_group, listen, select_interface
from crossfeed.workers.dp_sync import DPSync
from crossfeed.workers.engine import Engine
from crossfeed.workers.native.engine import NativeEngine
from crossfeed.workers.native.kv.cpu_offload import HostMemory
from crossfeed.workers.native.numerics import agree_on_numerics
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.model_runner import ModelRunner
from crossfeed.workers.native.runner.warm_up import precompile_kernels, warm_up
from crossfeed.workers.native.step_broadcast import (
    Follower,
    FollowerChannels,
    accept_followers,
    connect_to_driver,
)
from crossfeed.workers.step_meter import StepMeter
from crossfeed.workers.transfer.puller import Puller
from crossfeed.workers.transfer.reader import Reader
from crossfeed.workers.worker import EngineInfo, RankConfig


@dataclass(frozen=True)
class NativeSettings:
    """The native engine's settings, with every `auto` resolved."""

    location: Location
    platform: str
    dtype: str
    limits: SchedulerLimits
    experts: ExpertOptions = field(default_factory=ExpertOptions)
    transfer_timeout: float = 10.0  # seconds without progress
    fp8: Fp8Options = NO_FP8
    draft: Location | None = None  # of `speculation.model`
    host_tier: HostSize = NO_HOST_TIER
    deterministic: bool = False

    @property
    def environment(self) -> Mapping[str, str]:
        return PLATFORMS[self.platform].process_environment

    def build(self, host: str) -> "NativeWorker":
        return NativeWorker(self, host)


class NativeWorker:
    def __init__(self, settings: NativeSettings, host: str) -> None:
        select_interface(host)
        self._host, self.platform = host, PLATFORMS[settings.platform]
        self._settings = settings
        self._declared = Declarations()
        self._experts = ExpertGroup()
        self._loop: NativeEngine | Follower | None = None

    def device_identity(self) -> str:
        self.platform.check_available()
        return self.platform.device_identity()

    def load(self, config: RankConfig) -> None:
        torch.set_num_threads(config.threads)
        settings, layout, coords = self._settings, config.layout, config.layout.coords(config.rank)
        self._config = config
        self._checkpoint = Checkpoint(
            fetch_weights(settings.location),
            settings.fp8,
            settings.limits.speculation,
            settings.draft and fetch_weights(settings.draft),
            settings.deterministic,
        )
        self._moe_backend = choose_moe_backend(
            settings.fp8.moe_backend, self.platform.device, settings.dtype, self._checkpoint.has_w8a8_experts
        )
        self._checkpoint.fp8 = settings.fp8._replace(moe_backend=self._moe_backend.name)
        if config.rank == 0:
            self._checkpoint.verify()  # the controller may have no weights on its own disk
        self._groups = groups = join_group(config, self.platform, self._checkpoint.has_experts)
        self._numerics = (
            agree_on_numerics(groups, self.platform, layout, settings.fp8) if settings.deterministic else {}
        )
        self._connections = self._connect_replica_ranks()
        self._experts = ExpertGroup.join(
            settings.experts,
            groups.ep,
            self.platform,
            config=self._checkpoint.config,
            dtype=settings.dtype,
            max_tokens=layout.dispatched(settings.limits.max_step_tokens),
            max_decodes=layout.dispatched(settings.limits.max_decode_tokens),
            max_bucket=layout.dispatched(self._max_bucket(settings.limits)),
        )
        model = self._checkpoint.load(
            settings.dtype,
            self.platform.device,
            self._experts.all_to_all,
            self._declared,
            ParallelState.at(layout, coords, groups.tp, groups.cp),
            settings.experts,
        )
        self.model = self._experts.attach(model)
        self._tokenizer = self._load_tokenizer() if coords.is_driver else ""
        self.platform.return_freed_host_memory()
        self._limits = replace(settings.limits, pp_size=layout.pp_size)
        if self.platform.asynchronous:
            # The profile run: the allocator keeps the largest step's memory, so it is not counted as free.
            runner = self._build_runner(self._limits, pages=0, rings=1)
            precompile_kernels(runner, groups.dp_size, groups.barrier)
            warm_up(runner, groups.dp_size, groups.barrier)

    def start(self, pages: int | None) -> tuple[EngineInfo, Engine | None]:
        assert pages is not None
        limits, groups = self._limits, self._groups
        limits = replace(limits, max_context=min(limits.max_context, pages * limits.page_size))
        whole = StateLayout(self._checkpoint.whole_states(self._settings.dtype), limits.page_size)
        transfer_format = self._transfer_format(whole)
        buckets = self._capturable(graph_buckets(limits.max_decode_tokens, self._max_bucket(limits)))
        info = EngineInfo(
            limits.max_context,
            limits.page_size,
            limits.max_running,
            transfer_format,
            self._experts.description,
            limits.max_step_tokens,
            whole.page_bytes / limits.page_size,
            lookahead=limits.speculation.lookahead,
            supports_peer_fetch=True,
            moe_backend=self._moe_backend.description,
            warning=self._experts.warning,
            max_graph_tokens=max(buckets, default=0) if self.platform.asynchronous else None,
        )
        runner = self._build_runner(limits, pages, limits.rings)
        if self.platform.asynchronous:
            # Again, since a kernel may be specialised on the pool's size.
            warm_up(runner, groups.dp_size, groups.barrier)
            runner.capture_graphs(buckets, groups.dp_size)
        puller = Puller(runner.pool, self.platform, self._config.rank)
        host_memory = HostMemory(runner.pool, self._settings.host_tier, self.platform)
        if not isinstance(runner, DriverRunner):
            self._loop = Follower(runner, self._experts, puller, host_memory, self._connections[0])
            return info, None
        self._loop = NativeEngine(
            runner,
            self._experts,
            DPSync(groups.dp, buckets),
            FollowerChannels(self._connections),
            puller,
            host_memory,
            transfer_format=transfer_format,
            transfer_timeout=self._settings.transfer_timeout,
            tokenizer=self._tokenizer,
            overlap=self.platform.asynchronous,
        )
        return info, self._loop

    def connect(self, peer_addresses: Sequence[str]) -> None:
        assert isinstance(self._loop, NativeEngine)
        self._loop.connect(peer_addresses)

    def follow(self) -> None:
        assert isinstance(self._loop, Follower)
        self._loop.run()

    def loaded_bytes(self) -> int:
        return self._declared.weight_bytes

    def heartbeat(self) -> Heartbeat:
        return self._loop.heartbeat() if self._loop else Heartbeat()

    def take_expert_load(self) -> ExpertLoadCounts | None:
        return self._experts.take_load()

    @property
    def meter(self) -> StepMeter:
        assert self._loop is not None
        return self._loop.meter

    @property
    def reader(self) -> Reader:
        assert self._loop is not None
        return self._loop.puller.reader

    def _max_bucket(self, limits: SchedulerLimits) -> int:
        return max_bucket(limits, self._checkpoint.config.hidden_size, self._config.layout)

    def _capturable(self, buckets: Sequence[int]) -> tuple[int, ...]:
        """The batch sizes at which no all-to-all waits for the device."""
        limit = self._experts.max_graph_tokens if self.platform.asynchronous else 0
        return tuple(size for size in buckets if self._config.layout.dispatched(size) <= limit)

    def _build_runner(self, limits: SchedulerLimits, pages: int, rings: int) -> ModelRunner:
        pool = StatePool(StateLayout(self.model.states, limits.page_size), pages, self.platform.device, rings)
        kind = DriverRunner if self.model.parallel.is_driver else ModelRunner
        return kind(self.model, pool, limits, self.platform, self._groups)

    def _connect_replica_ranks(self) -> list[Connection]:
        """Returns a driver's connections to its followers, or a follower's one connection to its driver."""
        size, rank = self._config.layout.replica_ranks, self._config.rank
        if size == 1:
            return []
        if rank % size == 0:
            listener = listen(self._host)
            self._groups.all_gather(listener.getsockname()[1])
            return accept_followers(listener, size - 1)
        driver = rank - rank % size
        port = self._groups.all_gather(0)[driver]
        return [connect_to_driver(self._config.devices[driver].host, port, rank % size - 1)]

    def _load_tokenizer(self) -> LLTokenizer | str:
        """Returns llguidance's tokenizer, or why there is none. The model then serves everything but grammars."""
        checkpoint = self._checkpoint
        try:
            return load_tokenizer(checkpoint.folder, checkpoint.config.vocab_size, checkpoint.eos_token_ids)
        except RequestError as error:
            return str(error)

    def _transfer_format(self, whole: StateLayout) -> dict[str, str]:
        """What must be equal on both sides of a KV transfer. The transfer reshards for any parallel layout."""
        settings, speculation = self._settings, self._settings.limits.speculation
        return {
            "engine": "native",
            "model": settings.location.model,
            "revision": str(settings.location.commit),
            "dtype": settings.dtype,
            "cache.dtype": "fp8" if settings.fp8.cache else "auto",
            "page_size": str(settings.limits.page_size),
            "draft model": str(settings.draft or (speculation.method if speculation.has_model else "none")),
            "state": str(whole.states),
            **self._numerics,
        }
