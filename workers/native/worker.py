"""The native engine's worker: loads the model, warms up, allocates the KV cache and builds the engine."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from crossfeed.core.eplb import ExpertLoadCounts
from crossfeed.core.kv_cache.cpu_offload import NO_HOST_TIER, HostSize
from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.model_options import NO_FP8, ExpertOptions, Fp8Options
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.step_shape import graph_buckets, max_bucket
from crossfeed.models.checkpoint import Checkpoint, Location
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.models.parallel.parallel_state import ParallelState
from crossfeed.models.platform import PLATFORMS
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.collectives import NO_PROCESS_GROUPS, join_group, listen, select_interface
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
    hang_up,
)
from crossfeed.workers.native.weights.flat_model import Communicators
from crossfeed.workers.native.weights.rank_weights import RankWeights, WeightOptions
from crossfeed.workers.phase_timer import PhaseTimer
from crossfeed.workers.step_meter import StepMeter
from crossfeed.workers.transfer.puller import Puller
from crossfeed.workers.transfer.reader import Reader
from crossfeed.workers.worker import EngineInfo, RankConfig, WorkerSettings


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
    # For `fp8_dispatch: auto`, since a config may not list a layer that is stored in 16 bits.
    fp8_dispatch_needs_w8a8: bool = False

    @property
    def environment(self) -> Mapping[str, str]:
        return PLATFORMS[self.platform].process_environment

    def build(self, host: str) -> "NativeWorker":
        return NativeWorker(self, host)


class _Cache(NamedTuple):
    """A rank's KV memory, and what moves it. It outlives engines and process groups."""

    pool: StatePool
    puller: Puller
    host_memory: HostMemory


