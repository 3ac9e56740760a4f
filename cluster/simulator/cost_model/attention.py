"""The bytes and operations of a rank's attention kernels, from the states that its layers declare."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from crossfeed.cluster.simulator.cost_model.kernel_times import KernelTimes
from crossfeed.core.kv_cache.state_layout import ITEM_BYTES, PACKED, PagedState, RingState, State
from crossfeed.models.config import ModelConfig
from crossfeed.models.families.deepseek_v4.config import SPARSE_RATIO, DeepseekV4Config
from crossfeed.models.families.minimax_m3.config import MiniMaxM3Config
from crossfeed.models.layers.mla import MLAConfig

_TOP_K_BYTES_PER_SCORE = 12  # assumed: a float32 score is written once, and the selection reads it twice
_QUERY_BYTES_PER_MAC = 2  # a query is read, and its output written


class AttentionKernel(NamedTuple):
    """One kind of attention, or an indexer, in each of `layers`."""

    decode: str  # the kernels' names in the table
    prefill: str
    layers: int
    key_bytes: float
    decode_macs: float  # for a query and a key
    prefill_macs: float
    tokens_per_key: int = 1
    max_keys: float = math.inf  # that a query attends to, beside the window
    window: int = 0
    prefix_macs: float = 0  # for each token before a chunk, whose latent MLA expands again
    selects: bool = False  # whether a top-k follows
    fp8_share: float = 0

    def keys(self, context: float) -> float:
        return min(context / self.tokens_per_key, self.max_keys) + min(context, self.window)

    def decode_seconds(self, times: KernelTimes, queries: float, context: float) -> float:
        """`context` is the queries' mean."""
        pairs = queries * self.keys(context)
        memory = pairs * self.key_bytes * times.byte_seconds
        return self._seconds(times, self.decode, memory, pairs * self.decode_macs, pairs)

    def prefill_seconds(self, times: KernelTimes, queries: float, context: float, cp_size: int) -> float:
        """The queries count as one chunk, whose tokens share the keys that they read."""
        pairs = queries * self.keys(context) / cp_size
        read = min(pairs, (context + queries / 2) / self.tokens_per_key) * self.key_bytes
        memory = (read + queries / cp_size * self.prefill_macs * _QUERY_BYTES_PER_MAC) * times.byte_seconds
        macs = pairs * self.prefill_macs + max(context - queries / 2, 0) * self.prefix_macs
        return self._seconds(times, self.prefill, memory, macs, pairs)

    def _seconds(self, times: KernelTimes, kernel: str, memory: float, macs: float, pairs: float) -> float:
        top_k = self.selects * pairs * _TOP_K_BYTES_PER_SCORE * times.byte_seconds
        return self.layers * (times.seconds(kernel, memory, macs * times.mac_seconds(self.fp8_share)) + top_k)


def attention_kernels(config: ModelConfig, states: Sequence[State], tp_size: int) -> list[AttentionKernel]:
    """`states` are a TP rank's, over all layers."""
    heads = config.num_attention_heads / tp_size
    kernels = [
        kernel
        for state in states
        if isinstance(state, PagedState)
        for kernel in _of_paged(config, state, heads)
    ]
    for state in states:
        if isinstance(state, RingState) and isinstance(config, DeepseekV4Config) and state.name == "window":
            alone = config.compress_ratios[: config.num_hidden_layers].count(0)
            kernels.append(_compressed(config, alone, state.width * ITEM_BYTES[state.dtype], heads, 1, 0))
    return [kernel for kernel in kernels if kernel.layers]


def _of_paged(config: ModelConfig, state: PagedState, heads: float) -> list[AttentionKernel]:
    layers, ratio, is_fp8 = len(state.layers), state.tokens_per_entry, state.dtype == PACKED
    key_bytes = (state.heads or 1) * state.width * ITEM_BYTES[state.dtype]
    top_k, suffix = getattr(config, "index_topk", None), "_fp8" * is_fp8
    sparse = config.sparse_attention_config if isinstance(config, MiniMaxM3Config) else None

    if state.name.startswith("index_keys") and sparse:
        macs = sparse.heads * heads / config.num_attention_heads * state.width
        return [AttentionKernel("block_sparse_decode", "block_sparse_prefill", layers, key_bytes, macs, macs)]
    if state.name == "index_keys":  # every TP rank scores all heads
        macs, name = (
            getattr(config, "index_n_heads", 1) * getattr(config, "index_head_dim", 1),
            f"indexer{suffix}",
        )
        return [
            AttentionKernel(name, name, layers, key_bytes, macs, macs, ratio, selects=True, fp8_share=is_fp8)
        ]
    if isinstance(config, DeepseekV4Config):
        max_keys = config.index_topk if ratio == SPARSE_RATIO else math.inf
        return [_compressed(config, layers, key_bytes, heads, ratio, max_keys)]
    if isinstance(config, MLAConfig):
        absorbed = heads * (2 * config.kv_lora_rank + config.qk_rope_head_dim)
        if top_k:
            return [
                AttentionKernel("sparse_mla", "sparse_mla", layers, key_bytes, absorbed, absorbed, 1, top_k)
            ]
        up = heads * (config.qk_nope_head_dim + config.v_head_dim)
        expanded = up + heads * config.qk_rope_head_dim
        kernel = AttentionKernel(f"mla_decode{suffix}", "mla_prefill", layers, key_bytes, absorbed, expanded)
        return [kernel._replace(prefix_macs=up * config.kv_lora_rank)]

    macs = heads * 2 * getattr(config, "head_size", state.width // 2)
    dense = AttentionKernel(f"gqa_decode{suffix}", f"gqa_prefill{suffix}", layers, key_bytes, macs, macs)
    if not sparse:
        return [dense]
    in_blocks = dense._replace(
        decode="block_sparse_decode",
        prefill="block_sparse_prefill",
        layers=sum(map(sparse.is_sparse, state.layers)),
        max_keys=sparse.top_k * sparse.block_size,
    )
    return [dense._replace(layers=layers - in_blocks.layers), in_blocks]


def _compressed(
    config: DeepseekV4Config, layers: int, key_bytes: int, heads: float, ratio: int, max_keys: float
) -> AttentionKernel:
    macs, name = heads * 2 * config.head_dim, "sparse_mla"
    return AttentionKernel(name, name, layers, key_bytes, macs, macs, ratio, max_keys, config.sliding_window)
