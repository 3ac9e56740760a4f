"""EPLB at run time: measures expert load, and moves experts between ranks. The policy is in core/eplb.py."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.core.eplb import (
    ExpertLoad,
    ExpertLoadCounts,
    ExpertMove,
    LayerLoad,
    balance,
    fading,
    moves_between,
    rank_work,
)
from crossfeed.models.parallel.expert_layer import ExpertLayer

_LAYERS_PER_STEP = 2  # spreads a round's weight transfers over steps


class EPLB:
    """The expert-parallel load balancer. A round all-reduces the counts, then rebalances a few layers per step.

    Ranks step together and plan from the same sums, so they need no further agreement.
    """

    def __init__(
        self,
        layers: Sequence[ExpertLayer],
        group: dist.ProcessGroup,
        nodes: Sequence[int],
        expert_groups: int,
        every: int,
    ) -> None:
        self._layers, self._group, self._every = layers, group, every
        self._nodes, self._expert_groups = nodes, expert_groups
        self._steps = 0  # since the last round began
        self._counted = np.zeros((len(layers), layers[0].counts.shape[1]))
        self._recent = np.zeros_like(self._counted)
        self._waiting: deque[tuple[ExpertLayer, ExpertLoad]] = deque()

    def after_step(self) -> None:
        self._steps += 1
        if self._steps >= self._every and not self._waiting:
            self._begin_round()
        for _ in range(min(_LAYERS_PER_STEP, len(self._waiting))):
            self._rebalance(*self._waiting.popleft())

    @torch.inference_mode()
    def _begin_round(self) -> None:
        counts = torch.stack([layer.counts for layer in self._layers]).sum(1)
        dist.all_reduce(counts, group=self._group)
        counted = counts.cpu().double().numpy()
        for recent, new in zip(self._recent, counted - self._counted, strict=True):
            recent[:] = recent * fading(new) + new
        self._counted, self._steps = counted, 0
        self._waiting.extend(zip(self._layers, self._recent, strict=True))

    @torch.inference_mode()
    def _rebalance(self, layer: ExpertLayer, load: ExpertLoad) -> None:
        placement = balance(layer.placement, load, self._nodes, self._expert_groups)
        if moves := moves_between(layer.placement, placement, self._nodes):
            for tensor in layer.stored_tensors():
                self._move(tensor.view(torch.uint8), moves)
            layer.place(placement)

    def _move(self, stack: Tensor, moves: Sequence[ExpertMove]) -> None:
        """Moves experts in `stack`, [slots, ...]. Outgoing ones are copied first: their slots may be targets."""
        rank, ranks = self._group.rank(), range(self._group.size())
        leaving = [move for move in moves if move.source.rank == rank]
        coming = sorted(
            (move for move in moves if move.target.rank == rank), key=lambda move: move.source.rank
        )
        sent = stack[[move.source.number for move in leaving]]
        received = stack.new_empty(len(coming), *stack.shape[1:])
        dist.all_to_all_single(
            received,
            sent,
            [sum(move.source.rank == peer for move in coming) for peer in ranks],
            [sum(move.target.rank == peer for move in leaving) for peer in ranks],
            group=self._group,
        )
        for move, expert in zip(coming, received, strict=True):
            stack[move.target.number] = expert


class ExpertLoadMeter:
    """Reads the tokens routed to each expert since the last read, from any thread."""

    def __init__(self, layers: Sequence[ExpertLayer]) -> None:
        self._layers = layers
        self._counted = np.zeros((len(layers), layers[0].counts.shape[1]))
        self._lock = threading.Lock()
        device = layers[0].counts.device
        # The counts only grow, so it does no harm to read them in the middle of a step.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def read(self) -> ExpertLoadCounts:
        with self._lock, torch.cuda.stream(self._stream) if self._stream else nullcontext():
            counted = np.stack([layer.counts.cpu().numpy().sum(0) for layer in self._layers]).astype(float)
            added, self._counted = counted - self._counted, counted
        return {
            layer.number: LayerLoad(new, rank_work(layer.placement, new))
            for layer, new in zip(self._layers, added, strict=True)
        }
