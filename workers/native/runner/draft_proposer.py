"""Runs a draft model after each step's sampling, and leaves its drafts on the device for the next step.

The draft model's entry at a position is made from the target's state there and the token after it. So the first
pass takes all of the step's rows, each with the next one's token. Each further pass adds a draft where one is wanted.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.batch import Span
from crossfeed.models.kernels.sampling import sample_tokens
from crossfeed.models.model import Drafter
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.cuda_graphs import DecodeGraphs
from crossfeed.workers.native.runner.inputs import InputBuilder
from crossfeed.workers.native.runner.step import Step


class DraftProposer:
    """Every rank of a group runs as many passes, since a draft layer may have experts. None waits for the device."""

    def __init__(self, drafter: Drafter, inputs: InputBuilder, copier: Copier, graphs: DecodeGraphs) -> None:
        self._drafter = drafter
        self._inputs = inputs
        self._upload = copier.upload
        self._graphs = graphs
        self._target: tuple[Tensor, Tensor] | None = None

    def capture_graphs(self, paddings: Sequence[Tensor], ranks: int, dtype: torch.dtype) -> None:
        """paddings: a packed step for each bucket."""

        def forward(packed: Tensor, states: Tensor) -> Tensor:
            return self._forward(packed, states, (), StepShape((packed.shape[1],) * ranks, None))

        shape = self._drafter.network.residual_shape
        self._graphs.capture(
            forward, ([packed, packed.new_zeros(packed.shape[1], *shape, dtype=dtype)] for packed in paddings)
        )

    def keep(self, packed: Tensor, output: Tensor) -> None:
        """The target's input and output, for a step in which this replica has rows."""
        self._target = packed, output

    def run(self, step: Step) -> None:
        """Once the step's outcomes are known, and before the next step's forward pass."""
        target, self._target = self._target, None
        if target is None:
            self._serve(step.shape)
            for _ in range(1, step.shape.drafts):
                self._serve(step.shape.further)
            return
        (token_ids, positions, slots), output = target
        outcomes, ends = self._inputs.outcomes, step.ends
        rows, verifies, next_tokens = self._upload([ends["row"], ends["verifies"], ends["next_token"]])
        rows = rows - outcomes.rejected[slots[rows]] * verifies  # each sequence's last that stands
        packed = torch.stack([token_ids.roll(-1), positions, slots])
        packed[0, rows] = next_tokens
        states = self._forward(packed, self._drafter.first_state(output), step.chunks, step.shape)
        if step.shape.drafts:
            wanted = np.flatnonzero(ends["drafts"])
            rows = rows[self._upload(wanted)]
            self._draft(ends[wanted], states[rows], positions[rows], slots[rows], step.shape)

    def _draft(
        self, ends: np.ndarray, states: Tensor, positions: Tensor, slots: Tensor, shape: StepShape
    ) -> None:
        """With the target's own noise, so that a draft model that agrees with it also draws what it will."""
        temperatures = self._upload(ends["temperature"].copy(), np.float32)
        seeds, count = self._upload(ends["seed"].copy(), np.int64), len(ends)
        padding, tokens = (shape.further.bucket or count) - count, slots
        for depth in range(shape.drafts):
            if depth and count + padding:
                # A sequence that has all its drafts becomes padding, whose token, position and slot are 0.
                packed = torch.stack([tokens, positions + depth, slots]) * self._upload(
                    ends["drafts"] > depth
                )
                padded = F.pad(states, (0, 0) * (states.dim() - 1) + (0, padding))
                states = self._forward(F.pad(packed, (0, padding)), padded, (), shape.further)[:count]
            elif depth:
                self._serve(shape.further)
            if count:
                logits = self._drafter.network.logits(states)
                tokens = sample_tokens(logits, temperatures, seeds, positions + (depth + 2))[0]
                self._inputs.outcomes.drafts[depth, slots] = tokens

    def _forward(self, packed: Tensor, states: Tensor, chunks: tuple[Span, ...], shape: StepShape) -> Tensor:
        if shape.bucket:
            return self._graphs.replay(packed, states)
        return self._drafter.network.hidden_states(
            self._inputs.batch(packed, chunks, shape.num_tokens_across_dp), states
        )

    def _serve(self, shape: StepShape) -> None:
        for serve_experts in self._drafter.idle_moe_forwards:
            serve_experts(shape.num_tokens_across_dp)
