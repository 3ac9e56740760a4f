"""One layer's routed experts on one rank: their weights, their EPLB placement, and how often each was chosen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from crossfeed.core.eplb import ExpertPlacement, first_placement
from crossfeed.core.model_options import ExpertOptions
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.activation import GatedActivation
from crossfeed.models.kernels.fused_moe import (
    ExpertWeights,
    batched_experts,
    fused_experts,
    prepare_experts,
    stored_tensors,
)
from crossfeed.models.kernels.moe_gate import ExpertMap
from crossfeed.models.kernels.mxfp4 import pack_for_w4a8
from crossfeed.models.parallel.all_to_all import (
    AllToAll,
    BatchedTokens,
    DispatchConfig,
    DummyAllToAll,
    ReceivedTokens,
    RoutedTokens,
)
from crossfeed.models.parallel.backend_utils import pack, unpack
from crossfeed.models.quantization.quantized import Weight

_STRIPES = 16  # copies of the counters, so that the gate's atomic adds seldom collide
_DUMMY_ROWS = (1, 512)  # `moe_align` has one kernel for few rows and one for many

# A MoE layer's forward on a rank without tokens: it runs the local experts for the other ranks' token counts.
IdleForward = Callable[[tuple[int, ...]], None]


class ExpertLayer:
    """Dispatch, the local experts and combine. Tensors change in place, so CUDA graphs stay valid under EPLB."""

    def __init__(
        self,
        number: int,
        experts: int,
        weights: tuple[Weight, Weight],
        activation: GatedActivation,
        all_to_all: AllToAll,
        options: ExpertOptions,
        device: torch.device,
    ) -> None:
        """`weights` are the stacks of gate | up and of down, for the rank's `first_experts`."""
        movable = options.rebalance_every is not None
        self.number = number
        prepared = pack_for_w4a8(*weights) or [prepare_experts(stack, movable) for stack in weights]
        self._gate_up, self._down = prepared[0], prepared[1]
        self._activation = activation
        self._all_to_all = all_to_all
        self.counts = torch.zeros(_STRIPES, experts, dtype=torch.int64, device=device)  # since the start
        self._copies = None
        if movable or options.redundant:
            max_copies = min(all_to_all.ranks, 1 + options.redundant)
            self._copies = torch.empty(experts, 1 + max_copies, dtype=torch.int32, device=device)
        self.place(first_placement(experts, options.redundant, all_to_all.ranks))

    def expert_map(self, batch: Batch, rows: slice) -> ExpertMap:
        return ExpertMap(self.counts, self._copies, batch.slots[rows], batch.positions[rows], batch.padded)

    def send(self, tokens: RoutedTokens, tokens_per_rank: tuple[int, ...]) -> Callable[[], Tensor]:
        """Starts the dispatch. Returns a function that runs the local experts, combines, and gives the outputs."""
        arrival = self._all_to_all.dispatch(tokens, self.placement.shape[1], tokens_per_rank)

        # With even routing, each rank gets its share of the group's ids.
        ranks, top_k = len(tokens_per_rank), tokens.expert_ids.shape[1]
        expected = max(1, sum(tokens_per_rank) // ranks) * top_k if ranks > 1 else None

        def finish() -> Tensor:
            rows, handle = arrival()
            return self._all_to_all.combine(self._compute(rows, expected), handle)()

        return finish

    def _compute(self, rows: ReceivedTokens | BatchedTokens, expected_ids: int | None) -> Tensor:
        if isinstance(rows, BatchedTokens):
            return batched_experts(*rows, self._gate_up, self._down, self._activation, expected_ids or 1)
        return fused_experts(*rows, self._gate_up, self._down, self._activation, expected_ids)

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Keeps tokens on this rank, so that a dummy run's routing cannot overflow a peer's buffers."""
        all_to_all, self._all_to_all = self._all_to_all, DummyAllToAll()
        try:
            yield
        finally:
            self._all_to_all = all_to_all

    def dummy_run(self, dispatch: DispatchConfig) -> None:
        """Compiles the kernels for few rows. In a warm-up every rank sends some, but later only one may."""
        for rows in _DUMMY_ROWS:
            hidden = self.counts.new_zeros(rows, dispatch.hidden, dtype=dispatch.dtype)
            nowhere = self.counts.new_full((rows, dispatch.top_k), -1, dtype=torch.int32)
            received = unpack(pack(hidden, dispatch.act_quant(hidden.device)), dispatch.dtype)
            self._compute(ReceivedTokens(received, nowhere, nowhere.float()), dispatch.top_k)

    @property
    def weights(self) -> tuple[ExpertWeights, ExpertWeights]:
        return self._gate_up, self._down

    def stored_tensors(self) -> list[Tensor]:
        """The tensors that EPLB moves, each [slots, ...]."""
        return [*stored_tensors(self._gate_up), *stored_tensors(self._down)]

    def place(self, placement: ExpertPlacement) -> None:
        """Routes tokens by `placement` from now on, which the weights must already match."""
        self.placement = placement
        if self._copies is not None and not self._copies.is_meta:
            table = np.zeros(self._copies.shape, np.int32)
            for slot, expert in enumerate(placement.ravel().tolist()):
                table[expert, 0] += 1
                table[expert, table[expert, 0]] = slot
            self._copies.copy_(torch.from_numpy(table))
