"""The mixture-of-experts layer, with its routed experts spread over the ranks of a group."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.eplb import first_experts
from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.kernels.activation import SILU, GatedActivation
from crossfeed.models.kernels.moe_gate import ExpertMap, GateConfig, select_experts
from crossfeed.models.kernels.multi_stream import add_on_side_stream
from crossfeed.models.layers.mlp import SPELT_OUT, GatedMLP, MLPNames
from crossfeed.models.parallel import Routed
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
        self.rule = GateConfig(
            config.num_experts_per_tok,
            config.scoring_func,
            config.norm_topk_prob,
            config.routed_scaling_factor,
            config.n_group,
            config.topk_group,
            min(group_top, config.experts // config.n_group),
        )

    def __call__(self, hidden: Tensor, token_ids: Tensor, ledger: ExpertMap) -> Routed:
        fixed = None if self._by_token_id is None else self._by_token_id.index_select(0, token_ids)
        precise = hidden.to(self._weight.dtype)  # rounding a float32 router would change some choices
        return Routed(hidden, *select_experts(precise, self._weight, self.rule, self._bias, fixed, ledger))


class LocalExperts(NamedTuple):
    """This rank's share of a layer's routed experts."""

    gate_up: Weight  # [local experts, gate | up, hidden]
    down: Weight  # [local experts, hidden, width]

    @classmethod
    def load(
        cls, build: Builder, config: ExpertsConfig, width: int, names: MLPNames = SPELT_OUT
    ) -> "LocalExperts":
        """From a tensor for each expert, as published, or from the stacks that transformers may save."""
        if build.stored_shape("gate_up_proj"):
            return cls.load_stacked(build, config, width, "gate_up_proj", "down_proj")
        ids, hidden = _own_experts(build, config), config.hidden_size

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
        ids, hidden = _own_experts(build, config), config.hidden_size
        return cls(
            build.tensor(gate_up, config.experts, 2 * width, hidden, rows=ids),
            build.tensor(down, config.experts, hidden, width, rows=ids),
        )


class MixtureOfExperts:
    def __init__(
        self,
        build: Builder,
        config: ExpertsConfig,
        router: MoEGate,
        experts: LocalExperts,
        shared: GatedMLP | None = None,
        gating: GatedActivation = SILU,
    ) -> None:
        self._router, self._shared, self._shards = router, shared, build.shards
        self._is_alone = build.all_to_all.ranks == 1
        self._experts = ExpertLayer(
            build.layer,
            config.experts,
            experts,
            gating,
            build.all_to_all,
            build.expert_settings,
            build.device,
        )
        self._no_tokens = Routed(
            torch.empty(0, config.hidden_size, dtype=build.dtype, device=build.device),
            torch.empty(0, router.rule.top_k, dtype=torch.int32, device=build.device),
            torch.empty(0, router.rule.top_k, dtype=torch.float32, device=build.device),
        )
        build.declared.expert_layers.append(self._experts)
        build.declared.idle_moe_forwards.append(self._serve_peers)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        if self._shared is None:
            return self._send(hidden, batch)()
        if self._is_alone:
            return add_on_side_stream(
                hidden, lambda x: self._send(x, batch)(), partial(self._shared, batch=batch)
            )
        routed = self._send(hidden, batch)
        shared = self._shared(hidden, batch)  # while the tokens travel
        return routed() + shared

    def _send(self, hidden: Tensor, batch: Batch) -> Callable[[], Tensor]:
        """Each tensor shard takes some of the tokens, which may be none."""
        rows = self._shards.own_rows(len(hidden))
        tokens = self._no_tokens
        if rows.start < rows.stop:
            tokens = self._router(hidden[rows], batch.token_ids[rows], self._experts.ledger(batch, rows))
        outputs = self._experts.send(tokens, self._shards.spread(batch.num_tokens_across_dp))
        return lambda: self._shards.as_summand(outputs(), len(hidden))

    def _serve_peers(self, num_tokens_across_dp: tuple[int, ...]) -> None:
        self._experts.send(self._no_tokens, num_tokens_across_dp)()


def _own_experts(build: Builder, config: ExpertsConfig) -> range:
    peers = build.all_to_all
    return first_experts(config.experts, build.expert_settings.redundant, peers.rank, peers.ranks)


def shared_experts(
    build: Builder,
    config: ExpertsConfig,
    width: int,
    gating: GatedActivation = SILU,
    names: MLPNames = SPELT_OUT,
) -> GatedMLP | None:
    """Several shared experts are one wider MLP."""
    if not config.shared_experts:
        return None
    return GatedMLP(
        build / "shared_experts", config.hidden_size, config.shared_experts * width, gating, names
    )
