"""The MoE layer, with expert parallelism (EP) over the ranks of a group."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.eplb import first_experts
from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.kernels.act_quant import LinearInput, unquantized
from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.moe_gate import ExpertMap, GateConfig, select_experts
from crossfeed.models.kernels.multi_stream import add_on_side_stream
from crossfeed.models.layers.mlp import PROJ_NAMES, GatedMLP, MLPNames
from crossfeed.models.parallel import RoutedTokens
from crossfeed.models.parallel.expert_layer import ExpertLayer
from crossfeed.models.quantization.quantized import Weight, format_of, join_rows, stack


class MoEGate:
    def __init__(
        self,
        config: ExpertsConfig,
        weight: Tensor,
        bias: Tensor | None = None,
        by_token_id: Tensor | None = None,
        group_top: int = 2,
    ) -> None:
        """weight: [experts, hidden]; bias: [experts]; by_token_id: [vocabulary, top_k], to fix the choice."""
        self._weight, self._bias, self._by_token_id = weight, bias, by_token_id
        self.config = GateConfig(
            config.num_experts_per_tok,
            config.scoring_func,
            config.norm_topk_prob,
            config.routed_scaling_factor,
            config.n_group,
            config.topk_group,
            min(group_top, config.experts // config.n_group),
        )

    def __call__(self, hidden: Tensor, token_ids: Tensor, expert_map: ExpertMap) -> RoutedTokens:
        fixed = None if self._by_token_id is None else self._by_token_id.index_select(0, token_ids)
        precise = hidden.to(self._weight.dtype)  # a float32 gate in lower precision would change some choices
        return RoutedTokens(
            hidden, *select_experts(precise, self._weight, self.config, self._bias, fixed, expert_map)
        )


class LocalExperts(NamedTuple):
    """The weights of this EP rank's routed experts in one layer."""

    gate_up: Weight  # [local experts, gate | up, hidden]
    down: Weight  # [local experts, hidden, width]

    @classmethod
    def load(
        cls, build: Builder, config: ExpertsConfig, width: int, names: MLPNames = PROJ_NAMES
    ) -> "LocalExperts":
        """Loads a tensor for each expert, as published, or the stacks that transformers may save."""
        if build.stored_shape("gate_up_proj"):
            return cls.load_stacked(build, config, width, "gate_up_proj", "down_proj")
        ids, hidden = _local_expert_ids(build, config), config.hidden_size

        def stacked(name: str, outputs: int, inputs: int) -> Weight:
            matrices = {
                expert: build.matrix(f"{expert}.{name}", outputs, inputs, routed_expert=True)
                for expert in ids
            }
            for expert, matrix in matrices.items():
                if format_of(matrix) != format_of(matrices[ids[0]]):
                    pair = " and ".join(f"{build.prefix}{each}.{name}" for each in (ids[0], expert))
                    raise SetupError(f"{pair} are stored in different formats; one may lack its scale")
            return stack(list(matrices.values()))

        gate_up = join_rows([stacked(names.gate, width, hidden), stacked(names.up, width, hidden)])
        return cls(gate_up, stacked(names.down, hidden, width))

    @classmethod
    def load_stacked(
        cls, build: Builder, config: ExpertsConfig, width: int, gate_up: str, down: str
    ) -> "LocalExperts":
        ids, hidden = _local_expert_ids(build, config), config.hidden_size
        return cls(
            build.expert_stack(gate_up, config.experts, ids, 2 * width, hidden),
            build.expert_stack(down, config.experts, ids, hidden, width),
        )


class MixtureOfExperts:
    def __init__(
        self,
        build: Builder,
        config: ExpertsConfig,
        gate: MoEGate,
        experts: LocalExperts,
        shared: GatedMLP | None = None,
        activation: GatedActivation = SILU,
    ) -> None:
        self._gate, self._shared, self._tp = gate, shared, build.tp
        self._is_alone = build.all_to_all.ranks == 1
        self._experts = ExpertLayer(
            build.layer,
            config.experts,
            experts,
            activation,
            build.all_to_all,
            build.expert_options,
            build.device,
        )
        self._no_tokens = RoutedTokens(
            torch.empty(0, config.hidden_size, dtype=build.dtype, device=build.device),
            torch.empty(0, gate.config.top_k, dtype=torch.int32, device=build.device),
            torch.empty(0, gate.config.top_k, dtype=torch.float32, device=build.device),
        )
        build.declared.expert_layers.append(self._experts)
        build.declared.idle_moe_forwards.append(self._idle_forward)

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        rows, shared = unquantized(hidden), self._shared
        if shared is None:
            return self._send(rows, batch)()
        if self._is_alone:
            return add_on_side_stream(rows, lambda x: self._send(x, batch)(), lambda _: shared(hidden, batch))
        routed = self._send(rows, batch)
        from_shared = shared(hidden, batch)  # overlaps the dispatch
        return routed() + from_shared

    def _send(self, hidden: Tensor, batch: Batch) -> Callable[[], Tensor]:
        """Routes and dispatches this TP rank's slice of the tokens, which may be empty. Returns the wait."""
        rows = self._tp.local_rows(len(hidden))
        tokens = self._no_tokens
        if rows.start < rows.stop:
            tokens = self._gate(hidden[rows], batch.token_ids[rows], self._experts.expert_map(batch, rows))
        outputs = self._experts.send(tokens, self._tp.token_counts(batch.num_tokens_across_dp))
        return lambda: self._tp.as_partial_sum(outputs(), len(hidden))

    def _idle_forward(self, tokens_per_rank: tuple[int, ...]) -> None:
        self._experts.send(self._no_tokens, tokens_per_rank)()


def _local_expert_ids(build: Builder, config: ExpertsConfig) -> range:
    peers = build.all_to_all
    return first_experts(config.experts, build.expert_options.redundant, peers.rank, peers.ranks)


def shared_experts(
    build: Builder,
    config: ExpertsConfig,
    width: int,
    activation: GatedActivation = SILU,
    names: MLPNames = PROJ_NAMES,
) -> GatedMLP | None:
    """Builds the shared experts, as one wider MLP."""
    if not config.shared_experts:
        return None
    return GatedMLP(
        build / "shared_experts", config.hidden_size, config.shared_experts * width, activation, names
    )
