"""Builds a rank's part of a native replica, in the two stages between which the free memory is measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import TypeVar

from llguidance import LLTokenizer

from crossfeed.core.kv_cache.cpu_offload import NO_HOST_TIER, HostSize
from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.step_shape import graph_buckets
from crossfeed.models.model import LoadedModel
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.collectives import ALONE, ProcessGroups
from crossfeed.workers.native.dp_sync import DPSync
from crossfeed.workers.native.engine import NativeEngine
from crossfeed.workers.native.follower import Follower
from crossfeed.workers.native.kv.cpu_offload import HostMemory
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.model_runner import ModelRunner
from crossfeed.workers.native.runner.warm_up import precompile_kernels, warm_up
from crossfeed.workers.native.step_broadcast import FollowerChannels, LeaderChannel
from crossfeed.workers.transfer.puller import Puller

S = TypeVar("S", bound=ModelRunner)


@dataclass(frozen=True)
class EngineBuilder:
    """Every rank of a group calls the methods together."""

    model: LoadedModel
    platform: Platform
    limits: SchedulerLimits
    groups: ProcessGroups = ALONE
    experts: ExpertGroup = field(default_factory=ExpertGroup)
    crew: Sequence[Connection] = ()  # to the followers, or a follower's to its leader
    rank: int = 0
    host_tier: HostSize = NO_HOST_TIER

    @property
    def is_driver(self) -> bool:
        return self.model.parallel.is_driver

    def warm_up(self) -> None:
        """On a GPU, compiles the kernels. The allocator keeps the memory that the largest step took."""
        if self.platform.asynchronous:
            stage = self._stage(DriverRunner if self.is_driver else ModelRunner, pages=0, rings=1)
            precompile_kernels(stage, self.groups.replicas_in_step, self.groups.meet)
            warm_up(stage, self.groups.replicas_in_step, self.groups.meet)

    def build_engine(
        self,
        pages: int,
        transfer_format: Mapping[str, str],
        transfer_timeout: float = 10.0,
        tokenizer: LLTokenizer | str = "this engine was given no tokenizer for grammars",
    ) -> NativeEngine:
        runner = self._prepare(DriverRunner, pages)
        return NativeEngine(
            runner,
            self.experts,
            DPSync(self.groups.votes, self._buckets),
            FollowerChannels(self.crew),
            Puller(runner.pool, self.platform, self.rank),
            HostMemory(runner.pool, self.host_tier, self.platform),
            transfer_format=transfer_format,
            transfer_timeout=transfer_timeout,
            tokenizer=tokenizer,
            overlap=self.platform.asynchronous,
        )

    def build_follower(self, pages: int) -> Follower:
        stage = self._prepare(ModelRunner, pages)
        puller = Puller(stage.pool, self.platform, self.rank)
        host_memory = HostMemory(stage.pool, self.host_tier, self.platform)
        return Follower(stage, self.experts, puller, host_memory, LeaderChannel(self.crew[0], puller.source))

    @property
    def _buckets(self) -> tuple[int, ...]:
        graphs = self.platform.asynchronous and self.experts.allows_graphs
        return graph_buckets(self.limits.max_decode_tokens) if graphs else ()

    def _prepare(self, kind: type[S], pages: int) -> S:
        stage = self._stage(kind, pages, self.limits.rings)
        if self.platform.asynchronous:
            # Again, since a kernel may be specialised on the pool's size.
            warm_up(stage, self.groups.replicas_in_step, self.groups.meet)
            stage.capture_graphs(self._buckets, self.groups.replicas_in_step)
        return stage

    def _stage(self, kind: type[S], pages: int, rings: int) -> S:
        layout = StateLayout(self.model.states, self.limits.page_size)
        pool = StatePool(layout, pages, self.platform.device, rings)
        return kind(self.model, pool, self.limits, self.platform, self.groups)
