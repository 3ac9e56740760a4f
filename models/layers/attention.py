"""Grouped-query attention."""

from collections.abc import Callable

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.rope import HeadNorm, rotate_and_store
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.rotary import build_rotary

Projection = Callable[[Tensor], Tensor]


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
        self._qkv, self.output, self._norm = qkv, output, norm
        self._head_size = config.head_size
        self.scale = config.head_size**-0.5 if scale is None else scale
        self.rotary = build_rotary(build, config.rope_parameters, config.rotary_channels)
        self.cache = build.paged_state("kv", config.kv_heads, 2 * config.head_size)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        queries = self.project_and_store(hidden, batch)
        return self.output(paged_attention(queries, batch.state[self.cache], batch, self.scale).flatten(1))

    def project_and_store(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Returns the queries, [tokens, heads, head size]."""
        qkv = self._qkv(hidden).view(len(hidden), -1, self._head_size)
        return rotate_and_store(qkv, self.rotary, batch.state[self.cache], batch, self._norm)


def llama_projections(build: Builder, config: GroupedQueryConfig) -> tuple[Linear, Linear]:
    """The input and the output projection, under their usual names."""
    query_width, kv_width = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    return (
        Linear.load(build, config.hidden_size, q_proj=query_width, k_proj=kv_width, v_proj=kv_width),
        Linear.load(build, query_width, o_proj=config.hidden_size),
    )


def head_norm(config: GroupedQueryConfig, query_gain: Tensor, key_gain: Tensor) -> HeadNorm:
    """Each gain is [head size], or [heads, head size]."""
    heads = config.num_attention_heads
    gains = torch.empty(heads + config.kv_heads, config.head_size, device=query_gain.device)
    gains[:heads], gains[heads:] = query_gain, key_gain
    return HeadNorm(gains, config.rms_norm_eps)
