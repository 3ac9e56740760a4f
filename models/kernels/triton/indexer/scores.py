"""Scores a token's candidates, which are entries or blocks of entries, by their index keys."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.block_sparse import BlockSparseConfig
from crossfeed.models.kernels.triton.attention.sparse_decode import require_width, with_dense_rows
from crossfeed.models.kernels.triton.attention.split_kv import MAX_TOKENS, PROCESSORS, find_part, part_bounds
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div, has_hoppers_shared_memory, power_of_two

_LARGEST_BLOCK = 128


class Scoring(NamedTuple):
    """With `weights`, as in `indexer_topk`. With `blocks` and `scale`, as in `select_blocks`."""

    weights: Tensor | None = None
    tokens_per_entry: int = 1
    blocks: BlockSparseConfig | None = None
    scale: float = 1.0

    @property
    def tokens_per_candidate(self) -> int:
        return self.blocks.size if self.blocks else self.tokens_per_entry

    def lists(self, heads: int) -> int:
        """How many choices one token makes."""
        return heads if self.blocks else 1


def write_scores(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    scoring: Scoring,
    top_k: int,
    tokens: range,
    scores: Tensor,
    row_length: int,
) -> None:
    """Fills `scores` as [tokens, lists, row_length], as far as each token has candidates.

    `tokens` are all in chunks, or up to MAX_TOKENS one-token sequences.
    The rows of a token that has no more than `top_k` may be left out.
    """
    (_, heads, width), blocks = queries.shape, scoring.blocks
    queries = with_dense_rows(queries)
    decodes = tokens.start < batch.decodes
    tile, at_once = _plan(heads, width, blocks and blocks.size, decodes, queries.itemsize)
    together = 1 if decodes else tile.rows // power_of_two(heads)
    groups, shares = ceil_div(len(tokens), together), at_once * PROCESSORS
    _write_scores[(groups + shares,) if decodes else (groups, max(1, shares // groups))](
        queries,
        scoring.weights,
        cache,
        scores,
        batch.positions,
        batch.slots,
        batch.page_table,
        batch.page_table.stride(0),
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
        ALL_CHOSEN=top_k * (blocks.size if blocks else 1),
        INITIAL=blocks and blocks.initial,
        LOCAL=blocks and blocks.local,
        POOLING=blocks and blocks.pooling,
        HEADS=heads,
        WIDTH=width,
        TOKENS=together,
        SHARED_OUT=MAX_TOKENS if decodes else 0,
        ROWS=tile.rows,
        KEYS=tile.columns,
        STEP=blocks.size if blocks else tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@functools.cache
def _plan(heads: int, width: int, block_size: int | None, decodes: bool, itemsize: int) -> tuple[Tile, int]:
    """The tile, and how many programs a processor gets.

    Rows are tokens times heads. A chunk's tokens share their keys, so a tile takes several.
    """
    require_width("index keys", width)
    if block_size and block_size > _LARGEST_BLOCK:
        raise SetupError(f"attention on a GPU supports blocks of up to {_LARGEST_BLOCK}, not {block_size}")
    rows, keys = max(16, power_of_two(heads)), max(16, power_of_two(block_size or (128 if decodes else 64)))
    if itemsize == 4:
        return Tile(rows, keys, width, warps=8, stages=1), 2 if decodes else 4
    if not decodes:
        return Tile(max(256, rows), keys, width, warps=8 if block_size else 4, stages=3), 4
    if not block_size and heads <= 64 and width == 128 and has_hoppers_shared_memory():
        return Tile(rows, 256, width, warps=8, stages=3), 1  # which nearly fills the shared memory
    return Tile(rows, keys, width, warps=4, stages=3), 2


@pdl_kernel
@triton.jit(
    do_not_specialize=["positions", "slots", "page_table", "table_stride", "first_token", "end_token"]
)
def _write_scores(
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
    ALL_CHOSEN: tl.constexpr,  # up to this many entries
    INITIAL: tl.constexpr,
    LOCAL: tl.constexpr,
    POOLING: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    SHARED_OUT: tl.constexpr,  # room for all the tokens, if their contexts decide their numbers of parts
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program takes TOKENS tokens of the batch, and one part of their keys."""
    pdl_wait()
    base, part, parts = first_token + tl.program_id(0) * TOKENS, tl.program_id(1), tl.num_programs(1)
    if SHARED_OUT:
        each = tl.arange(0, SHARED_OUT)
        contexts = tl.load(positions + first_token + each, first_token + each < end_token, -1) + 1
        shares = tl.num_programs(0) - (end_token - first_token)
        base, part, parts, _ = find_part(
            tl.program_id(0), each, contexts // TOKENS_PER_ENTRY, shares, SHORTEST=32
        )
        base += first_token
    end = tl.minimum(base + TOKENS, end_token)
    tokens, heads = base + tl.arange(0, ROWS) // (ROWS // TOKENS), tl.arange(0, ROWS) % (ROWS // TOKENS)
    is_row = (tokens < end) & (heads < HEADS)
    channels, in_step = tl.arange(0, WIDTH)[None, :], tl.arange(0, KEYS)
    own_rows = tokens.to(tl.int64) * token_stride + heads.to(tl.int64) * query_stride
    own = tl.load(queries + own_rows[:, None] + channels, is_row[:, None], 0.0)
    if weights is not None:
        head_weights = tl.load(
            weights + tokens * weights_token_stride + heads * weights_head_stride, is_row, 0.0
        )
        head_weights = head_weights.to(tl.float32)
    else:
        row_positions = tl.load(positions + tokens, is_row, 0)

    group, first = base + tl.arange(0, TOKENS), base
    while first < end:  # once for each sequence among the tokens
        slot = tl.load(slots + first)
        is_other = (group > first) & (tl.load(slots + group, group < end, -1) != slot)
        after = tl.min(tl.where(is_other, group, end))
        visible = (tl.load(positions + after - 1) + 1) // TOKENS_PER_ENTRY
        start, stop = part_bounds(tl.where(visible > ALL_CHOSEN, visible, 0), part, parts, STEP)

        pages = page_table + slot * table_stride
        page = tl.load(pages + (start + in_step) // PAGE_SIZE, start + in_step < stop, 0)
        for step in range(start, stop, STEP):
            entries = tl.multiple_of(step, STEP) + in_step
            offsets = page.to(tl.int64) * PAGE_STRIDE + entries % PAGE_SIZE * ENTRY_WIDTH
            page = tl.load(pages + (entries + STEP) // PAGE_SIZE, entries + STEP < stop, 0)
            keys = tl.load(cache + offsets[:, None] + channels, entries[:, None] < stop, 0.0)
            if weights is not None:
                sums = _sum_over_heads(own, keys, head_weights, TOKENS)
                is_own = (group >= first) & (group < after)
                targets = scores + ((group - first_token) * row_length)[None, :] + entries[:, None]
                tl.store(targets, sums, is_own[None, :] & (entries < stop)[:, None])
            else:
                pooled = _pool_block(own, keys, row_positions - step, scale, STEP, POOLING)
                block = step // STEP
                is_forced = (block < INITIAL) | (block > row_positions // STEP - LOCAL)
                targets = scores + ((tokens - first_token) * HEADS + heads) * row_length + block
                is_own = is_row & (tokens >= first) & (tokens < after)
                tl.store(targets, tl.where(is_forced, float("inf"), pooled), is_own)
        first = after


@triton.jit
def _sum_over_heads(
    queries: tl.tensor, keys: tl.tensor, weights: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """[keys, tokens]. Heads are the product's columns, which a thread sums mostly by itself."""
    products = tl.maximum(tl.dot(keys, tl.trans(queries), input_precision="ieee"), 0.0) * weights[None, :]
    return tl.sum(tl.reshape(products, (keys.shape[0], TOKENS, queries.shape[0] // TOKENS)), 2)


@triton.jit
def _pool_block(
    queries: tl.tensor,
    keys: tl.tensor,
    last_visible: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    POOLING: tl.constexpr,
) -> tl.tensor:
    """[rows]. A row that sees none of the block gets a score that nothing reads."""
    is_visible = tl.arange(0, keys.shape[0])[None, :] <= tl.minimum(last_visible, SIZE - 1)[:, None]
    products = tl.where(is_visible, tl.dot(queries, tl.trans(keys), input_precision="ieee"), -1e30)
    pooled = tl.max(products, 1)
    if POOLING == "lse":
        pooled = pooled * scale + tl.log(tl.sum(tl.exp((products - pooled[:, None]) * scale), 1))
    return pooled
