"""Granite MoE: Llama's attention, routed experts, and four constant multipliers."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig
from crossfeed.models.kernels.routing import route
from crossfeed.models.layers.attention import GroupedQueryAttention
from crossfeed.models.layers.decoder import Block, Decoder, Scales
from crossfeed.models.layers.experts import RoutedExperts
from crossfeed.models.parallel import Routed


class GraniteMoeConfig(GroupedQueryConfig):
    intermediate_size: PositiveInt
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    hidden_act: Literal["silu"] = "silu"
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0  # replaces 1 / sqrt(head size)
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0


class GraniteExperts:
    def __init__(self, build: Builder, config: GraniteMoeConfig) -> None:
        experts, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
        local = build.local_experts(experts)
        self._top_k = config.num_experts_per_tok
        self._router = build.tensor("router.layer.weight", experts, hidden)
        self._experts = RoutedExperts(
            build,
            local,
            gate_up=build.tensor("input_linear.weight", experts, 2 * width, hidden, rows=local),
            down=build.tensor("output_linear.weight", experts, hidden, width, rows=local),
            top_k=self._top_k,
        )

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        expert_ids, weights = route(hidden, self._router, self._top_k)
        return self._experts(Routed(hidden, expert_ids, weights), batch.group_tokens)


def granite_moe(build: Builder, config: GraniteMoeConfig) -> Decoder:
    def block(layer: Builder) -> Block:
        return Block(
            GroupedQueryAttention(layer / "self_attn", config, scale=config.attention_multiplier),
            GraniteExperts(layer / "block_sparse_moe", config),
        )

    blocks = [block(build / "model.layers" / n) for n in range(config.num_hidden_layers)]
    scales = Scales(config.embedding_multiplier, config.residual_multiplier, 1 / config.logits_scaling)
    return Decoder(build, config, blocks, scales)
