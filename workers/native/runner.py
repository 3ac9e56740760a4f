"""Queues a step's work on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossfeed.core.scheduler import SchedulerLimits
from crossfeed.core.sequence import Plan
from crossfeed.core.step_shape import StepShape
from crossfeed.models.model import Model
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.copies import Copier
from crossfeed.workers.native.graphs import DecodeGraphs
from crossfeed.workers.native.inputs import Inputs, chunk_spans
from crossfeed.workers.native.sampler import Sampled, Sampler


class Runner:
    def __init__(self, model: Model, pool: StatePool, limits: SchedulerLimits, platform: Platform) -> None:
        self.model = model
        self.pool = pool
        self.limits = limits
        self._copier = Copier(platform)
        self._inputs = Inputs(pool, limits, self._copier)
        self._sampler = Sampler(limits.max_running + 1, model.vocab_size, self._copier)
        self._graphs = DecodeGraphs()

    @torch.inference_mode()
    def capture_graphs(self, buckets: Sequence[int], ranks: int) -> None:
        def forward(packed: Tensor) -> Tensor:
            group_tokens = (packed.shape[1],) * ranks
            return self.model.network.hidden_states(self._inputs.batch(packed, (), group_tokens))

        self._graphs.capture(forward, [self._inputs.pack(Plan(), bucket) for bucket in buckets])

    @torch.inference_mode()
    def launch(self, plan: Plan, shape: StepShape) -> Sampled:
        """On a GPU this returns without waiting for anything, so that the next step can be prepared."""
        self._inputs.map_pages(plan)
        for sequence, _, ring in plan.restores:
            self.pool.rings[sequence.slot] = self.pool.rings[ring]
        if shape.bucket is not None:
            hidden = self._graphs.replay(self._inputs.pack(plan, shape.bucket))[: plan.tokens]
        elif plan.tokens:
            hidden = self._forward(plan, shape)
        else:
            for serve_experts in self.model.expert_services:
                serve_experts(shape.group_tokens)
        for sequence, _, ring in plan.saves:
            self.pool.rings[ring] = self.pool.rings[sequence.slot]
        if not plan.tokens:
            return self._sampler.skip()
        return self._sampler.sample(self.model.network.logits(hidden), plan.work, self._inputs.last_tokens)

    def _forward(self, plan: Plan, shape: StepShape) -> Tensor:
        """[len(plan.work), hidden]: the state of each sequence's last token."""
        chunks = chunk_spans(plan)
        batch = self._inputs.batch(self._inputs.pack(plan, plan.tokens), chunks, shape.group_tokens)
        last_rows = [*range(len(plan.decodes)), *(span.offset + span.length - 1 for span in chunks)]
        return self.model.network.hidden_states(batch).index_select(0, self._copier.upload(last_rows))
