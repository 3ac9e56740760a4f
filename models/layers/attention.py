"""Grouped-query attention (GQA)."""

from collections.abc import Callable

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.rope import HeadNorm, rotate_and_store
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.rotary import build_rotary
from crossfeed.models.split import Split

Projection = Callable[[LinearInput], Tensor]


class GroupedQueryAttention:
    def __init__(
        self,
        build: Builder,
        config: GroupedQueryConfig,
        qkv: Projection,
        output: Projection,
        scale: float | None = None,
        norm: HeadNorm | None = None,
    ) -> None:
        """`qkv` and `output` are for this TP rank's heads, and `norm` is for all heads."""
        heads, kv_heads = split_heads(build, config)
        self._qkv, self.output = qkv, output
        self._norm = norm and norm._replace(weights=(heads + kv_heads).take(norm.weights))
        self._head_size = config.head_size
        self.scale = config.head_size**-0.5 if scale is None else scale
        self.rotary = build_rotary(build, config.rope_parameters, config.rotary_channels)
        self.cache = build.paged_state("kv", kv_heads, 2 * config.head_size, fp8=build.fp8.cache)

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        queries = self.project_and_store(hidden, batch)
        return self.output(paged_attention(queries, batch.state[self.cache], batch, self.scale).flatten(1))

    def project_and_store(self, hidden: LinearInput, batch: Batch) -> Tensor:
        """Returns the queries, [tokens, heads, head size]."""
        qkv = self._qkv(hidden).view(len(hidden), -1, self._head_size)
        return rotate_and_store(qkv, self.rotary, batch.state[self.cache], batch, self._norm)


def split_heads(build: Builder, config: GroupedQueryConfig) -> tuple[Split, Split]:
    """This TP rank's query heads, and the KV heads that they read."""
    return (
        build.tp.heads(config.num_attention_heads, "num_attention_heads"),
        build.tp.heads(config.kv_heads, "num_key_value_heads", repeat=True),
    )


def llama_projections(build: Builder, config: GroupedQueryConfig) -> tuple[Linear, Linear]:
    """Loads the QKV and the output projection, under their usual names."""
    query_width, kv_width = (heads * config.head_size for heads in split_heads(build, config))
    return (
        Linear.load(build, config.hidden_size, q_proj=query_width, k_proj=kv_width, v_proj=kv_width),
        Linear.load(build, query_width, o_proj=config.hidden_size),
    )


def head_norm(config: GroupedQueryConfig, query_weight: Tensor, key_weight: Tensor) -> HeadNorm:
    """Builds the QK norm. Each weight is [head size], or [heads, head size]."""
    heads = config.num_attention_heads
    weights = torch.empty(heads + config.kv_heads, config.head_size, device=query_weight.device)
    weights[:heads], weights[heads:] = query_weight, key_weight
    return HeadNorm(weights, config.rms_norm_eps)
