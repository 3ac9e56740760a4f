"""Runs a draft model after each step's sampling, and leaves its drafts on the device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.sampling import sample_tokens
from crossfeed.models.model import BlockDrafting, Drafter
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.cuda_graphs import GraphedForward, GraphPool
from crossfeed.workers.native.runner.inputs import InputBuilder
from crossfeed.workers.native.runner.step import ON_DEVICE, Step


class DraftProposer(ABC):
    """Every rank of a group runs as many passes, since a draft layer may have experts. No pass blocks the host."""

    def __init__(self, drafter: Drafter, inputs: InputBuilder, copier: Copier, pool: GraphPool) -> None:
        self._drafter = drafter
        self._inputs = inputs
        self._upload = copier.upload
        self._device = copier.device
        self._forward = GraphedForward(drafter.network.hidden_states, inputs, pool)
        self._target: tuple[Tensor, Tensor] | None = None

    @abstractmethod
    def capture_graphs(self, buckets: Sequence[int], ranks: int, dtype: torch.dtype) -> None: ...

    def set_target(self, packed: Tensor, output: Tensor) -> None:
        """Keeps the target model's input and output, for a step in which this replica has rows."""
        self._target = packed, output

    def run(self, step: Step) -> None:
        """Runs the draft passes, after the step's sampling and before the next step's forward pass."""
        target, self._target = self._target, None
        if target is None:
            self._run_idle(step.shape)
        else:
            self._propose(step, *target)

    @abstractmethod
    def _propose(self, step: Step, packed: Tensor, output: Tensor) -> None: ...

    @abstractmethod
    def _run_idle(self, shape: StepShape) -> None: ...

    def _last_accepted(self, rows: Tensor, verifies: Tensor, slots: Tensor) -> Tensor:
        """Each sequence's last accepted row, given its last row."""
        return rows - self._inputs.last_tokens.rejected[slots[rows]] * verifies

    def _sampling_params(self, inputs: np.ndarray) -> tuple[Tensor, Tensor]:
        """Temperatures and seeds. With the target's own noise, equal distributions give equal tokens."""
        temperatures = self._upload(inputs["temperature"].copy(), np.float32)
        return temperatures, self._upload(inputs["seed"].copy(), np.int64)

    def _idle_forward(self, shape: StepShape) -> None:
        """Runs only the MoE layers, for the other DP ranks' tokens."""
        for moe_forward in self._drafter.idle_moe_forwards:
            moe_forward(shape.num_tokens_across_dp)


class AutoregressiveProposer(DraftProposer):
    """MTP and EAGLE-3, whose entry at a position is made from the target's hidden state there and the next token.

    The first pass takes all of the step's rows, each with the next row's token. Each later pass adds one draft.
    """

    def capture_graphs(self, buckets: Sequence[int], ranks: int, dtype: torch.dtype) -> None:
        states = torch.zeros(
            max(buckets), *self._drafter.network.residual_shape, dtype=dtype, device=self._device
        )
        self._forward.capture(buckets, ranks, self._device, states)

    def _run_idle(self, shape: StepShape) -> None:
        self._idle_forward(shape)
        for _ in range(1, shape.drafts):
            self._idle_forward(shape.draft_shape)

    def _propose(self, step: Step, packed: Tensor, output: Tensor) -> None:
        (token_ids, positions, slots), inputs = packed, step.draft_inputs
        rows, verifies, next_tokens = self._upload([inputs["row"], inputs["verifies"], inputs["next_token"]])
        rows = self._last_accepted(rows, verifies, slots)
        packed = torch.stack([token_ids.roll(-1), positions, slots])
        packed[0, rows] = next_tokens
        states = self._forward(packed, step.chunks, step.shape, self._drafter.first_state(output))
        if step.shape.drafts:
            wanted = np.flatnonzero(inputs["drafts"])
            rows = rows[self._upload(wanted)]
            self._draft(inputs[wanted], states[rows], positions[rows], slots[rows], step.shape)

    def _draft(
        self, inputs: np.ndarray, states: Tensor, positions: Tensor, slots: Tensor, shape: StepShape
    ) -> None:
        (temperatures, seeds), count = self._sampling_params(inputs), len(inputs)
        padding, tokens = (shape.draft_shape.bucket or count) - count, slots
        for depth in range(shape.drafts):
            if depth and count + padding:
                # A sequence that has all its drafts becomes padding, whose token, position and slot are 0.
                packed = torch.stack([tokens, positions + depth, slots]) * self._upload(
                    inputs["drafts"] > depth
                )
                padded = F.pad(states, (0, 0) * (states.dim() - 1) + (0, padding))
                states = self._forward(F.pad(packed, (0, padding)), (), shape.draft_shape, padded)[:count]
            elif depth:
                self._idle_forward(shape.draft_shape)
            if count:
                logits = self._drafter.network.logits(states)
                tokens = sample_tokens(logits, temperatures, seeds, positions + (depth + 2))[0]
                self._inputs.last_tokens.drafts[depth, slots] = tokens


