"""The mixture-of-experts layer, with its routed experts spread over the ranks of a group."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.kernels.activation import SILU, Gating
from crossfeed.models.kernels.branches import add_branches
from crossfeed.models.kernels.experts import expert_mlp, prepare_experts
from crossfeed.models.kernels.routing import Routing, route
from crossfeed.models.layers.mlp import SPELT_OUT, GatedMLP, MLPNames
from crossfeed.models.parallel import Routed
from crossfeed.models.quantized import Weight, format_of, join_rows, stack


class Router:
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
        self.rule = Routing(
            config.num_experts_per_tok,
            config.scoring_func,
            config.norm_topk_prob,
            config.routed_scaling_factor,
            config.n_group,
            config.topk_group,
            min(group_top, config.experts // config.n_group),
        )

    def __call__(self, hidden: Tensor, batch: Batch) -> Routed:
        fixed = None if self._by_token_id is None else self._by_token_id.index_select(0, batch.token_ids)
        precise = hidden.to(self._weight.dtype)  # rounding a float32 router would change some choices
        return Routed(hidden, *route(precise, self._weight, self.rule, self._bias, fixed))


class LocalExperts(NamedTuple):
    """This rank's share of a layer's routed experts."""

    ids: range
    gate_up: Weight  # [local experts, gate | up, hidden]
    down: Weight  # [local experts, hidden, width]

    @classmethod
    def load(
        cls, build: Builder, config: ExpertsConfig, width: int, names: MLPNames = SPELT_OUT
    ) -> "LocalExperts":
        """From a tensor for each expert, as published, or from the stacks that transformers may save."""
        if build.stored_shape("gate_up_proj"):
            return cls.load_stacked(build, config, width, "gate_up_proj", "down_proj")
        ids, hidden = build.local_experts(config.experts), config.hidden_size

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
        return cls(ids, gate_up, stacked(names.down, hidden, width))

    @classmethod
    def load_stacked(
        cls, build: Builder, config: ExpertsConfig, width: int, gate_up: str, down: str
    ) -> "LocalExperts":
        ids, hidden = build.local_experts(config.experts), config.hidden_size
        return cls(
            ids,
            build.tensor(gate_up, config.experts, 2 * width, hidden, rows=ids),
            build.tensor(down, config.experts, hidden, width, rows=ids),
        )


class MixtureOfExperts:
    def __init__(
        self,
        build: Builder,
        config: ExpertsConfig,
        router: Router,
        experts: LocalExperts,
        shared: GatedMLP | None = None,
        gating: Gating = SILU,
    ) -> None:
        self._router, self._shared, self._gating = router, shared, gating
        self._routed = build.shards.split_tokens(self._route)
        self._local_ids = experts.ids
        self._gate_up, self._down = prepare_experts(experts.gate_up), prepare_experts(experts.down)
        self._all_to_all = build.all_to_all
        self._no_tokens = Routed(
            torch.empty(0, config.hidden_size, dtype=build.dtype, device=build.device),
            torch.empty(0, router.rule.top_k, dtype=torch.int32, device=build.device),
            torch.empty(0, router.rule.top_k, dtype=torch.float32, device=build.device),
        )
        build.declared.expert_services.append(self._serve_peers)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        if self._shared is None:
            return self._routed(hidden, batch)
        return add_branches(hidden, partial(self._routed, batch=batch), partial(self._shared, batch=batch))

    def _route(self, hidden: Tensor, batch: Batch) -> Tensor:
        tokens = self._router(hidden, batch) if len(hidden) else self._no_tokens
        return self._through_experts(tokens, batch.group_tokens)

    def _through_experts(self, tokens: Routed, group_tokens: tuple[int, ...]) -> Tensor:
        received, handle = self._all_to_all.dispatch(tokens, self._local_ids, group_tokens)
        return self._all_to_all.combine(
            expert_mlp(*received, self._gate_up, self._down, self._gating), handle
        )

    def _serve_peers(self, group_tokens: tuple[int, ...]) -> None:
        self._through_experts(self._no_tokens, group_tokens)


def shared_experts(
    build: Builder, config: ExpertsConfig, width: int, gating: Gating = SILU, names: MLPNames = SPELT_OUT
) -> GatedMLP | None:
    """Several shared experts are one wider MLP."""
    if not config.shared_experts:
        return None
    return GatedMLP(
        build / "shared_experts", config.hidden_size, config.shared_experts * width, gating, names
    )
