"""Queues one rank's share of a step on its device."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.sequence import ScheduledBatch
from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.model import LoadedModel
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.collectives import NO_PROCESS_GROUPS, ProcessGroups
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.cuda_graphs import DecodeGraphs
from crossfeed.workers.native.runner.draft_proposer import DraftProposer
from crossfeed.workers.native.runner.inputs import InputBuilder
from crossfeed.workers.native.runner.sampler import score_tokens
from crossfeed.workers.native.runner.step import Step, describe


class Predictions(NamedTuple):
    logits: Tensor  # [sequences and drafts, vocabulary]
    scores: Tensor | None  # [scored rows, chosen | top logprobs | top ids], if any row is scored
    packed: Tensor  # the step's, as `InputBuilder.pack` gave it


class PPChannel:
    """Sending does not wait for the receiver, which may be several steps behind."""

    def __init__(self, group: dist.ProcessGroup, max_unsent: int) -> None:
        self._group = group
        self._max_unsent = max_unsent
        self._unsent: deque[tuple[dist.Work, Tensor]] = deque()

    def send(self, tensor: Tensor, to: int) -> None:
        """The tensor must not be written again."""
        tensor = tensor.contiguous()
        work = dist.isend(tensor, group=self._group, group_dst=to)
        assert work is not None
        self._unsent.append((work, tensor))
        if len(self._unsent) > self._max_unsent:
            self._unsent.popleft()[0].wait()

    def receive(self, into: Tensor, sender: int) -> Tensor:
        """On a GPU it is the stream that waits, not the host."""
        dist.recv(into, group=self._group, group_src=sender)
        return into


class ModelRunner:
    """By itself, a follower. On a GPU no method waits for the device, so that the next step can be prepared."""

    def __init__(
        self,
        model: LoadedModel,
        pool: StatePool,
        limits: SchedulerLimits,
        platform: Platform,
        groups: ProcessGroups = NO_PROCESS_GROUPS,
    ) -> None:
        self.model = model
        self.pool = pool
        self.limits = limits
        self._copier = Copier(platform)
        self._inputs = InputBuilder(pool, limits, self._copier)
        self._graphs = DecodeGraphs()
        self._drafting = model.drafter and DraftProposer(
            model.drafter, self._inputs, self._copier, DecodeGraphs()
        )
        self._onward = PPChannel(groups.pp, model.parallel.pp_size) if groups.pp else None
        self._back = PPChannel(groups.pp_logits, 2 * model.parallel.pp_size) if groups.pp_logits else None

    @torch.inference_mode()
    def capture_graphs(self, buckets: Sequence[int], ranks: int) -> None:
        def forward(packed: Tensor, *carried: Tensor) -> Tensor:
            num_tokens_across_dp = (packed.shape[1],) * ranks
            return self.model.forward(self._inputs.batch(packed, (), num_tokens_across_dp), *carried)

        def example(bucket: int) -> list[Tensor]:
            packed = self._copier.upload(self.describe(ScheduledBatch(), StepShape((), bucket)).packed)
            return [packed] if self.model.parallel.is_first else [packed, self._carrier(bucket).zero_()]

        self._graphs.capture(forward, map(example, buckets))
        if self._drafting:
            self._drafting.capture_graphs([example(bucket)[0] for bucket in buckets], ranks, self.model.dtype)

    def describe(self, plan: ScheduledBatch, shape: StepShape) -> Step:
        return describe(plan, shape, self.limits)

    @torch.inference_mode()
    def forward(self, step: Step) -> Predictions | None:
        """Only the last stage predicts, and only if its replica has tokens."""
        self._inputs.map_pages(step.new_pages)
        self._copy_rings(step.restores)
        if not step.packed.shape[1]:
            for serve_experts in self.model.idle_moe_forwards:
                serve_experts(step.shape.num_tokens_across_dp)
            return None
        packed = self._inputs.pack(step)
        output = self._run_layers(step, packed)
        if self._drafting:
            self._drafting.keep(packed, output)
        else:
            self._copy_rings(step.saves)
        if not self.model.parallel.is_last:
            assert self._onward is not None
            # A graph's output is overwritten by its next replay.
            self._onward.send(
                output.clone() if step.shape.bucket else output, self.model.parallel.pp_rank + 1
            )
            return None
        return self._predict(step, packed, output) if step.tokens else None

    @torch.inference_mode()
    def follow(self, step: Step) -> None:
        """The first rank does all the sampling, so that no other has to know a request."""
        predictions = self.forward(step)
        if predictions and self._back:
            self._back.send(predictions.logits.to(self.model.dtype), to=0)
            if predictions.scores is not None:
                self._back.send(predictions.scores, to=0)
        self._follow_up(step)

    def dummy_run(self, plan: ScheduledBatch, shape: StepShape) -> None:
        """Runs a step that every rank has made up for itself."""
        self.follow(self.describe(plan, shape))
        self._copier.download().wait()

    def _run_layers(self, step: Step, packed: Tensor) -> Tensor:
        rows, carried = packed.shape[1], []
        if not self.model.parallel.is_first:
            assert self._onward is not None
            carried.append(self._onward.receive(self._carrier(rows), self.model.parallel.pp_rank - 1))
        if step.shape.bucket:
            return self._graphs.replay(packed, *carried)
        return self.model.forward(
            self._inputs.batch(packed, step.chunks, step.shape.num_tokens_across_dp), *carried
        )

    def _predict(self, step: Step, packed: Tensor, hidden: Tensor) -> Predictions:
        scores = self._score_prompts(step, hidden) if step.scored else None
        if step.shape.bucket:
            return Predictions(self.model.logits(hidden[: step.tokens]), scores, packed)
        last_rows = [*range(step.decodes), *(span.offset + span.length - 1 for span in step.chunks)]
        logits = self.model.logits(hidden.index_select(0, self._copier.upload(last_rows)))
        return Predictions(logits, scores, packed)

    def _score_prompts(self, step: Step, hidden: Tensor) -> Tensor:
        """In blocks, whose logits take no more memory than those of a full batch of answers."""
        scores = []
        for block in torch.split(self._copier.upload(step.scored), self.limits.max_running):
            logits = self.model.logits(hidden.index_select(0, block[:, 0].contiguous()))
            scores.append(score_tokens(logits, block[:, 1], step.top_count))
        return torch.cat(scores)

    def _follow_up(self, step: Step) -> None:
        """Once the first rank has sampled. A draft model's state is part of what a snapshot keeps."""
        if step.tokens:
            self._share_outcomes()
        if self._drafting:
            self._drafting.run(step)
            self._copy_rings(step.saves)
            if step.tokens and step.shape.drafts:
                self._share_outcomes()  # ranks that round differently must still verify the same drafts

    def _share_outcomes(self) -> None:
        """With overlapped steps, each rank takes its next input from its own device. A pipeline has none."""
        part = self.model.parallel
        for group in (part.cp.group, part.tp.group):
            if group and part.pp_size == 1:
                dist.broadcast(self._inputs.outcomes.table, group=group, group_src=0)

    def _copy_rings(self, pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            self.pool.rings[target] = self.pool.rings[source]

    def _carrier(self, rows: int) -> Tensor:
        return torch.empty(rows, self.model.intermediate_bytes, dtype=torch.uint8, device=self._copier.device)
