"""DeepSeek V4 (Flash and Pro): hyper-connections (mHC), compressed attention, and MoE in every layer."""

from dataclasses import replace
from itertools import chain, pairwise

import torch
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.deepseek_v4.attention import DeepseekV4Attention
from crossfeed.models.families.deepseek_v4.config import DeepseekV4Config
from crossfeed.models.families.deepseek_v4.dspark import DSpark
from crossfeed.models.families.deepseek_v4.layer import decoder_layer, load_hc, run_sublayers
from crossfeed.models.family import Family
from crossfeed.models.kernels.hyper_connections import (
    hc_head,
)
from crossfeed.models.layers.embedding import VocabParallelEmbedAndHead
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.mtp import require_mtp_layer
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.quantization.storage import SCALE


class DeepseekV4:
    def __init__(self, build: Builder, config: DeepseekV4Config) -> None:
        build.skip("mtp", "vision", "aligner", "image_start", "image_end", "image_newline", "image_pad")
        self._embed_and_head = VocabParallelEmbedAndHead(build, config, "embed", "head")
        self.residual_shape = (config.hc_mult, config.hidden_size)
        self._parallel, self._aux_layers = build.parallel, build.aux_hidden_layers
        if build.speculation.method == "dspark":
            self._aux_layers = tuple(layer + 1 for layer in config.dspark_target_layer_ids)
        self._has_mtp = build.speculation.method == "mtp"
        self._layers = [
            layer.finish_layer(
                decoder_layer(
                    layer,
                    config,
                    DeepseekV4Attention(layer / "attn", config, config.compress_ratios[layer.layer]),
                    hashed=config.mlp_layer_types[layer.layer] == "hash_moe",
                )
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

    block = None

    def __init__(self, build: Builder, config: DeepseekV4Config) -> None:
        layer, hidden = replace(build / "mtp.0", layer=config.num_hidden_layers), config.hidden_size
        if config.dspark_block_size:
            raise SetupError(
                "speculation.method: mtp needs an MTP layer, but this checkpoint has a DSpark drafter instead. "
                "Use dspark or auto"
            )
        require_mtp_layer(layer, "num_nextn_predict_layers", config.num_nextn_predict_layers)
        (self._embed, self._head), self._tp = build.embed_and_head, build.tp
        self._token_norm = RMSNorm(layer / "enorm", hidden, config.rms_norm_eps)
        self._stream_norm = RMSNorm(layer / "hnorm", hidden, config.rms_norm_eps)
        self._from_token = Linear.load(layer, hidden, e_proj=hidden)
        self._from_stream = Linear.load(layer, hidden, h_proj=hidden)
        self._layer = decoder_layer(layer, config, DeepseekV4Attention(layer / "attn", config, ratio=0))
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
    build_dspark=DSpark,
    attention_type="sparse",
    renames=(
        (r"\.scale$", f".{SCALE}"),
        # As transformers saves them.
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
)