class NativeWorker:
    def __init__(self, settings: NativeSettings, host: str) -> None:
        select_interface(host)
        self._host, self.platform = host, PLATFORMS[settings.platform]
        self._settings = settings
        self._own_weights: RankWeights | None = None
        self._experts = ExpertGroup()
        self._runner: ModelRunner | None = None
        self._cache: _Cache | None = None
        self._loop: NativeEngine | Follower | None = None
        self._digests: list[bytes] | None = None  # of the weights, where an aborted step could damage them
        self._timer = PhaseTimer()

    def device_identity(self) -> str:
        self.platform.check_available()
        return self.platform.device_identity()

    def pull_weights(self, config: RankConfig, offer: bytes) -> None:
        self._configure(config)
        with self._timer.phase("weights"):
            self._weights.pull(offer, self._settings.transfer_timeout)

    def load(self, config: RankConfig) -> None:
        settings, layout, coords = self._settings, config.layout, config.layout.coords(config.rank)
        self._configure(config)
        if not self._weights.are_in_memory:
            with self._timer.phase("weights"):
                self._open_checkpoint()
        self._groups = groups = join_group(config, self.platform, self._checkpoint.has_experts)
        self._numerics = (
            agree_on_numerics(groups, self.platform, layout, settings.fp8) if settings.deterministic else {}
        )
        self._connections = self._connect_replica_ranks()
        experts = settings.experts
        if settings.fp8_dispatch_needs_w8a8 and not self._weights.all_experts_are_w8a8:
            experts = experts._replace(fp8_dispatch=False)
        self._experts = ExpertGroup.join(
            experts,
            groups.ep,
            self.platform,
            config=self._checkpoint.config,
            dtype=settings.dtype,
            max_tokens=layout.dispatched(settings.limits.max_step_tokens),
            max_decodes=layout.dispatched(settings.limits.max_decode_tokens),
            max_bucket=layout.dispatched(self._max_bucket(settings.limits)),
            deterministic=settings.deterministic,
        )
        parallel = ParallelState.at(layout, coords, groups.tp, groups.cp)
        with self._timer.phase("weights"):
            model = self._weights.build_model(Communicators(self._experts.all_to_all, parallel))
            self.platform.empty_cache()  # of the load's temporaries, or of an earlier engine's graphs
            self.platform.return_freed_host_memory()
        self._limits = replace(settings.limits, pp_size=layout.pp_size)
        with self._timer.phase("warm-up"):
            self.model = self._experts.attach(model)
            if self.platform.asynchronous:
                # The profile run: the allocator keeps the largest step's memory, so it is not counted as free.
                runner = self._build_runner(self._limits, self._allocate_pool(pages=0, rings=1))
                precompile_kernels(runner, groups.dp_size, groups.barrier)
                warm_up(runner, groups.dp_size, groups.barrier)

    def start(self, pages: int | None) -> tuple[EngineInfo, Engine | None]:
        assert pages is not None
        limits, groups = self._limits, self._groups
        limits = replace(limits, max_context=min(limits.max_context, pages * limits.page_size))
        whole = StateLayout(self._checkpoint.outline_replica(self._settings.dtype).states, limits.page_size)
        transfer_format = self._transfer_format(whole)
        buckets = self._capturable(graph_buckets(limits.max_decode_tokens, self._max_bucket(limits)))
        limits = replace(limits, max_graph_tokens=max(buckets, default=0))
        if (runner := self._runner) is None:
            pool = self._cache.pool if self._cache else self._allocate_pool(pages, limits.rings)
            runner = self._runner = self._build_runner(limits, pool)
            if self.platform.asynchronous:
                self._warm_up_and_capture(runner, buckets)
        # RCCL is left out, since the order of an abort follows NCCL's.
        is_abortable = self._experts.is_abortable and self.platform.vendor != "amd"
        if is_abortable and self.platform.asynchronous and groups.world:
            with self._timer.phase("weights"):
                self._digests = self._weights.digests()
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
            moe_backend=self._weights.moe_backend.description,
            warning=self._experts.warning,
            max_graph_tokens=limits.max_graph_tokens if self.platform.asynchronous else None,
            is_abortable=is_abortable,
            phase_seconds=self._timer.take(),
            extra_decode_tokens=limits.max_decode_tokens - limits.max_running,
        )
        _, puller, host_memory = self._cache = self._cache or _Cache(
            runner.pool,
            Puller(runner.pool, self.platform, self._config.rank),
            HostMemory(runner.pool, self._settings.host_tier, self.platform),
        )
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
            tokenizer=self._weights.tokenizer,
            overlap=self.platform.asynchronous,
        )
        return info, self._loop

    def connect(self, peer_addresses: Sequence[str]) -> None:
        assert isinstance(self._loop, NativeEngine)
        self._loop.connect(peer_addresses)

    def follow(self) -> None:
        assert isinstance(self._loop, Follower)
        self._loop.run()

    def wait_until_idle(self, seconds: float) -> None:
        assert isinstance(self._loop, NativeEngine)
        if not self._loop.wait_until_idle(seconds):
            raise TimeoutError(f"its engine was still busy after {seconds:g} s")

    def stop_engine(self) -> None:
        if isinstance(self._loop, NativeEngine):  # a follower stops when its driver hangs up
            self._loop.interrupt()
        if self._cache:  # an abort may follow, whose kernels could write to pages that a peer is reading
            self._cache.puller.guards.clear_all()

    def update_weights(self, settings: WorkerSettings) -> None:
        assert isinstance(settings, NativeSettings)
        self._release_engine()
        self._settings = settings
        with self._timer.phase("weights"):
            self._open_checkpoint()
            self._weights.overwrite(Communicators(self._experts.all_to_all, self.model.parallel))
        self._experts.restart(self.model)
        self._connections = self._connect_replica_ranks()
        self.platform.return_freed_host_memory()

    def abort(self) -> None:
        assert self._runner is not None
        hang_up(self._connections, socket.SHUT_RDWR)
        self._groups.abort(self._runner.release_graphs)

    def leave_group(self) -> None:
        self._release_engine()
        self._groups.destroy()
        self._groups, self._experts = NO_PROCESS_GROUPS, ExpertGroup()
        self._runner = self._loop = None
        del self.model
        assert self._cache is not None
        self._cache.pool.clear_scratch_page()
        if self._settings.experts.rebalance_every is not None:
            self._own_weights = None  # the lost rank may have held the only copy of a moved expert
        elif self._digests is not None and self._weights.digests() != self._digests:
            # The kernels after an aborted collective take their indices from undefined memory.
            raise RuntimeError("the aborted step has overwritten some of its weights")

    def loaded_bytes(self) -> int:
        return self._own_weights.loaded_bytes if self._own_weights else 0

    def offer_weights(self) -> bytes:
        return self._weights.offer()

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
        assert self._cache is not None
        return self._cache.puller.reader

    @property
    def _weights(self) -> RankWeights:
        assert self._own_weights is not None
        return self._own_weights

    @property
    def _checkpoint(self) -> Checkpoint:
        return self._weights.checkpoint

    def _configure(self, config: RankConfig) -> None:
        torch.set_num_threads(config.threads)
        self._config, settings = config, self._settings
        place = config.layout, config.layout.coords(config.rank)
        options = WeightOptions(
            settings.dtype,
            settings.fp8,
            settings.limits.speculation,
            settings.experts,
            *place,
            settings.deterministic,
        )
        self._own_weights = self._own_weights or RankWeights(options, self.platform)

    def _open_checkpoint(self) -> None:
        self._weights.open(self._settings.location, self._settings.draft)
        if self._config.rank == 0:
            self._checkpoint.verify()  # the controller may have no weights on its own disk

    def _release_engine(self) -> None:
        """Ends all that a stopped engine has under way, since the next one takes every page to be free."""
        hang_up(self._connections, socket.SHUT_WR)
        assert self._cache is not None
        self._cache.puller.guards.clear_all()
        self._cache.host_memory.wait_until_idle()
        if not self.reader.wait_until_idle(seconds := self._settings.transfer_timeout):
            raise TimeoutError(f"a KV read was still writing to its cache after {seconds:g} s")

    def _warm_up_and_capture(self, runner: ModelRunner, buckets: Sequence[int]) -> None:
        # On AMD, Triton specialises a kernel on whether the pool exceeds 2 GiB.
        if self.platform.vendor == "amd":
            with self._timer.phase("warm-up"):
                warm_up(runner, self._groups.dp_size, self._groups.barrier)
        with self._timer.phase("graph capture"):
            runner.capture_graphs(buckets, self._groups.dp_size)
        self._timer.seconds["graph capture"] -= runner.prompt_capture_seconds
        self._timer.seconds["graph capture with prompts"] += runner.prompt_capture_seconds

    def _max_bucket(self, limits: SchedulerLimits) -> int:
        return max_bucket(limits, self._checkpoint.config.hidden_size, self._config.layout)

    def _capturable(self, buckets: Sequence[int]) -> tuple[int, ...]:
        """The batch sizes at which no all-to-all waits for the device."""
        limit = self._experts.max_graph_tokens if self.platform.asynchronous else 0
        return tuple(size for size in buckets if self._config.layout.dispatched(size) <= limit)

    def _allocate_pool(self, pages: int, rings: int) -> StatePool:
        layout = StateLayout(self.model.states, self._limits.page_size)
        return StatePool(layout, pages, self.platform.device, rings)

    def _build_runner(self, limits: SchedulerLimits, pool: StatePool) -> ModelRunner:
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
