"""Indexer logits: scores a token's candidates, which are cache entries or blocks of them, by their index keys."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.block_sparse import BlockSparseConfig
from crossfeed.models.kernels.triton.attention.sparse_decode import contiguous_rows, require_width
from crossfeed.models.kernels.triton.attention.split_kv import MAX_SPLIT_TOKENS, find_split, split_bounds
from crossfeed.models.kernels.triton.hopper import indexer as hopper
from crossfeed.models.kernels.triton.paged_cache import PAGING_ARGS, as_values, paging_args, scale_pointers
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import NUM_SMS, Tile, cdiv, has_hopper_smem, next_power_of_2

_MAX_BLOCK_SIZE = 128


class IndexerScoring(NamedTuple):
    """How to score: with `weights` as in `indexer_topk`, or with `blocks` and `scale` as in `select_blocks`."""

    weights: Tensor | None = None
    tokens_per_entry: int = 1
    blocks: BlockSparseConfig | None = None
    scale: float = 1.0

    @property
    def tokens_per_candidate(self) -> int:
        return self.blocks.size if self.blocks else self.tokens_per_entry

    def selections(self, heads: int) -> int:
        """How many top-k selections one token makes."""
        return heads if self.blocks else 1


def indexer_scores(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    scoring: IndexerScoring,
    top_k: int,
    tokens: range,
    scores: Tensor,
    row_length: int,
) -> None:
    """Fills `scores` as [tokens, selections, row_length], as far as each token has candidates.

    `tokens` are all in prefill chunks, or are up to MAX_SPLIT_TOKENS decodes.
    The rows of a token that has no more than `top_k` candidates may be left out.
    """
    (_, heads, width), blocks = queries.shape, scoring.blocks
    queries = contiguous_rows(queries)
    # A sum over heads or keys is ordered by the tile, so in batch-invariant mode decodes take prefill's.
    has_sum = not blocks or blocks.pooling != "max"
    decodes = tokens.start < batch.decodes and not (MODE.is_on and has_sum)
    if not decodes and scoring.weights is not None and hopper.is_supported(queries):
        dense_limit = (top_k + 1) * scoring.tokens_per_entry - 1
        args = queries, scoring.weights, cache, batch, tokens, scores, row_length
        return hopper.indexer_scores(*args, scoring.tokens_per_entry, dense_limit)
    tile, programs_per_sm = _tile_config(heads, width, blocks and blocks.size, decodes, queries.itemsize)
    block_q = 1 if decodes else tile.block_m // next_power_of_2(heads)
    q_tiles, split_budget = cdiv(len(tokens), block_q), programs_per_sm * NUM_SMS
    _indexer_scores_kernel[
        (q_tiles + split_budget,) if decodes else (q_tiles, max(1, split_budget // q_tiles))
    ](
        queries,
        scoring.weights,
        cache,
        scores,
        *paging_args(batch),
        tokens.start,
        tokens.stop,
        row_length,
        *queries.stride()[:2],
        *((0, 0) if scoring.weights is None else scoring.weights.stride()),
        scoring.scale,
        PAGE_STRIDE=cache.stride(0),
        PAGE_SIZE=cache.shape[2],
        ENTRY_WIDTH=cache.shape[3],
        TOKENS_PER_ENTRY=scoring.tokens_per_entry,
        DENSE_LIMIT=top_k * (blocks.size if blocks else 1),
        INITIAL=blocks and blocks.initial,
        LOCAL=blocks and blocks.local,
        POOLING=blocks and blocks.pooling,
        HEADS=heads,
        WIDTH=width,
        BLOCK_Q=block_q,
        SPLIT_TOKENS=MAX_SPLIT_TOKENS if decodes else 0,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        STEP=blocks.size if blocks else tile.block_n,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@functools.cache
def _tile_config(
    heads: int, width: int, block_size: int | None, decodes: bool, itemsize: int
) -> tuple[Tile, int]:
    """The tile, and how many programs an SM gets.

    Rows are tokens times heads. A chunk's tokens share their keys, so a tile takes several.
    """
    require_width("index keys", width)
    if block_size and block_size > _MAX_BLOCK_SIZE:
        raise SetupError(f"attention on a GPU supports blocks of up to {_MAX_BLOCK_SIZE}, not {block_size}")
    block_m = max(16, next_power_of_2(heads))
    block_n = max(16, next_power_of_2(block_size or (128 if decodes else 64)))
    if itemsize == 4:
        return Tile(block_m, block_n, width, warps=8, stages=1), 2 if decodes else 4
    if not decodes:
        return Tile(max(256, block_m), block_n, width, warps=8 if block_size else 4, stages=3), 4
    if itemsize == 1:
        return Tile(block_m, 64, width, warps=4, stages=3), 6
    if not block_size and heads <= 64 and width == 128 and has_hopper_smem():
        return Tile(block_m, 256, width, warps=8, stages=3), 1  # which nearly fills the shared memory
    return Tile(block_m, block_n, width, warps=4, stages=3), 2


@pdl_kernel
@triton.jit(do_not_specialize=[*PAGING_ARGS, "first_token", "end_token"])
def _indexer_scores_kernel(
    queries: tl.tensor,
    weights: tl.tensor,  # or None
    cache: tl.tensor,
    scores: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    row_length: tl.tensor,
    token_stride: tl.tensor,
    query_stride: tl.tensor,
    weights_token_stride: tl.tensor,
    weights_head_stride: tl.tensor,
    scale: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    TOKENS_PER_ENTRY: tl.constexpr,
    DENSE_LIMIT: tl.constexpr,  # up to this many entries, all are selected
    INITIAL: tl.constexpr,
    LOCAL: tl.constexpr,
    POOLING: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    SPLIT_TOKENS: tl.constexpr,  # at least the number of tokens, for load-balanced split-KV; otherwise 0
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program takes BLOCK_Q tokens of the batch, and one split of their keys."""
    pdl_wait()
    base, split, num_splits = first_token + tl.program_id(0) * BLOCK_Q, tl.program_id(1), tl.num_programs(1)
    if SPLIT_TOKENS:
        offs_t = tl.arange(0, SPLIT_TOKENS)
        contexts = tl.load(positions + first_token + offs_t, first_token + offs_t < end_token, -1) + 1
        split_budget = tl.num_programs(0) - (end_token - first_token)
        base, split, num_splits, _ = find_split(
            tl.program_id(0), offs_t, contexts // TOKENS_PER_ENTRY, split_budget, MIN_LEN=32
        )
        base += first_token
    end = tl.minimum(base + BLOCK_Q, end_token)
    tokens = base + tl.arange(0, BLOCK_M) // (BLOCK_M // BLOCK_Q)
    heads = tl.arange(0, BLOCK_M) % (BLOCK_M // BLOCK_Q)
    row_mask = (tokens < end) & (heads < HEADS)
    offs_d, offs_n = tl.arange(0, WIDTH)[None, :], tl.arange(0, BLOCK_N)
    q_offs = tokens.to(tl.int64) * token_stride + heads.to(tl.int64) * query_stride
    q = tl.load(queries + q_offs[:, None] + offs_d, row_mask[:, None], 0.0)
    if weights is not None:
        head_weights = tl.load(
            weights + tokens * weights_token_stride + heads * weights_head_stride, row_mask, 0.0
        )
        head_weights = head_weights.to(tl.float32)
    else:
        row_positions = tl.load(positions + tokens, row_mask, 0)

    tile_tokens, first = base + tl.arange(0, BLOCK_Q), base
    while first < end:  # once for each sequence among the tokens
        slot = tl.load(slots + first)
        is_other = (tile_tokens > first) & (tl.load(slots + tile_tokens, tile_tokens < end, -1) != slot)
        after = tl.min(tl.where(is_other, tile_tokens, end))
        visible = (tl.load(positions + after - 1) + 1) // TOKENS_PER_ENTRY
        start, stop = split_bounds(tl.where(visible > DENSE_LIMIT, visible, 0), split, num_splits, STEP)

        pages = page_table + slot * table_stride
        page = tl.load(pages + (start + offs_n) // PAGE_SIZE, start + offs_n < stop, 0)
        for step in range(start, stop, STEP):
            entries = tl.multiple_of(step, STEP) + offs_n
            offsets = page.to(tl.int64) * PAGE_STRIDE + entries % PAGE_SIZE * ENTRY_WIDTH
            page = tl.load(pages + (entries + STEP) // PAGE_SIZE, entries + STEP < stop, 0)
            keys = tl.load(as_values(cache) + offsets[:, None] + offs_d, entries[:, None] < stop, 0.0)
            if weights is not None:
                if keys.dtype.is_fp8():
                    key_scales = tl.load(scale_pointers(cache + offsets, ENTRY_WIDTH), entries < stop, 0.0)
                sums = _sum_over_heads(q, keys, head_weights, BLOCK_Q)
                if keys.dtype.is_fp8():
                    sums *= key_scales[:, None]
                store_mask = (tile_tokens >= first) & (tile_tokens < after)
                targets = scores + ((tile_tokens - first_token) * row_length)[None, :] + entries[:, None]
                tl.store(targets, sums, store_mask[None, :] & (entries < stop)[:, None])
            else:
                pooled = _pool_block(q, keys, row_positions - step, scale, STEP, POOLING)
                block = step // STEP
                is_forced = (block < INITIAL) | (block > row_positions // STEP - LOCAL)
                targets = scores + ((tokens - first_token) * HEADS + heads) * row_length + block
                store_mask = row_mask & (tokens >= first) & (tokens < after)
                tl.store(targets, tl.where(is_forced, float("inf"), pooled), store_mask)
        first = after


@triton.jit
def _sum_over_heads(
    queries: tl.tensor, keys: tl.tensor, weights: tl.tensor, BLOCK_Q: tl.constexpr
) -> tl.tensor:
    """Weighted ReLU logits, [keys, tokens]. Heads are the GEMM's columns, which a thread sums mostly by itself."""
    logits = tl.maximum(tl.dot(keys, tl.trans(queries), input_precision="ieee"), 0.0) * weights[None, :]
    return tl.sum(tl.reshape(logits, (keys.shape[0], BLOCK_Q, queries.shape[0] // BLOCK_Q)), 2)


@triton.jit
def _pool_block(
    queries: tl.tensor,
    keys: tl.tensor,
    last_visible: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    POOLING: tl.constexpr,
) -> tl.tensor:
    """Pools a block's logits into [rows]. A row that sees none of the block gets a score that nothing reads."""
    is_visible = tl.arange(0, keys.shape[0])[None, :] <= tl.minimum(last_visible, SIZE - 1)[:, None]
    logits = tl.where(is_visible, tl.dot(queries, tl.trans(keys), input_precision="ieee"), -1e30)
    pooled = tl.max(logits, 1)
    if POOLING == "lse":
        pooled = pooled * scale + tl.log(tl.sum(tl.exp((logits - pooled[:, None]) * scale), 1))
    return pooled
