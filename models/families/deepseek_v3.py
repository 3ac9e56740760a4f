"""DeepSeek V3 and R1: MLA, a few dense layers, then shared and routed experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from crossfeed.models.builder import Builder
from crossfeed.models.config import DenseFirstConfig, OneIfNull
from crossfeed.models.family import Family
from crossfeed.models.layers.decoder import Block, Decoder, Sublayer
from crossfeed.models.layers.mla import MLAConfig, MLAttention
from crossfeed.models.layers.mlp import GatedMLP
from crossfeed.models.layers.moe import LocalExperts, MixtureOfExperts, MoEGate, shared_experts
from crossfeed.models.layers.mtp import MTPLayer, require_mtp_layer

TopKMethod = Literal["noaux_tc", "group_limited_greedy", "greedy"]
BuildAttention = Callable[[Builder, Any], Sublayer]


class DeepseekMoEConfig(DenseFirstConfig):
    """V3's network, with any kind of attention."""

    topk_method: TopKMethod = "noaux_tc"
    routed_scaling_factor: float = 2.5
    n_group: OneIfNull = 8
    topk_group: OneIfNull = 4

    @property
    def has_routing_bias(self) -> bool:
        return self.topk_method == "noaux_tc"


class DeepseekV3Config(MLAConfig, DeepseekMoEConfig):
    pass


def feed_forward(mlp: Builder, config: DeepseekMoEConfig, number: int) -> Sublayer:
    if not config.has_experts(number):
        return GatedMLP(mlp, config.hidden_size, config.intermediate_size)
    return build_moe(mlp, config)


def build_moe(mlp: Builder, config: DeepseekMoEConfig) -> Sublayer:
    gate = MoEGate(
        config.model_copy(update={"n_group": 1, "topk_group": 1})
        if config.topk_method == "greedy"
        else config,
        mlp.tensor_or_float32("gate.weight", config.experts, config.hidden_size),
        bias=mlp.float32("gate.e_score_correction_bias", config.experts) if config.has_routing_bias else None,
        group_top=2 if config.topk_method == "noaux_tc" else 1,
    )
    width = config.moe_intermediate_size
    experts = LocalExperts.load(mlp / "experts", config, width)
    return MixtureOfExperts(mlp, config, gate, experts, shared_experts(mlp, config, width))


def build_deepseek(
    build: Builder,
    config: DeepseekMoEConfig,
    attention: BuildAttention = MLAttention,
    pp_starts: Sequence[int] = (),
) -> Decoder:
    def block(layer: Builder, number: int) -> Block:
        return Block(attention(layer / "self_attn", config), feed_forward(layer / "mlp", config, number))

    build.skip(*config.mtp_layers)
    return Decoder(build, config, block, pp_starts=pp_starts)


def build_mtp(build: Builder, config: DeepseekMoEConfig, attention: BuildAttention = MLAttention) -> MTPLayer:
    """Builds the MTP layer, which is stored as one more decoder layer."""
    layer = replace(build / "model.layers" / config.num_hidden_layers, layer=config.num_hidden_layers)
    require_mtp_layer(layer, "num_nextn_predict_layers", config.num_nextn_predict_layers)
    block = Block(attention(layer / "self_attn", config), build_moe(layer / "mlp", config))
    return MTPLayer(layer, config, layer, block, "shared_head.norm", feeds_on_normed=True)


FAMILY = Family(
    ("deepseek_v3",),
    ("DeepseekV3ForCausalLM",),
    DeepseekV3Config,
    build_deepseek,
    build_mtp=build_mtp,
    supports_cp=True,
)
