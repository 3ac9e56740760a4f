"""Runs a draft model (MTP or EAGLE-3) after each step's sampling, and leaves its drafts on the device.

The draft model's entry at a position is made from the target's hidden state there and the token after it. So the
first pass takes all of the step's rows, each with the next row's token. Each later pass adds one draft per sequence.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.kernels.sampling import sample_tokens
from crossfeed.models.model import Drafter
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.cuda_graphs import GraphedForward, GraphPool
from crossfeed.workers.native.runner.inputs import InputBuilder
from crossfeed.workers.native.runner.step import Step


class DraftProposer:
    """Every rank of a group runs as many passes, since a draft layer may have experts. No pass blocks the host."""

    def __init__(self, drafter: Drafter, inputs: InputBuilder, copier: Copier, pool: GraphPool) -> None:
        self._drafter = drafter
        self._inputs = inputs
        self._upload = copier.upload
        self._device = copier.device
        self._forward = GraphedForward(drafter.network.hidden_states, inputs, pool)
        self._target: tuple[Tensor, Tensor] | None = None

    def capture_graphs(self, buckets: Sequence[int], ranks: int, dtype: torch.dtype) -> None:
        states = torch.zeros(
            max(buckets), *self._drafter.network.residual_shape, dtype=dtype, device=self._device
        )
        self._forward.capture(buckets, ranks, self._device, states)

    def set_target(self, packed: Tensor, output: Tensor) -> None:
        """Keeps the target model's input and output, for a step in which this replica has rows."""
        self._target = packed, output

    def run(self, step: Step) -> None:
        """Runs the draft passes, after the step's sampling and before the next step's forward pass."""
        target, self._target = self._target, None
        if target is None:
            self._idle_forward(step.shape)
            for _ in range(1, step.shape.drafts):
                self._idle_forward(step.shape.draft_shape)
            return
        (token_ids, positions, slots), output = target
        last_tokens, inputs = self._inputs.last_tokens, step.draft_inputs
        rows, verifies, next_tokens = self._upload([inputs["row"], inputs["verifies"], inputs["next_token"]])
        rows = rows - last_tokens.rejected[slots[rows]] * verifies  # each sequence's last accepted row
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
        """Samples drafts with the target's own noise, so that equal distributions give equal tokens."""
        temperatures = self._upload(inputs["temperature"].copy(), np.float32)
        seeds, count = self._upload(inputs["seed"].copy(), np.int64), len(inputs)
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

    def _idle_forward(self, shape: StepShape) -> None:
        """Runs only the MoE layers, for the other DP ranks' tokens."""
        for moe_forward in self._drafter.idle_moe_forwards:
            moe_forward(shape.num_tokens_across_dp)
