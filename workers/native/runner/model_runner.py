"""Runs one rank's forward pass of a step, and passes intermediate tensors between PP stages."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.sequence import ScheduledBatch
from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.kernels.batch_invariance import batch_invariant_mode
from crossfeed.models.model import LoadedModel
from crossfeed.models.parallel.peer_wait import PEER_WAIT
from crossfeed.models.platform import Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.collectives import NO_PROCESS_GROUPS, ProcessGroups
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.cuda_graphs import GraphedForward, GraphPool
from crossfeed.workers.native.runner.draft_proposer import build_proposer
from crossfeed.workers.native.runner.inputs import InputBuilder
from crossfeed.workers.native.runner.sampler import compute_logprobs
from crossfeed.workers.native.runner.step import Step, build_step

Runner = TypeVar("Runner", bound="ModelRunner")
P = ParamSpec("P")
R = TypeVar("R")


def runs_kernels(method: Callable[Concatenate[Runner, P], R]) -> Callable[Concatenate[Runner, P], R]:
    """Runs a runner's method in inference mode, and for a deterministic model, in batch-invariant mode."""

    @functools.wraps(method)
    def in_modes(runner: Runner, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with torch.inference_mode(), batch_invariant_mode(runner.model.deterministic):
            return method(runner, *args, **kwargs)

    return in_modes


class Predictions(NamedTuple):
    logits: Tensor  # [sequences and drafts, vocabulary]
    prompt_logprobs: Tensor | None  # [scored rows, chosen | top logprobs | top ids], if any row is scored
    packed: Tensor  # the step's, as `InputBuilder.pack` gave it


class PPChannel:
    """Sends tensors between PP stages. Sending does not wait for the receiver, which may be several steps behind."""

    def __init__(self, group: dist.ProcessGroup, max_unsent: int) -> None:
        self._group = group
        self._max_unsent = max_unsent
        self._unsent: deque[tuple[dist.Work, Tensor]] = deque()

    def send(self, tensor: Tensor, to: int) -> None:
        """Starts sending a tensor, which must not be written again."""
        tensor = tensor.contiguous()
        work = dist.isend(tensor, group=self._group, group_dst=to)
        assert work is not None
        self._unsent.append((work, tensor))
        if len(self._unsent) > self._max_unsent:
            with PEER_WAIT:
                self._unsent.popleft()[0].wait()

    def receive(self, into: Tensor, sender: int) -> Tensor:
        """Receives into a tensor. On a GPU the stream waits, not the host."""
        with PEER_WAIT:
            dist.recv(into, group=self._group, group_src=sender)
        return into


class ModelRunner:
    """A follower's runner, and the base of the driver's.

    On a GPU no method waits for the device, so that the next step can be prepared meanwhile.
    """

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
        self._graph_pool = graph_pool = GraphPool()
        self._forward = GraphedForward(model.forward, self._inputs, graph_pool)
        self._proposer = model.drafter and build_proposer(
            model.drafter, limits, self._inputs, self._copier, graph_pool
        )
        # The head's logits may be float32. Rounding them only under PP would make the output depend on the layout.
        self._pp_logits_dtype = torch.float32 if model.deterministic else model.dtype
        self._pp = PPChannel(groups.pp, model.parallel.pp_size) if groups.pp else None
        self._pp_logits = (
            PPChannel(groups.pp_logits, 2 * model.parallel.pp_size) if groups.pp_logits else None
        )

    @runs_kernels
    def capture_graphs(self, buckets: Sequence[int], ranks: int) -> None:
        if not buckets:
            return
        intermediate = [] if self.model.parallel.is_first else [self._pp_buffer(max(buckets)).zero_()]
        self._forward.capture(buckets, ranks, self._copier.device, *intermediate)
        if self._proposer:
            self._proposer.capture_graphs(buckets, ranks, self.model.dtype)

    @property
    def prompt_capture_seconds(self) -> float:
        """The part of `capture_graphs` that went to the model's graphs with prompts."""
        by_bucket = self._forward.capture_seconds.items()
        return sum(seconds for bucket, seconds in by_bucket if bucket > self.limits.max_decode_tokens)

    def release_graphs(self) -> None:
        """Any later replay raises. Safe on any thread."""
        self._graph_pool.release()

    def describe(self, batch: ScheduledBatch, shape: StepShape) -> Step:
        return build_step(batch, shape, self.limits)

    @runs_kernels
    def forward(self, step: Step) -> Predictions | None:
        """Runs the rank's layers. Returns logits only on the last PP stage, and only if its replica has tokens."""
        self._inputs.map_pages(step.new_pages)
        self._copy_rings(step.restores)
        if not step.packed.shape[1]:
            for moe_forward in self.model.idle_moe_forwards:
                moe_forward(step.shape.num_tokens_across_dp)
            return None
        packed = self._inputs.pack(step)
        output = self._run_layers(step, packed)
        if self._proposer:
            self._proposer.set_target(packed, output)
        else:
            self._copy_rings(step.saves)
        if not self.model.parallel.is_last:
            assert self._pp is not None
            # A graph's output is overwritten by its next replay.
            self._pp.send(output.clone() if step.shape.bucket else output, self.model.parallel.pp_rank + 1)
            return None
        return self._predict(step, packed, output) if step.tokens else None

    @runs_kernels
    def follow(self, step: Step) -> None:
        """Runs a step on a follower. The driver does all the sampling, so that no other rank has to know a request."""
        predictions = self.forward(step)
        if predictions and self._pp_logits:
            self._pp_logits.send(predictions.logits.to(self._pp_logits_dtype), to=0)
            if predictions.prompt_logprobs is not None:
                self._pp_logits.send(predictions.prompt_logprobs, to=0)
        self._after_sampling(step)

    def dummy_run(self, batch: ScheduledBatch, shape: StepShape) -> None:
        """Runs a dummy batch, which every rank builds for itself, and waits for it."""
        self.follow(self.describe(batch, shape))
        self._copier.download().wait()

    def _run_layers(self, step: Step, packed: Tensor) -> Tensor:
        rows, intermediate = packed.shape[1], []
        if not self.model.parallel.is_first:
            assert self._pp is not None
            intermediate.append(self._pp.receive(self._pp_buffer(rows), self.model.parallel.pp_rank - 1))
        return self._forward(packed, step.chunks, step.shape, *intermediate)

    def _predict(self, step: Step, packed: Tensor, hidden: Tensor) -> Predictions:
        logprobs = self._prompt_logprobs(step, hidden) if step.scored else None
        if not step.chunks:
            return Predictions(self.model.logits(hidden[: step.tokens]), logprobs, packed)
        last_rows = [*range(step.decodes), *(span.offset + span.length - 1 for span in step.chunks)]
        logits = self.model.logits(hidden.index_select(0, self._copier.upload(last_rows)))
        return Predictions(logits, logprobs, packed)

    def _prompt_logprobs(self, step: Step, hidden: Tensor) -> Tensor:
        """Computes prompt logprobs in blocks, whose logits take no more memory than a full decode batch's."""
        logprobs = []
        for block in torch.split(self._copier.upload(step.scored), self.limits.max_running):
            logits = self.model.logits(hidden.index_select(0, block[:, 0].contiguous()))
            logprobs.append(compute_logprobs(logits, block[:, 1], step.top_count))
        return torch.cat(logprobs)

    def _after_sampling(self, step: Step) -> None:
        """Runs the draft model once the driver has sampled, and then saves snapshots, which include its state."""
        if step.tokens:
            self._broadcast_last_tokens()
        if self._proposer:
            self._proposer.run(step)
            self._copy_rings(step.saves)
            if step.tokens and step.shape.drafts:
                self._broadcast_last_tokens()  # ranks may round differently, but must verify the same drafts

    def _broadcast_last_tokens(self) -> None:
        """Gives every TP and CP rank the next step's input on its device, since steps overlap, except under PP."""
        parallel = self.model.parallel
        for group in (parallel.cp.group, parallel.tp.group):
            if group and parallel.pp_size == 1:
                with PEER_WAIT:
                    dist.broadcast(self._inputs.last_tokens.table, group=group, group_src=0)

    def _copy_rings(self, pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            self.pool.rings[target] = self.pool.rings[source]

    def _pp_buffer(self, rows: int) -> Tensor:
        return torch.empty(rows, self.model.intermediate_bytes, dtype=torch.uint8, device=self._copier.device)
