"""MiniMax M2 to M2.7: GQA with one QK norm over all heads, and biased sigmoid routing in every layer."""

from typing import Any, Literal

from pydantic import PositiveInt

from crossfeed.models.builder import Builder
from crossfeed.models.config import ExpertsConfig, GroupedQueryConfig
from crossfeed.models.family import Family
from crossfeed.models.layers.attention import gqa_with_layer_qk_norm
from crossfeed.models.layers.decoder import Block, Decoder
from crossfeed.models.layers.mlp import W123_NAMES
from crossfeed.models.layers.moe import LocalExperts, MixtureOfExperts, MoEGate


class MiniMaxM2Config(GroupedQueryConfig, ExpertsConfig):
    head_dim: PositiveInt = 128
    rotary_dim: PositiveInt | None = None
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    attn_type_list: list[Literal[1]] | None = None  # 0 would be linear attention
    sliding_window: None = None
    intermediate_size: PositiveInt  # of an expert
    shared_intermediate_size: Literal[0] = 0
    use_routing_bias: Literal[True] = True

    @property
    def rotary_channels(self) -> int:
        return self.rotary_dim or super().rotary_channels

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {"rope_theta": 5e6} | keys


def build_minimax_m2(build: Builder, config: MiniMaxM2Config) -> Decoder:
    def block(layer: Builder, number: int) -> Block:
        moe = layer / "block_sparse_moe"
        gate = MoEGate(
            config,
            moe.tensor_or_float32("gate.weight", config.experts, config.hidden_size),
            moe.float32("e_score_correction_bias", config.experts),
        )
        experts = LocalExperts.load(moe / "experts", config, config.intermediate_size, W123_NAMES)
        return Block(
            gqa_with_layer_qk_norm(layer / "self_attn", config), MixtureOfExperts(moe, config, gate, experts)
        )

    return Decoder(build, config, block)


FAMILY = Family(
    ("minimax_m2",),
    ("MiniMaxM2ForCausalLM",),
    MiniMaxM2Config,
    build_minimax_m2,
    renames=((r"\.mlp\.", ".block_sparse_moe."),),  # as transformers may save them
    attention_type="gqa",
)
