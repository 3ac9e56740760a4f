"""DeepSeek V4's decoder layer: attention and MoE, each between hyper-connections."""

from typing import NamedTuple

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v4.config import DeepseekV4Config
from crossfeed.models.kernels.activation import GatedActivation
from crossfeed.models.kernels.hyper_connections import (
    HyperConnectionWeights,
    hc_post,
    hc_post_pre,
    hc_pre,
)
from crossfeed.models.layers.decoder import Sublayer
from crossfeed.models.layers.mlp import W123_NAMES
from crossfeed.models.layers.moe import LocalExperts, MixtureOfExperts, MoEGate, shared_experts
from crossfeed.models.parallel.parallel_state import TPGroup
from crossfeed.models.quantization.quantized import ActQuant


def build_moe(ffn: Builder, config: DeepseekV4Config, hashed: bool) -> Sublayer:
    """Builds a MoE layer. With `hashed`, the token's id picks the experts, and the gate only weights them."""
    weight = ffn.tensor_or_float32("gate.weight", config.experts, config.hidden_size)
    ffn.skip("gate.bias_vl")  # routes a vision model's image tokens
    if hashed:
        ffn.skip("gate.bias")
        table = ffn.indices("gate.tid2eid", config.vocab_size, config.num_experts_per_tok)
        gate = MoEGate(config, weight, by_token_id=table)
    else:
        gate = MoEGate(config, weight, bias=ffn.float32("gate.bias", config.experts))
    width, activation = config.moe_intermediate_size, GatedActivation(limit=config.swiglu_limit)
    experts = LocalExperts.load(ffn / "experts", config, width, W123_NAMES)
    return MixtureOfExperts(
        ffn, config, gate, experts, shared_experts(ffn, config, width, activation, W123_NAMES), activation
    )


def load_hc(
    build: Builder, config: DeepseekV4Config, name: str, final: bool = False
) -> HyperConnectionWeights:
    streams = config.hc_mult
    rows, kinds = (streams, 1) if final else (2 * streams + streams**2, 3)
    return HyperConnectionWeights(
        build.float32(f"hc_{name}_fn", rows, streams * config.hidden_size),
        build.float32(f"hc_{name}_base", rows),
        build.float32(f"hc_{name}_scale", kinds),
        config.rms_norm_eps,
        config.hc_eps,
        config.hc_sinkhorn_iters,
    )


class HyperConnected(NamedTuple):
    sublayer: Sublayer
    hc_weights: HyperConnectionWeights
    norm_weight: Tensor
    act_quant: ActQuant | None


def decoder_layer(
    layer: Builder, config: DeepseekV4Config, attention: Sublayer, hashed: bool = False
) -> list[HyperConnected]:
    sublayers = {"attn": attention, "ffn": build_moe(layer / "ffn", config, hashed)}
    hidden = config.hidden_size
    return [
        HyperConnected(
            sublayer,
            load_hc(layer, config, name),
            layer.tensor(f"{name}_norm.weight", hidden),
            layer.act_quant,
        )
        for name, sublayer in sublayers.items()
    ]


def run_sublayers(sublayers: list[HyperConnected], streams: Tensor, batch: Batch, tp: TPGroup) -> Tensor:
    first, *rest = sublayers
    hidden, mix = hc_pre(streams, first.hc_weights, first.norm_weight, first.act_quant)
    update = tp.all_reduce(first.sublayer(hidden, batch))
    for sublayer, hc_weights, norm_weight, act_quant in rest:
        streams, hidden, mix = hc_post_pre(streams, update, mix, hc_weights, norm_weight, act_quant)
        update = tp.all_reduce(sublayer(hidden, batch))
    return hc_post(streams, update, mix)
