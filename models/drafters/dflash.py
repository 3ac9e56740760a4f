"""DFlash: a block drafter of Qwen3 layers. Each mask token of a block predicts the token at its own position."""

from dataclasses import replace
from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.drafters.common import DraftHead, DraftKVCache, DraftModelConfig, draft_embedding
from crossfeed.models.kernels.act_quant import LinearInput, unquantized
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.rope import rotate_and_store
from crossfeed.models.layers.attention import head_norm
from crossfeed.models.layers.decoder import Sublayer
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.mlp import GatedMLP
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.layers.rotary import build_rotary
from crossfeed.models.model import BlockDrafting

_MAX_GQA_GROUP = 32  # more query heads for a KV head would not fit the decode kernel's registers


class DFlashConfig(DraftModelConfig):
    title = "DFlash"

    block_size: int = Field(ge=2)
    mask_token_id: NonNegativeInt
    target_layer_ids: list[int] = Field(min_length=1)  # it takes these layers' outputs
    is_neox_style: bool = True
    layer_types: list[Literal["full_attention"]] | None = None
    use_swa: Literal[False] = False
    causal: Literal[False] = False
    is_causal: Literal[False] = False
    causal_head: Literal[False] = False
    sample_from_anchor: Literal[False] = False
    attention_value_scale: None = None
    input_embedding_scale: Literal[1] = 1
    logit_scale: Literal[1] = 1
    markov_rank: None = None  # a DSpark drafter's
    selector_rank: None = None  # DFlash 2's

    @property
    def trained_drafts(self) -> int:
        return self.block_size - 1

    @classmethod
    def normalize_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """The `speculators` format nests the layers' keys, and names the target's layers by their inputs."""
        for section in ("dflash_config", "transformer_layer_config"):
            keys |= {name: value for name, value in (keys.get(section) or {}).items() if value is not None}
        if inputs := keys.get("aux_hidden_state_layer_ids"):
            keys["target_layer_ids"] = [layer - 1 for layer in inputs]
        keys["aux_hidden_layers"] = [layer + 1 for layer in keys.get("target_layer_ids") or ()]
        return {name: value for name, value in keys.items() if value is not None}

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if self.mask_token_id >= self.vocab_size:
            raise ValueError(f"mask_token_id, {self.mask_token_id}, is not in the vocabulary")
        if self.target_layer_ids != sorted(self.target_layer_ids):
            raise ValueError(f"target_layer_ids, {self.target_layer_ids}, are not in rising order")
        return self


class DFlashAttention:
    """Every row of a block attends to the whole context, and to the whole block."""

    def __init__(self, build: Builder, config: DFlashConfig) -> None:
        hidden, heads, self._head_size = config.hidden_size, config.num_attention_heads, config.head_size
        query_width, kv_width = heads * config.head_size, config.kv_heads * config.head_size
        self._queries = Linear.load(build, hidden, q_proj=query_width)
        self._kv = Linear.load(build, hidden, k_proj=kv_width, v_proj=kv_width)
        self._output = Linear.load(build, query_width, o_proj=hidden)
        self._norm = head_norm(config, *(build.tensor(f"{x}_norm.weight", config.head_size) for x in "qk"))
        self._key_norm = self._norm._replace(weights=self._norm.weights[heads:])
        self._rotary = build_rotary(
            build, config.rope_parameters, config.rotary_channels, adjacent=not config.is_neox_style
        )
        self._cache = DraftKVCache(build, config)
        size = self._block_size = build.speculation.block_size
        # Rows that see the same keys run as one token with more query heads, which reads those keys once.
        most = max(1, _MAX_GQA_GROUP * config.kv_heads // heads)
        self._rows_per_token = max(rows for rows in range(1, most + 1) if size % rows == 0)

    def store_context(self, states: Tensor, batch: Batch) -> None:
        kv = self._kv(states).view(len(states), -1, self._head_size)
        rotate_and_store(kv, self._rotary, self._cache.of(batch), batch, self._key_norm)

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        cache, rows, size = self._cache.of(batch), self._rows_per_token, self._head_size
        qkv = torch.cat([self._queries(hidden), self._kv(hidden)], dim=1).view(len(hidden), -1, size)
        queries = rotate_and_store(qkv, self._rotary, cache, batch, self._norm)
        # [tokens, kv heads, rows, GQA group, head size]
        grouped = queries.reshape(len(hidden) // rows, rows, cache.shape[1], -1, size).transpose(1, 2)
        ends = batch.block_ends(self._block_size, repeats=self._block_size // rows)
        attended = paged_attention(grouped.flatten(1, 3), cache, ends, size**-0.5)
        return self._output(attended.reshape(grouped.shape).transpose(1, 2).reshape(len(hidden), -1))


class DFlash:
    """All layers make their context KV from the same states, norm(fc(aux hidden states)). Replicated under TP."""

    def __init__(self, build: Builder, config: DFlashConfig) -> None:
        def norm(at: Builder) -> RMSNorm:
            return RMSNorm(at, hidden, config.rms_norm_eps)

        hidden, self._aux_width = config.hidden_size, config.aux_width
        self._fuse = Linear.load(build, config.aux_width, fc=hidden)
        self._context_norm = norm(build / "hidden_norm")
        self._embed, self._head = draft_embedding(build, config), build.embed_and_head[1]
        is_reduced = config.draft_vocab_size not in (None, config.vocab_size)
        if is_reduced or not config.has_targets_width or build.stored_shape("lm_head.weight"):
            self._head = DraftHead(build, config)
        self._attentions: list[DFlashAttention] = []
        self._sublayers: list[Sublayer] = []
        self._norms = []
        for number in range(config.num_hidden_layers):
            layer = replace(build / "layers" / number, layer=build.layer + number)
            self._attentions.append(DFlashAttention(layer / "self_attn", config))
            self._sublayers += [
                self._attentions[-1],
                GatedMLP(layer / "mlp", hidden, config.intermediate_size),
            ]
            self._norms += [norm(layer / "input_layernorm"), norm(layer / "post_attention_layernorm")]
        self._norms.append(norm(build / "norm"))
        self.residual_shape = (hidden,)
        self.block = BlockDrafting(
            config.num_hidden_layers, config.mask_token_id, hidden, self._store_context
        )

    def first_state(self, output: Tensor) -> Tensor:
        return self._context_norm(self._fuse(output[:, -self._aux_width :].contiguous()))

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        residual = self._embed(batch.token_ids)
        hidden = self._norms[0].before_linear(residual)
        for sublayer, next_norm in zip(self._sublayers, self._norms[1:], strict=True):
            hidden = next_norm.fused_add(residual, sublayer(hidden, batch), 1)
        return unquantized(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def _store_context(self, batch: Batch, states: Tensor) -> None:
        for attention in self._attentions:
            attention.store_context(states, batch)
