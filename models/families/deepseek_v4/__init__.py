"""DeepSeek V4 (Flash and Pro): a residual of several streams, compressed attention, and experts in every layer."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v4.attention import Attention
from crossfeed.models.families.deepseek_v4.config import DeepseekV4Config
from crossfeed.models.family import Family
from crossfeed.models.kernels.activation import GatedActivation
from crossfeed.models.kernels.hyper_connections import HyperConnectionWeights, hc_head, hc_post, hc_pre
from crossfeed.models.layers.decoder import Sublayer
from crossfeed.models.layers.embedding import Vocabulary
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.mlp import NUMBERED
from crossfeed.models.layers.moe import LocalExperts, MixtureOfExperts, MoEGate, shared_experts
from crossfeed.models.layers.mtp import require_prediction_layer
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.parallel.parallel_state import TPGroup
from crossfeed.models.quantization.storage import SCALE


def mixture(ffn: Builder, config: DeepseekV4Config, hashed: bool) -> Sublayer:
    """In a hashed layer the token's id alone picks the experts. The router still weighs them."""
    weight = ffn.unrounded("gate.weight", config.experts, config.hidden_size)
    if hashed:
        router = MoEGate(
            config,
            weight,
            by_token_id=ffn.indices("gate.tid2eid", config.vocab_size, config.num_experts_per_tok),
        )
    else:
        router = MoEGate(config, weight, bias=ffn.float32("gate.bias", config.experts))
    width, gating = config.moe_intermediate_size, GatedActivation(limit=config.swiglu_limit)
    experts = LocalExperts.load(ffn / "experts", config, width, NUMBERED)
    return MixtureOfExperts(
        ffn, config, router, experts, shared_experts(ffn, config, width, gating, NUMBERED), gating
    )


def mixer(build: Builder, config: DeepseekV4Config, name: str, final: bool = False) -> HyperConnectionWeights:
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
    mixer: HyperConnectionWeights
    gain: Tensor


def decoder_layer(layer: Builder, config: DeepseekV4Config, ratio: int, hashed: bool) -> list[HyperConnected]:
    sublayers: dict[str, Sublayer] = {
        "attn": Attention(layer / "attn", config, ratio),
        "ffn": mixture(layer / "ffn", config, hashed),
    }
    return [
        HyperConnected(
            sublayer, mixer(layer, config, name), layer.tensor(f"{name}_norm.weight", config.hidden_size)
        )
        for name, sublayer in sublayers.items()
    ]


def through(layer: list[HyperConnected], streams: Tensor, batch: Batch, shards: TPGroup) -> Tensor:
    for sublayer, stream_mixer, gain in layer:
        hidden, mix = hc_pre(streams, stream_mixer, gain)
        streams = hc_post(streams, shards.sum(sublayer(hidden, batch)), mix)
    return streams


class DeepseekV4:
    def __init__(self, build: Builder, config: DeepseekV4Config) -> None:
        build.skip("mtp")
        self._vocabulary = Vocabulary(build, config, "embed", "head")
        self.residual_shape = (config.hc_mult, config.hidden_size)
        self._part, self._taps, self._predicts = build.parallel, build.taps, build.speculation.method == "mtp"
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
            self._final_mixer = mixer(build, config, "head", final=True)
            self._final_gain = build.tensor("norm.weight", config.hidden_size)

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        """A tap is the mean of the streams. The prediction layer takes them all."""
        streams = residual
        if streams is None:
            streams = self._vocabulary.embed(batch.token_ids)[:, None].repeat(1, self.residual_shape[0], 1)
        tapped = [streams.mean(1) for tap in self._taps if tap == 0]
        for done, layer in enumerate(self._layers, 1):
            streams = through(layer, streams, batch, self._part.tp)
            tapped += [streams.mean(1) for tap in self._taps if tap == done]
        if not self._part.is_last:
            return streams
        hidden = hc_head(streams, self._final_mixer, self._final_gain)
        tapped += [streams.flatten(1)] if self._predicts else []
        return torch.cat([hidden, *tapped], dim=1) if tapped else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.head(hidden[:, : self.residual_shape[1]].contiguous())


class Predictor:
    """Each stream is project(norm(stream)) + project(norm(embed(next token))). A window-only layer follows."""

    def __init__(self, build: Builder, config: DeepseekV4Config) -> None:
        layer, hidden = replace(build / "mtp.0", layer=config.num_hidden_layers), config.hidden_size
        require_prediction_layer(layer, "num_nextn_predict_layers", config.num_nextn_predict_layers)
        self._vocabulary, self._shards = build.vocabulary, build.shards
        self._token_norm = RMSNorm(layer / "enorm", hidden, config.rms_norm_eps)
        self._stream_norm = RMSNorm(layer / "hnorm", hidden, config.rms_norm_eps)
        self._from_token = Linear.load(layer, hidden, e_proj=hidden)
        self._from_stream = Linear.load(layer, hidden, h_proj=hidden)
        self._layer = decoder_layer(layer, config, ratio=0, hashed=False)
        self._final_mixer = mixer(layer, config, "head", final=True)
        self._final_gain = layer.tensor("norm.weight", hidden)
        self.residual_shape = (config.hc_mult, hidden)

    def first_state(self, output: Tensor) -> Tensor:
        return output[:, self.residual_shape[1] :].contiguous().view(-1, *self.residual_shape)

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        assert residual is not None
        token = self._from_token(self._token_norm(self._vocabulary.embed(batch.token_ids)))
        streams = self._from_stream(self._stream_norm(residual).flatten(0, 1)).reshape(residual.shape)
        return through(self._layer, streams + token[:, None], batch, self._shards)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.head(hc_head(hidden, self._final_mixer, self._final_gain))


FAMILY = Family(
    ("deepseek_v4",),
    ("DeepseekV4ForCausalLM",),
    DeepseekV4Config,
    DeepseekV4,
    predictor=Predictor,
    renames=(
        (r"\.scale$", f".{SCALE}"),
        # As transformers saves them.
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
)
