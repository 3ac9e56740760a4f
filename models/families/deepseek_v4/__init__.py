"""DeepSeek V4 (Flash and Pro): hyper-connections (mHC), compressed attention, and MoE in every layer."""

from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v4.attention import DeepseekV4Attention
from crossfeed.models.families.deepseek_v4.config import DeepseekV4Config
from crossfeed.models.family import Family
from crossfeed.models.kernels.activation import GatedActivation
from crossfeed.models.kernels.hyper_connections import (
    HyperConnectionWeights,
    hc_head,
    hc_post,
    hc_post_pre,
    hc_pre,
)
from crossfeed.models.layers.decoder import Sublayer
from crossfeed.models.layers.embedding import VocabParallelEmbedAndHead
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.mlp import W123_NAMES
from crossfeed.models.layers.moe import LocalExperts, MixtureOfExperts, MoEGate, shared_experts
from crossfeed.models.layers.mtp import require_mtp_layer
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.parallel.parallel_state import TPGroup
from crossfeed.models.quantization.quantized import ActQuant
from crossfeed.models.quantization.storage import SCALE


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


def decoder_layer(layer: Builder, config: DeepseekV4Config, ratio: int, hashed: bool) -> list[HyperConnected]:
    sublayers: dict[str, Sublayer] = {
        "attn": DeepseekV4Attention(layer / "attn", config, ratio),
        "ffn": build_moe(layer / "ffn", config, hashed),
    }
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


class DeepseekV4:
    def __init__(self, build: Builder, config: DeepseekV4Config) -> None:
        build.skip("mtp", "vision", "aligner", "image_start", "image_end", "image_newline", "image_pad")
        self._embed_and_head = VocabParallelEmbedAndHead(build, config, "embed", "head")
        self.residual_shape = (config.hc_mult, config.hidden_size)
        self._parallel, self._aux_layers = build.parallel, build.aux_hidden_layers
        self._has_mtp = build.speculation.method == "mtp"
        self._layers = [
            decoder_layer(
                layer,
                config,
                config.compress_ratios[layer.layer],
                hashed=config.mlp_layer_types[layer.layer] == "hash_moe",
            )
            for layer in (build / "layers").layers(config.num_hidden_layers)
        ]
        if build.parallel.is_last:
            self._head_hc_weights = load_hc(build, config, "head", final=True)
            self._final_norm_weight = build.tensor("norm.weight", config.hidden_size)

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        """An aux hidden state is the mean of the residual streams. The MTP layer takes every stream."""
        streams = residual
        if streams is None:
            embedded = self._embed_and_head.embed(batch.token_ids)
            streams = embedded[:, None].repeat(1, self.residual_shape[0], 1)
        aux_states = [streams.mean(1) for aux in self._aux_layers if aux == 0]
        stops = {0, len(self._layers), *(aux for aux in self._aux_layers if aux < len(self._layers))}
        for start, done in pairwise(sorted(stops)):
            streams = run_sublayers([*chain(*self._layers[start:done])], streams, batch, self._parallel.tp)
            aux_states += [streams.mean(1) for aux in self._aux_layers if aux == done]
        if not self._parallel.is_last:
            return streams
        hidden = hc_head(streams, self._head_hc_weights, self._final_norm_weight)
        aux_states += [streams.flatten(1)] if self._has_mtp else []
        return torch.cat([hidden, *aux_states], dim=1) if aux_states else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._embed_and_head.head(hidden[:, : self.residual_shape[1]].contiguous())


class DeepseekV4MTP:
    """Each stream is project(norm(stream)) + project(norm(embed(next token))). A window-only layer follows."""

    def __init__(self, build: Builder, config: DeepseekV4Config) -> None:
        layer, hidden = replace(build / "mtp.0", layer=config.num_hidden_layers), config.hidden_size
        if config.dspark_block_size:
            raise SetupError(
                "speculation.method: mtp needs an MTP layer, but this checkpoint has a DSpark drafter instead. "
                "Use ngram or eagle3, or --engine vllm"
            )
        require_mtp_layer(layer, "num_nextn_predict_layers", config.num_nextn_predict_layers)
        (self._embed, self._head), self._tp = build.embed_and_head, build.tp
        self._token_norm = RMSNorm(layer / "enorm", hidden, config.rms_norm_eps)
        self._stream_norm = RMSNorm(layer / "hnorm", hidden, config.rms_norm_eps)
        self._from_token = Linear.load(layer, hidden, e_proj=hidden)
        self._from_stream = Linear.load(layer, hidden, h_proj=hidden)
        self._layer = decoder_layer(layer, config, ratio=0, hashed=False)
        self._head_hc_weights = load_hc(layer, config, "head", final=True)
        self._final_norm_weight = layer.tensor("norm.weight", hidden)
        self.residual_shape = (config.hc_mult, hidden)

    def first_state(self, output: Tensor) -> Tensor:
        return output[:, self.residual_shape[1] :].contiguous().view(-1, *self.residual_shape)

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        assert residual is not None
        token = self._from_token(self._token_norm(self._embed(batch.token_ids)))
        streams = self._from_stream(self._stream_norm(residual).flatten(0, 1)).reshape(residual.shape)
        return run_sublayers(self._layer, streams + token[:, None], batch, self._tp)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hc_head(hidden, self._head_hc_weights, self._final_norm_weight))


FAMILY = Family(
    ("deepseek_v4",),
    ("DeepseekV4ForCausalLM",),
    DeepseekV4Config,
    DeepseekV4,
    build_mtp=DeepseekV4MTP,
    renames=(
        (r"\.scale$", f".{SCALE}"),
        # As transformers saves them.
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
)
