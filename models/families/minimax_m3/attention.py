"""MiniMax M3's attention: GQA, and in most layers only within the blocks that index heads choose."""

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.builder import Builder
from crossfeed.models.families.minimax_m3.config import MiniMaxM3Config, SparseAttentionConfig
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.act_quant import LinearInput
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.block_sparse import (
    BlockSparseConfig,
    block_sparse_attention,
    select_blocks,
    unite_blocks,
)
from crossfeed.models.kernels.paged_cache import store
from crossfeed.models.kernels.rope import rotate
from crossfeed.models.layers.attention import (
    GroupedQueryAttention,
    gqa_with_layer_qk_norm,
    head_norm,
    llama_projections,
    split_heads,
)
from crossfeed.models.layers.linear import Linear
from crossfeed.models.layers.norm import RMSNorm
from crossfeed.models.split import Size


def dense_attention(build: Builder, config: MiniMaxM3Config) -> GroupedQueryAttention:
    if config.qk_norm_type == "per_layer":
        return gqa_with_layer_qk_norm(build, config)
    qkv, output = llama_projections(build, config)
    size, head_counts = config.head_size, {"q_norm": config.num_attention_heads, "k_norm": config.kv_heads}

    def norm_weight(name: str, heads: int) -> Tensor:
        flat = build.stored_shape(f"{name}.weight") == (heads * size,)
        shape = (size,) if config.qk_norm_type == "per_head" else (heads * size,) if flat else (heads, size)
        stored = build.float32(f"{name}.weight", *shape).view(-1, size)
        return stored.add_(1) if config.use_gemma_norm else stored

    norm = head_norm(config, *(norm_weight(name, heads) for name, heads in head_counts.items()))
    return GroupedQueryAttention(build, config, qkv, output, norm=norm)


class BlockSparseAttention:
    """The index heads share one key per token. With index values, they also attend over the whole context."""

    def __init__(
        self, build: Builder, config: MiniMaxM3Config, index: SparseAttentionConfig, has_values: bool
    ) -> None:
        self._main = dense_attention(build, config)
        _, kv_heads = split_heads(build, config)
        heads = kv_heads * (index.heads // config.kv_heads)  # the index heads of this TP rank's KV heads
        self._heads, self._size, self._kv_heads = len(heads), index.size, len(kv_heads)
        self._copies = build.tp.size * len(heads) // index.heads  # TP ranks that hold each index head
        self._sparse_config = BlockSparseConfig(
            index.block_size,
            index.top_k,
            index.sparse_init_block,
            index.local_blocks,
            index.sparse_score_type,
        )
        widths: dict[str, Size] = {"index_q_proj": heads * index.size, "index_k_proj": index.size}
        self._query_norm, self._key_norm = (
            RMSNorm(build / name, index.size, config.rms_norm_eps, config.use_gemma_norm)
            for name in ("index_q_norm", "index_k_norm")
        )
        self._index_output = None
        if has_values:
            widths["index_v_proj"] = index.size
            self._index_output = Linear.load(build, heads * index.size, index_o_proj=config.hidden_size)
            self._cache = build.paged_state("index_keys_and_values", None, 2 * index.size)
        else:
            self._cache = build.paged_state("index_keys", None, index.size)
        self._index_input = Linear.load(build, config.hidden_size, **widths)

    def __call__(self, hidden: LinearInput, batch: Batch) -> Tensor:
        main, index_cache, index_scale = self._main, batch.state[self._cache], self._size**-0.5
        queries = main.project_and_store(hidden, batch)
        index_queries = self._project_and_store_index(hidden, batch)
        blocks = unite_blocks(
            select_blocks(index_queries, index_cache, batch, index_scale, self._sparse_config), self._kv_heads
        )
        attended = block_sparse_attention(
            queries, batch.state[main.cache], batch, main.scale, blocks, self._sparse_config.size
        )
        output = main.output(attended.flatten(1))
        if self._index_output is None:
            return output
        over_context = paged_attention(index_queries, index_cache, batch, index_scale)
        return ops.add_scaled_(output, self._index_output(over_context.flatten(1)), 1 / self._copies)

    def _project_and_store_index(self, hidden: LinearInput, batch: Batch) -> Tensor:
        """Returns the index queries, [tokens, index heads, size]."""
        projected, rotary = self._index_input(hidden).view(len(hidden), -1, self._size), self._main.rotary
        queries = self._query_norm(projected[:, : self._heads])
        key = self._key_norm(projected[:, self._heads : self._heads + 1])
        for vectors in (queries, key):
            rotate(vectors[..., : rotary.channels], rotary, batch.positions)
        entry = key if self._index_output is None else torch.cat([key, projected[:, -1:]], dim=1)
        store(entry.flatten(1), batch.state[self._cache], batch)
        return queries
