"""Granite MoE: GQA, routed experts, and four constant multipliers."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from crossfeed.models.builder import Builder
from crossfeed.models.config import ExpertsConfig, GroupedQueryConfig, aliased
from crossfeed.models.family import Family
from crossfeed.models.layers.attention import GroupedQueryAttention, llama_projections
from crossfeed.models.layers.decoder import Block, Decoder, Scales
from crossfeed.models.layers.moe import LocalExperts, MixtureOfExperts, MoEGate


class GraniteMoeConfig(GroupedQueryConfig, ExpertsConfig):
    experts: PositiveInt = aliased("num_local_experts")
    intermediate_size: PositiveInt
    scoring_func: Literal["softmax"] = "softmax"
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0  # replaces 1 / sqrt(head size)
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0


def build_granite_moe(build: Builder, config: GraniteMoeConfig) -> Decoder:
    def block(layer: Builder, number: int) -> Block:
        projections, moe = llama_projections(layer / "self_attn", config), layer / "block_sparse_moe"
        gate = MoEGate(config, moe.tensor("router.layer.weight", config.experts, config.hidden_size))
        if moe.has_matrix("experts.0.down_proj"):  # as quantization libraries save them
            experts = LocalExperts.load(moe / "experts", config, config.intermediate_size)
        else:
            experts = LocalExperts.load_stacked(
                moe, config, config.intermediate_size, "input_linear.weight", "output_linear.weight"
            )
        return Block(
            GroupedQueryAttention(layer, config, *projections, scale=config.attention_multiplier),
            MixtureOfExperts(moe, config, gate, experts),
        )

    scales = Scales(config.embedding_multiplier, config.residual_multiplier, 1 / config.logits_scaling)
    return Decoder(build, config, block, scales)


FAMILY = Family(
    ("granitemoe",), ("GraniteMoeForCausalLM",), GraniteMoeConfig, build_granite_moe, attention_type="gqa"
)
