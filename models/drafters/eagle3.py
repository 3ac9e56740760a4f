"""EAGLE-3: a one-layer draft model with a checkpoint of its own, fed by the target's aux hidden states."""

from typing import Any, Literal

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.drafters.common import DraftHead, DraftKVCache, DraftModelConfig, draft_embedding
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.rope import rotate_and_store
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.mlp import GatedMLP
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.layers.rotary import build_rotary

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Config(DraftModelConfig):
    title = "EAGLE-3"
    renames = (*DraftModelConfig.renames, (r"^layers\.0\.", "midlayer."))

    model_type: Literal["llama"] = "llama"
    num_hidden_layers: Literal[1]
    norm_before_residual: bool = False
    norm_before_fc: Literal[False] = False
    norm_output: Literal[False] = False
    fc_norm: Literal[False] = False

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """The `speculators` format nests the layer's keys. SpecForge's `eagle_config` names layers by their outputs."""
        nested = keys.get("eagle_config") or {}
        aux = keys.get(_LAYER_IDS) or [layer + 1 for layer in nested.get(_LAYER_IDS) or ()]
        keys |= nested | (keys.get("transformer_layer_config") or {}) | {"aux_hidden_layers": aux or None}
        return {name: value for name, value in keys.items() if value is not None}


class Eagle3:
    """A Llama layer that attends over norm(embed(next token)) | norm(state). Replicated across TP ranks."""

    block = None

    def __init__(self, build: Builder, config: Eagle3Config) -> None:
        def norm(at: Builder) -> RMSNorm:
            return RMSNorm(at, hidden, config.rms_norm_eps)

        self._config, hidden, layer = config, config.hidden_size, build / "midlayer"
        self._fuse = Linear.load(build, config.aux_width, fc=hidden)
        self._embed = draft_embedding(build, config)
        self._token_norm, self._state_norm = norm(layer / "input_layernorm"), norm(layer / "hidden_norm")

        queries, keys = (heads * config.head_size for heads in (config.num_attention_heads, config.kv_heads))
        self._qkv = Linear.load(layer / "self_attn", 2 * hidden, q_proj=queries, k_proj=keys, v_proj=keys)
        self._output = Linear.load(layer / "self_attn", queries, o_proj=hidden)
        self._rotary = build_rotary(build, config.rope_parameters, config.rotary_channels)
        self._cache = DraftKVCache(build, config)

        self._mlp_norm, self._final_norm = norm(layer / "post_attention_layernorm"), norm(build / "norm")
        self._mlp = GatedMLP(layer / "mlp", hidden, config.intermediate_size)
        self._head = DraftHead(build, config)
        self.residual_shape = (hidden,)

    def first_state(self, output: Tensor) -> Tensor:
        return self._fuse(output[:, -self._config.aux_width :].contiguous()).contiguous()

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        assert residual is not None
        config, normed = self._config, self._state_norm(residual)
        qkv = self._qkv(torch.cat([self._token_norm(self._embed(batch.token_ids)), normed], dim=1))
        cache = self._cache.of(batch)
        queries = rotate_and_store(qkv.view(len(qkv), -1, config.head_size), self._rotary, cache, batch, None)
        attended = self._output(paged_attention(queries, cache, batch, config.head_size**-0.5).flatten(1))
        state = normed if config.norm_before_residual else residual
        return state.add_(self._mlp(self._mlp_norm.fused_add(state, attended, 1), batch))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._final_norm(hidden))
