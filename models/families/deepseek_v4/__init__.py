"""DeepSeek V4 (Flash and Pro): a residual of several streams, compressed attention, and experts in every layer."""

from typing import NamedTuple

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v4.attention import Attention
from crossfeed.models.families.deepseek_v4.config import DeepseekV4Config
from crossfeed.models.family import Family
from crossfeed.models.kernels.activation import Gating
from crossfeed.models.kernels.streams import Mixer, collapse_streams, read_streams, write_streams
from crossfeed.models.layers.decoder import Sublayer
from crossfeed.models.layers.embedding import Vocabulary
from crossfeed.models.layers.experts import LocalExperts, MixtureOfExperts, Router, shared_experts
from crossfeed.models.layers.mlp import NUMBERED
from crossfeed.models.storage import SCALE


def mixture(ffn: Builder, config: DeepseekV4Config, hashed: bool) -> Sublayer:
    """In a hashed layer the token's id alone picks the experts. The router still weighs them."""
    weight = ffn.unrounded("gate.weight", config.experts, config.hidden_size)
    if hashed:
        router = Router(
            config,
            weight,
            by_token_id=ffn.indices("gate.tid2eid", config.vocab_size, config.num_experts_per_tok),
        )
    else:
        router = Router(config, weight, bias=ffn.float32("gate.bias", config.experts))
    width, gating = config.moe_intermediate_size, Gating(limit=config.swiglu_limit)
    experts = LocalExperts.load(ffn / "experts", config, width, NUMBERED)
    return MixtureOfExperts(
        ffn, config, router, experts, shared_experts(ffn, config, width, gating, NUMBERED), gating
    )


def mixer(build: Builder, config: DeepseekV4Config, name: str, final: bool = False) -> Mixer:
    streams = config.hc_mult
    rows, kinds = (streams, 1) if final else (2 * streams + streams**2, 3)
    return Mixer(
        build.float32(f"hc_{name}_fn", rows, streams * config.hidden_size),
        build.float32(f"hc_{name}_base", rows),
        build.float32(f"hc_{name}_scale", kinds),
        config.rms_norm_eps,
        config.hc_eps,
        config.hc_sinkhorn_iters,
    )


class HyperConnected(NamedTuple):
    sublayer: Sublayer
    mixer: Mixer
    gain: Tensor


class DeepseekV4:
    def __init__(self, build: Builder, config: DeepseekV4Config) -> None:
        build.skip("mtp")
        self._vocabulary = Vocabulary(build, config, "embed", "head")
        self.residual_shape = (config.hc_mult, config.hidden_size)
        self._part = build.part
        self._sublayers = []
        for layer in (build / "layers").layers(config.num_hidden_layers):
            number = layer.layer
            sublayers: dict[str, Sublayer] = {
                "attn": Attention(layer / "attn", config, config.compress_ratios[number]),
                "ffn": mixture(layer / "ffn", config, hashed=config.mlp_layer_types[number] == "hash_moe"),
            }
            for name, sublayer in sublayers.items():
                gain = layer.tensor(f"{name}_norm.weight", config.hidden_size)
                self._sublayers.append(HyperConnected(sublayer, mixer(layer, config, name), gain))
        if build.part.is_last:
            self._final_mixer = mixer(build, config, "head", final=True)
            self._final_gain = build.tensor("norm.weight", config.hidden_size)

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        streams = residual
        if streams is None:
            streams = self._vocabulary.embed(batch.token_ids)[:, None].repeat(1, self.residual_shape[0], 1)
        for sublayer, stream_mixer, gain in self._sublayers:
            hidden, mix = read_streams(streams, stream_mixer, gain)
            streams = write_streams(streams, self._part.shards.sum(sublayer(hidden, batch)), mix)
        return (
            collapse_streams(streams, self._final_mixer, self._final_gain) if self._part.is_last else streams
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.head(hidden)


FAMILY = Family(
    ("deepseek_v4",),
    ("DeepseekV4ForCausalLM",),
    DeepseekV4Config,
    DeepseekV4,
    renames=(
        (r"\.scale$", f".{SCALE}"),
        # As transformers saves them.
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
)
