"""Grouped-query attention."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.config import GroupedQueryConfig
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.rope import rotate_and_store
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.rotary import rotary_frequencies


class GroupedQueryAttention:
    def __init__(self, build: Builder, config: GroupedQueryConfig, scale: float) -> None:
        size = config.head_size
        query_width, kv_width = config.num_attention_heads * size, config.kv_heads * size
        self._qkv = Linear.load(
            build, config.hidden_size, q_proj=query_width, k_proj=kv_width, v_proj=kv_width
        )
        self._output = Linear.load(build, query_width, o_proj=config.hidden_size)
        self._frequencies = rotary_frequencies(config.rope_parameters, size).to(build.device)
        self._cache = build.paged_state("kv", config.kv_heads, 2 * size)
        self._head_size = size
        self._scale = scale

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        cache = batch.state[self._cache]
        qkv = self._qkv(hidden).view(len(hidden), -1, self._head_size)
        queries = rotate_and_store(qkv, self._frequencies, cache, batch)
        return self._output(paged_attention(queries, cache, batch, self._scale).flatten(1))
