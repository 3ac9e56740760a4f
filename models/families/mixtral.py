"""Mixtral: GQA, and softmax routing in every layer."""

from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from crossfeed.models.builder import Builder
from crossfeed.models.config import ExpertsConfig, GroupedQueryConfig
from crossfeed.models.family import Family
from crossfeed.models.layers.attention import llama_attention
from crossfeed.models.layers.decoder import Block, Decoder
from crossfeed.models.layers.mlp import W123_NAMES
from crossfeed.models.layers.moe import LocalExperts, MixtureOfExperts, MoEGate


class MixtralConfig(GroupedQueryConfig, ExpertsConfig):
    intermediate_size: PositiveInt  # of an expert
    rms_norm_eps: PositiveFloat = 1e-5
    scoring_func: Literal["softmax"] = "softmax"
    sliding_window: None = None

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {"rope_theta": 1e6} | keys


def build_mixtral(build: Builder, config: MixtralConfig) -> Decoder:
    def block(layer: Builder, number: int) -> Block:
        moe = layer / "block_sparse_moe"
        gate = MoEGate(config, moe.tensor_or_float32("gate.weight", config.experts, config.hidden_size))
        experts = LocalExperts.load(moe / "experts", config, config.intermediate_size, W123_NAMES)
        return Block(
            llama_attention(layer / "self_attn", config), MixtureOfExperts(moe, config, gate, experts)
        )

    return Decoder(build, config, block)


FAMILY = Family(
    ("mixtral",),
    ("MixtralForCausalLM",),
    MixtralConfig,
    build_mixtral,
    renames=((r"\.mlp\.", ".block_sparse_moe."),),  # as transformers may save them
    attention_type="gqa",
)
