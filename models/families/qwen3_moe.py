"""Qwen3 MoE and Qwen3-Coder: GQA with QK norm, and softmax routing without a shared expert."""

from typing import Literal

from pydantic import PositiveInt

from crossfeed.models.builder import Builder
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.families.qwen2 import Qwen2Config
from crossfeed.models.family import Family
from crossfeed.models.layers.attention import llama_attention
from crossfeed.models.layers.decoder import Block, Decoder, Sublayer
from crossfeed.models.layers.mlp import GatedMLP
from crossfeed.models.layers.moe import LocalExperts, MixtureOfExperts, MoEGate


class Qwen3MoeConfig(Qwen2Config, ExpertsConfig):
    moe_intermediate_size: PositiveInt
    scoring_func: Literal["softmax"] = "softmax"
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None


def feed_forward(mlp: Builder, config: Qwen3MoeConfig, number: int) -> Sublayer:
    if number in (config.mlp_only_layers or ()) or (number + 1) % config.decoder_sparse_step:
        return GatedMLP(mlp, config.hidden_size, config.intermediate_size)
    gate = MoEGate(config, mlp.tensor_or_float32("gate.weight", config.experts, config.hidden_size))
    return MixtureOfExperts(
        mlp, config, gate, LocalExperts.load(mlp / "experts", config, config.moe_intermediate_size)
    )


def build_qwen3_moe(build: Builder, config: Qwen3MoeConfig) -> Decoder:
    def block(layer: Builder, number: int) -> Block:
        return Block(
            llama_attention(layer / "self_attn", config, qk_norm=True),
            feed_forward(layer / "mlp", config, number),
        )

    return Decoder(build, config, block)


FAMILY = Family(
    ("qwen3_moe",), ("Qwen3MoeForCausalLM",), Qwen3MoeConfig, build_qwen3_moe, attention_type="gqa"
)
