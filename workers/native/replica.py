"""Builds a native engine, in the two stages between which the free memory is measured."""

from collections.abc import Mapping
from typing import NamedTuple

import torch.distributed as dist

from crossfeed.core.scheduler import SchedulerLimits
from crossfeed.core.state import StateLayout
from crossfeed.core.step_shape import graph_buckets
from crossfeed.models.model import Model
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.engine import NativeEngine
from crossfeed.workers.native.lockstep import Lockstep
from crossfeed.workers.native.runner import Runner
from crossfeed.workers.native.warm_up import warm_up
from crossfeed.workers.transfer.agent import Agent
from crossfeed.workers.transfer.reader import Reader


class Replica(NamedTuple):
    model: Model
    platform: Platform
    limits: SchedulerLimits
    votes: dist.ProcessGroup | None  # None if it steps alone

    @property
    def ranks(self) -> int:
        return self.votes.size() if self.votes else 1

    def warm_up(self) -> None:
        """On a GPU, compiles the kernels. The allocator keeps the memory that the largest step took."""
        if self.platform.asynchronous:
            warm_up(self._runner(pages=0, rings=1), self.ranks)

    def build_engine(self, pages: int, weights: Mapping[str, str]) -> tuple[NativeEngine, Lockstep]:
        """`weights` identifies the checkpoint: state is exchanged only with a replica that has the same."""
        runner = self._runner(pages, self.limits.rings)
        buckets: tuple[int, ...] = ()
        if self.platform.asynchronous:
            buckets = graph_buckets(self.limits.max_running)
            warm_up(runner, self.ranks)  # a kernel may be specialised on the pool's size
            runner.capture_graphs(buckets, self.ranks)
        layout = runner.pool.layout
        page_format = {**weights, "page_size": str(layout.page_size), "state": str(layout.states)}
        reader = Reader(Agent(runner.pool, self.platform, page_format))
        lockstep = Lockstep(self.votes, buckets)
        return NativeEngine(runner, lockstep, reader, overlap=self.platform.asynchronous), lockstep

    def _runner(self, pages: int, rings: int) -> Runner:
        layout = StateLayout(self.model.states, self.limits.page_size)
        pool = StatePool(layout, pages, self.platform.device, rings)
        return Runner(self.model, pool, self.limits, self.platform)