class BlockProposer(DraftProposer):
    """DSpark and DFlash, whose context KV is made from the target's hidden states alone.

    The first pass only stores that, for all of the step's rows. The second runs a block for each sequence: the token
    that was just sampled, then mask tokens. The block's own KV lies past the context, until later steps replace it.
    """

    def __init__(
        self,
        drafter: Drafter,
        block: BlockDrafting,
        limits: SchedulerLimits,
        inputs: InputBuilder,
        copier: Copier,
        pool: GraphPool,
    ) -> None:
        super().__init__(drafter, inputs, copier, pool)
        self._block, self._config, self._max_rows = block, limits.speculation, limits.max_decode_tokens
        self._context_forward = GraphedForward(self._store_context, inputs, pool)
        size = self._config.block_size
        self._token_ids = self._upload([ON_DEVICE] + [block.mask_token_id] * (size - 1))
        self._offsets = self._upload(range(size))

    def capture_graphs(self, buckets: Sequence[int], ranks: int, dtype: torch.dtype) -> None:
        states = torch.zeros(max(buckets), self._block.context_width, dtype=dtype, device=self._device)
        self._context_forward.capture(buckets, ranks, self._device, states)
        sizes = {self._whole_pairs(bucket) for bucket in buckets if bucket <= self._max_rows}
        self._forward.capture(list(sizes - {0}), ranks, self._device)

    def _run_idle(self, shape: StepShape) -> None:
        if shape.drafts:
            self._idle_forward(self._block_shape(shape))

    def _propose(self, step: Step, packed: Tensor, output: Tensor) -> None:
        self._context_forward(packed, step.chunks, step.shape, self._drafter.first_state(output))
        inputs, shape = step.draft_inputs[step.draft_inputs["drafts"] > 0], self._block_shape(step.shape)
        size, count = self._config.block_size, len(inputs)
        if not (rows := shape.bucket or self._config.draft_rows(count)):
            self._run_idle(step.shape)
            return
        blocks = packed.new_zeros(3, rows // size, size)  # padding's token, position and slot are 0
        if not count:
            self._forward(blocks.flatten(1), (), shape)
            return
        last_rows, verifies = self._upload([inputs["row"], inputs["verifies"]])
        _, positions, slots = packed[:, self._last_accepted(last_rows, verifies, packed[2])]
        blocks[0, :count] = self._token_ids
        blocks[1, :count] = positions[:, None] + 1 + self._offsets
        blocks[2, :count] = slots[:, None]
        hidden = self._forward(blocks.flatten(1), (), shape).view(rows // size, size, -1)
        self._draft(inputs, hidden[:count, size - self._config.tokens :], positions + 2, slots)

    def _draft(self, inputs: np.ndarray, hidden: Tensor, positions: Tensor, slots: Tensor) -> None:
        """Samples from `hidden`, [sequences, drafts, width]. `positions` are those of the first drafts."""
        depths, last_tokens = int(inputs["drafts"].max()), self._inputs.last_tokens
        rows = hidden[:, :depths].transpose(0, 1).contiguous().flatten(0, 1)
        logits = self._drafter.network.logits(rows)
        if self._block.markov_bias is None:
            positions = (positions + self._offsets[:depths, None]).flatten()
            tokens = sample_tokens(logits, *self._sampling_params(np.tile(inputs, depths)), positions)[0]
            last_tokens.drafts[:depths, slots] = tokens.view(depths, -1)
            return
        (temperatures, seeds), tokens = self._sampling_params(inputs), last_tokens.tokens[slots]
        for depth, base in enumerate(logits.chunk(depths)):
            biased = base + self._block.markov_bias(tokens)
            tokens = sample_tokens(biased, temperatures, seeds, positions + depth)[0]
            last_tokens.drafts[depth, slots] = tokens

    def _store_context(self, batch: Batch, states: Tensor) -> Tensor:
        self._block.store_context(batch, states)
        return states[:, :0]  # a graph has an output

    def _block_shape(self, shape: StepShape) -> StepShape:
        rows = tuple(map(self._whole_pairs, shape.drafting_tokens))
        return StepShape(rows, shape.drafting_bucket and rows[0])

    def _whole_pairs(self, rows: int) -> int:
        """The rows of a bucket that pairs of blocks fill."""
        return rows - rows % self._config.draft_rows(2)


def build_proposer(
    drafter: Drafter, limits: SchedulerLimits, inputs: InputBuilder, copier: Copier, pool: GraphPool
) -> DraftProposer:
    if drafter.block:
        return BlockProposer(drafter, drafter.block, limits, inputs, copier, pool)
    return AutoregressiveProposer(drafter, inputs, copier, pool)
