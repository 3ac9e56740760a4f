"""Sarvam 30B: GQA with QK norm, and DeepSeek V3's MoE."""

from typing import Any, Literal

from pydantic import PositiveInt

from crossfeed.models.builder import Builder
from crossfeed.models.config import DenseFirstConfig, GroupedQueryConfig
from crossfeed.models.family import Family
from crossfeed.models.layers.attention import GroupedQueryAttention, head_norm, split_heads
from crossfeed.models.layers.decoder import Block, Decoder, Sublayer
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.mlp import GatedMLP
from crossfeed.models.layers.moe import LocalExperts, MixtureOfExperts, MoEGate, shared_experts


class SarvamMoeConfig(GroupedQueryConfig, DenseFirstConfig):
    moe_shared_expert_intermediate_size: PositiveInt | None = None
    moe_router_enable_expert_bias: bool = True
    use_qk_norm: bool = True
    use_bias: Literal[False] = False
    use_qkv_bias: Literal[False] = False
    norm_head: Literal[False] = False
    routed_scaling_factor: float = 2.5

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {"rope_theta": 8e6} | keys


def attention(build: Builder, config: SarvamMoeConfig) -> Sublayer:
    size, (heads, kv_heads) = config.head_size, split_heads(build, config)
    qkv = Linear.load(build, config.hidden_size, query_key_value=(heads + kv_heads + kv_heads) * size)
    output = Linear.load(build, heads * size, dense=config.hidden_size)
    norm = None
    if config.use_qk_norm:
        norm = head_norm(
            config, build.tensor("query_layernorm.weight", size), build.tensor("key_layernorm.weight", size)
        )
    return GroupedQueryAttention(build, config, qkv, output, norm=norm)


def build_moe(mlp: Builder, config: SarvamMoeConfig) -> Sublayer:
    bias = mlp.float32("gate.expert_bias", config.experts) if config.moe_router_enable_expert_bias else None
    return MixtureOfExperts(
        mlp,
        config,
        MoEGate(config, mlp.tensor_or_float32("gate.weight", config.experts, config.hidden_size), bias),
        LocalExperts.load(mlp / "experts", config, config.moe_intermediate_size),
        shared_experts(
            mlp, config, config.moe_shared_expert_intermediate_size or config.moe_intermediate_size
        ),
    )


def build_sarvam_moe(build: Builder, config: SarvamMoeConfig) -> Decoder:
    def block(layer: Builder, number: int) -> Block:
        mlp = layer / "mlp"
        return Block(
            attention(layer / "attention", config),
            build_moe(mlp, config)
            if config.has_experts(number)
            else GatedMLP(mlp, config.hidden_size, config.intermediate_size),
        )

    build.skip(*config.mtp_layers)
    return Decoder(build, config, block, embedding="model.word_embeddings")


FAMILY = Family(
    ("sarvam_moe",), ("SarvamMoEForCausalLM",), SarvamMoeConfig, build_sarvam_moe, attention_type="gqa"
)
