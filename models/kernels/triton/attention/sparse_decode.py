"""Decode attention in which each token reads its own keys: its whole context, or its top-k blocks.

A program's rows are heads of one token, so this suits MLA and large GQA groups.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.partial_attention import PartialAttention, empty_partial
from crossfeed.models.kernels.triton.attention.online_softmax import (
    LOG2_E,
    cast_q,
    init_softmax,
    mask_scores,
    store_partial,
    update_softmax,
)
from crossfeed.models.kernels.triton.attention.split_kv import (
    MAX_SPLIT_TOKENS,
    alloc_ragged_splits,
    find_split,
    merge_ragged_splits,
    split_bounds,
)
from crossfeed.models.kernels.triton.paged_cache import PAGING_ARGS, load_values, paging_args, rope_pointers
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import NUM_SMS, Tile, cdiv

_WIDTHS = (16, 32, 64, 128, 256, 512)
_SMALL_BATCH = 32  # one warp assigns these tokens' splits alone, which saves a microsecond


class PagedKV(NamedTuple):
    cache: Tensor  # [pages, kv heads, entries in a page, width]; an entry starts with its key
    value_start: int  # the channel of an entry at which its value starts
    v_head_dim: int
    tokens_per_entry: int = 1
    topk_blocks: Tensor | None = None  # [tokens, kv heads, count] blocks, or -1. None stands for all.
    block_size: int = 1  # entries


def sparse_decode(queries: Tensor, kv: PagedKV, batch: Batch, scale: float) -> PartialAttention:
    """Attends with split-KV. queries: [tokens, heads, key width], for the batch's first tokens."""
    (tokens, heads, qk_head_dim), (_, kv_heads, page_size, entry_width) = queries.shape, kv.cache.shape
    tile, programs = decode_config(heads // kv_heads, kv.v_head_dim, queries.itemsize)
    if qk_head_dim != kv.v_head_dim:
        require_width("keys' channels beyond the value's", qk_head_dim - kv.v_head_dim)
    head_tiles = kv_heads * cdiv(heads // kv_heads, tile.block_m)
    split_budget = max(1, programs // head_tiles) if tokens <= MAX_SPLIT_TOKENS else 0

    queries, result = contiguous_rows(queries), empty_partial(queries, kv.v_head_dim)
    if kv.cache.itemsize == 1 and tile.block_m >= 64:
        queries = queries.half()  # converted in the kernel, they would stay in registers and spill
    scratch, split_info = alloc_ragged_splits(result, split_budget)
    _sparse_decode_kernel[((tokens + split_budget) * head_tiles,)](
        queries,
        kv.cache,
        None if kv.topk_blocks is None else kv.topk_blocks.contiguous(),
        *result,
        *scratch,
        split_info,
        *paging_args(batch),
        tokens,
        split_budget,
        *queries.stride()[:2],
        scale,
        PAGE_STRIDE=kv.cache.stride(0),
        HEAD_STRIDE=kv.cache.stride(1),
        PAGE_SIZE=page_size,
        ENTRY_WIDTH=entry_width,
        VALUE_START=kv.value_start,
        V_HEAD_DIM=kv.v_head_dim,
        ROPE_DIM=qk_head_dim - kv.v_head_dim,
        TOKENS_PER_ENTRY=kv.tokens_per_entry,
        TOPK=0 if kv.topk_blocks is None else kv.topk_blocks.shape[2],
        BLOCK_SIZE=kv.block_size,
        BLOCK_TOKENS=_SMALL_BATCH if tokens <= _SMALL_BATCH else MAX_SPLIT_TOKENS,
        KV_HEADS=kv_heads,
        GQA_GROUP=heads // kv_heads,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if split_budget:
        merge_ragged_splits(scratch, split_info, result, split_budget)
    return result


@functools.cache
def decode_config(gqa_group: int, v_head_dim: int, itemsize: int) -> tuple[Tile, int]:
    """The tile, of heads by keys, and how many programs fill the GPU."""
    require_width("values", v_head_dim)
    if itemsize == 4:
        return Tile(16, 16, v_head_dim, warps=8, stages=1), NUM_SMS
    if v_head_dim <= 128:
        return Tile(16, 32, v_head_dim, warps=1, stages=3), 4 * NUM_SMS
    if gqa_group <= 32:
        return Tile(16, 32, v_head_dim, warps=4, stages=3), 2 * NUM_SMS
    return Tile(64, 32, v_head_dim, warps=8, stages=3), NUM_SMS


def require_width(what: str, width: int) -> None:
    if width not in _WIDTHS:
        raise SetupError(f"attention on a GPU supports the widths {_WIDTHS} for {what}, not {width}")


def contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


@pdl_kernel
@triton.jit(do_not_specialize=[*PAGING_ARGS, "tokens", "split_budget"])
def _sparse_decode_kernel(
    queries: tl.tensor,
    cache: tl.tensor,
    topk_blocks: tl.tensor,  # or None
    output: tl.tensor,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    split_info: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    split_budget: tl.tensor,
    token_stride: tl.tensor,
    query_stride: tl.tensor,
    scale: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    VALUE_START: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    TOKENS_PER_ENTRY: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,  # at least `tokens`, with split-KV
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    pdl_wait()
    # Programs that read the same keys are neighbours, so that they meet in the L2 cache.
    HEAD_TILES: tl.constexpr = (GQA_GROUP + BLOCK_M - 1) // BLOCK_M
    program = tl.program_id(0)
    head_tile = program % HEAD_TILES
    kv_head = program // HEAD_TILES % KV_HEADS
    token = program // (HEAD_TILES * KV_HEADS)
    split, num_splits, first_row = 0, 1, 0
    if split_budget > 0:
        offs_t = tl.arange(0, BLOCK_TOKENS)
        counts = (tl.load(positions + offs_t, offs_t < tokens, -1) + 1) // TOKENS_PER_ENTRY
        if topk_blocks is not None:
            counts = tl.minimum(counts, TOPK * BLOCK_SIZE)
        token, split, num_splits, first_row = find_split(token, offs_t, counts, split_budget, MIN_LEN=32)
    if token >= tokens:
        return
    tl.store(split_info + 2 * token, first_row)
    tl.store(split_info + 2 * token + 1, num_splits)

    visible = (tl.load(positions + token) + 1) // TOKENS_PER_ENTRY
    pages = page_table + tl.load(slots + token) * table_stride
    count = visible
    if topk_blocks is not None:
        topk_blocks += (token * KV_HEADS + kv_head) * TOPK
        count = _unpadded_length(topk_blocks, TOPK) * BLOCK_SIZE
    start, stop = split_bounds(count, split, num_splits, BLOCK_N)

    group_head = head_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    heads, head_mask = kv_head * GQA_GROUP + group_head, group_head < GQA_GROUP
    q_ptrs = queries + token.to(tl.int64) * token_stride + heads[:, None].to(tl.int64) * query_stride
    offs_d = tl.arange(0, V_HEAD_DIM)[None, :]
    q = cast_q(tl.load(q_ptrs + offs_d, head_mask[:, None], 0.0), cache)
    if ROPE_DIM:  # a tile's sides are powers of two, so 576 channels are 512 and 64
        offs_pe = tl.arange(0, ROPE_DIM)[None, :]
        q_pe = cast_q(tl.load(q_ptrs + V_HEAD_DIM + offs_pe, head_mask[:, None], 0.0), cache)

    # A contiguous block of keys needs one page lookup. Otherwise each key needs its own.
    CONTIGUOUS: tl.constexpr = PAGE_SIZE % BLOCK_N == 0 and (topk_blocks is None or BLOCK_SIZE % BLOCK_N == 0)
    offs_n = tl.arange(0, BLOCK_N)
    lookup = 0 if CONTIGUOUS else offs_n
    # Pages are looked up one step ahead, and blocks two, so that loading keys waits for neither.
    entries = _entry_indices(
        _load_blocks(topk_blocks, start + lookup, stop, BLOCK_SIZE), start + lookup, visible, BLOCK_SIZE
    )
    page = tl.load(pages + tl.maximum(entries, 0) // PAGE_SIZE)
    blocks = _load_blocks(topk_blocks, start + BLOCK_N + lookup, stop, BLOCK_SIZE)
    state = init_softmax(BLOCK_M, V_HEAD_DIM)
    for n_start in range(start, stop, BLOCK_N):
        rows = cache + kv_head * HEAD_STRIDE + page.to(tl.int64) * PAGE_STRIDE
        rows += tl.maximum(entries, 0) % PAGE_SIZE * ENTRY_WIDTH
        # What was never written may be NaN, which even a weight of 0 would spread.
        if CONTIGUOUS:
            kv_mask = offs_n < tl.where(entries < 0, 0, visible - entries)
            rows, load_mask = rows + offs_n[:, None] * ENTRY_WIDTH, kv_mask[:, None]
        else:  # the sequence's first entry stands in for the missing ones
            kv_mask = entries >= 0
            rows, load_mask = rows[:, None], True
        entries = _entry_indices(blocks, n_start + BLOCK_N + lookup, visible, BLOCK_SIZE)
        page = tl.load(pages + tl.maximum(entries, 0) // PAGE_SIZE)
        blocks = _load_blocks(topk_blocks, n_start + 2 * BLOCK_N + lookup, stop, BLOCK_SIZE)

        keys = load_values(rows, offs_d, load_mask, q.dtype, ENTRY_WIDTH)
        values = (
            load_values(rows, VALUE_START + offs_d, load_mask, q.dtype, ENTRY_WIDTH, 1)
            if VALUE_START
            else keys
        )
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        if ROPE_DIM:
            k_pe = tl.load(rope_pointers(rows, V_HEAD_DIM) + offs_pe, load_mask, 0.0)
            scores += tl.dot(q_pe, tl.trans(k_pe.to(keys.dtype)), input_precision="ieee") * scale
        state = update_softmax(state, mask_scores(scores, kv_mask, n_start < stop), values, LOG2_E)

    if num_splits == 1:
        store_partial(state, output, lse, token * KV_HEADS * GQA_GROUP + heads, head_mask)
    else:
        scratch_rows = (first_row + split) * KV_HEADS * GQA_GROUP + heads
        store_partial(state, partial_out, partial_lse, scratch_rows, head_mask)


@triton.jit
def _unpadded_length(topk_blocks: tl.tensor, TOPK: tl.constexpr) -> tl.tensor:
    """The length of the list, less the -1s at its end."""
    offs = tl.arange(0, triton.next_power_of_2(TOPK))
    return tl.max(tl.where(tl.load(topk_blocks + offs, offs < TOPK, -1) >= 0, offs + 1, 0))


@triton.jit
def _load_blocks(
    topk_blocks: tl.tensor, offs_n: tl.tensor, stop: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """The blocks that hold a token's keys `offs_n`, or -1. Without `topk_blocks`, a block is one entry."""
    if topk_blocks is None:
        blocks = tl.where(offs_n < stop, offs_n, -1)
    else:
        blocks = tl.load(topk_blocks + offs_n // BLOCK_SIZE, offs_n < stop, -1)
    return blocks


@triton.jit
def _entry_indices(
    blocks: tl.tensor, offs_n: tl.tensor, visible: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """The keys' indices in their sequence. Negative for keys that the token must not read."""
    entries = blocks * BLOCK_SIZE + offs_n % BLOCK_SIZE
    return tl.where(entries < visible, entries, -1)
