"""Decode attention in which each token reads its own keys: its whole context, or its top-k blocks.

A program's rows are heads of one token, so this suits MLA and large GQA groups. In batch-invariant mode it also runs
GQA and prefill, and its rows may be the heads of several tokens.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.partial_attention import PartialAttention, empty_partial
from crossfeed.models.kernels.triton.attention.interleaved_split_kv import (
    QUERY_TILE_ARGS,
    find_query_tile,
    run_interleaved_splits,
    split_keys,
    split_length,
)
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
    SplitLaunch,
    find_split,
    run_balanced_splits,
    split_bounds,
)
from crossfeed.models.kernels.triton.paged_cache import PAGING_ARGS, load_values, paging_args, rope_pointers
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import NUM_SMS, Tile, cdiv

_WIDTHS = (16, 32, 64, 128, 256, 512)
_SMALL_BATCH = 32  # one warp assigns these tokens' splits alone, which saves a microsecond
_INTERLEAVE = 256  # keys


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
    gqa_group, topk = heads // kv_heads, 0 if kv.topk_blocks is None else kv.topk_blocks.shape[2]
    tile, programs = decode_config(gqa_group, kv.v_head_dim, queries.itemsize)
    if qk_head_dim != kv.v_head_dim:
        require_width("keys' channels beyond the value's", qk_head_dim - kv.v_head_dim)
    interleave, block_q, block_tokens = 0, 1, _SMALL_BATCH if tokens <= _SMALL_BATCH else MAX_SPLIT_TOKENS
    if MODE.is_on:
        interleave, block_tokens = _INTERLEAVE, 0
        if not topk:  # a chunk's tokens then share their keys. Decodes must take the same tile
            if queries.itemsize == 2 and kv.v_head_dim <= 128:
                tile = Tile(64, 64, kv.v_head_dim, warps=4, stages=3)
            block_q = max(1, tile.block_m // gqa_group)
    head_tiles = kv_heads * cdiv(gqa_group, tile.block_m)

    queries, result = contiguous_rows(queries), empty_partial(queries, kv.v_head_dim)
    if kv.cache.itemsize == 1 and tile.block_m >= 64:
        queries = queries.half()  # converted in the kernel, they would stay in registers and spill

    def launch(split: SplitLaunch) -> None:
        _sparse_decode_kernel[split.programs * head_tiles, split.splits](
            queries,
            kv.cache,
            None if kv.topk_blocks is None else kv.topk_blocks.contiguous(),
            *result,
            *split.scratch,
            split.split_info,
            *paging_args(batch),
            split.end_token,
            split.split_budget,
            *queries.stride()[:2],
            scale,
            *split.query_tiles,
            PAGE_STRIDE=kv.cache.stride(0),
            HEAD_STRIDE=kv.cache.stride(1),
            PAGE_SIZE=page_size,
            ENTRY_WIDTH=entry_width,
            VALUE_START=kv.value_start,
            V_HEAD_DIM=kv.v_head_dim,
            ROPE_DIM=qk_head_dim - kv.v_head_dim,
            TOKENS_PER_ENTRY=kv.tokens_per_entry,
            TOPK=topk,
            BLOCK_SIZE=kv.block_size,
            BLOCK_TOKENS=block_tokens,
            INTERLEAVE=interleave,
            KV_HEADS=kv_heads,
            GQA_GROUP=gqa_group,
            BLOCK_Q=block_q,
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def max_keys(context: int) -> int:
        return topk * kv.block_size or context // kv.tokens_per_entry

    if interleave:
        run_interleaved_splits(launch, result, batch, max_keys, interleave, block_q)
    else:
        split_budget = max(1, programs // head_tiles) if tokens <= MAX_SPLIT_TOKENS else 0
        run_balanced_splits(launch, result, split_budget, torch.float32)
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
@triton.jit(do_not_specialize=[*PAGING_ARGS, *QUERY_TILE_ARGS, "tokens", "split_budget"])
def _sparse_decode_kernel(
    queries: tl.tensor,
    cache: tl.tensor,
    topk_blocks: tl.tensor,  # or None
    output: tl.tensor,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    split_info: tl.tensor,  # None with INTERLEAVE
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    split_budget: tl.tensor,
    token_stride: tl.tensor,
    query_stride: tl.tensor,
    scale: tl.tensor,
    chunk_table: tl.tensor,  # these three are None without INTERLEAVE
    first_token: tl.tensor,
    tile_tokens: tl.tensor,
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
    BLOCK_TOKENS: tl.constexpr,  # at least `tokens`, with load-balanced split-KV
    INTERLEAVE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    BLOCK_Q: tl.constexpr,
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
    if INTERLEAVE:
        split, offs_q = tl.program_id(1), tl.arange(0, triton.next_power_of_2(BLOCK_Q))
        token, length = find_query_tile(token, offs_q, slots, chunk_table, first_token, tokens, tile_tokens)
    elif split_budget > 0:
        offs_t = tl.arange(0, BLOCK_TOKENS)
        counts = (tl.load(positions + offs_t, offs_t < tokens, -1) + 1) // TOKENS_PER_ENTRY
        if topk_blocks is not None:
            counts = tl.minimum(counts, TOPK * BLOCK_SIZE)
        token, split, num_splits, first_row = find_split(token, offs_t, counts, split_budget, MIN_LEN=32)
    if token >= tokens:
        return
    if not INTERLEAVE:
        tl.store(split_info + 2 * token, first_row)
        tl.store(split_info + 2 * token + 1, num_splits)

    if BLOCK_Q > 1:
        row_tokens = tl.arange(0, BLOCK_M) // GQA_GROUP
        row_visible = (
            tl.load(positions + token + row_tokens, row_tokens < length, -1) + 1
        ) // TOKENS_PER_ENTRY
        visible, row_stops = tl.max(row_visible), split_length(row_visible, split, INTERLEAVE)
    else:
        visible = (tl.load(positions + token) + 1) // TOKENS_PER_ENTRY
    pages = page_table + tl.load(slots + token) * table_stride
    count = visible
    if topk_blocks is not None:
        topk_blocks += (token * KV_HEADS + kv_head) * TOPK
        count = _unpadded_length(topk_blocks, TOPK) * BLOCK_SIZE
    if INTERLEAVE:
        start, stop, key_stop = 0, split_length(count, split, INTERLEAVE), count
    else:
        start, stop = split_bounds(count, split, num_splits, BLOCK_N)
        key_stop = stop

    group_head = head_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    if BLOCK_Q > 1:
        heads, head_mask = kv_head * GQA_GROUP + group_head % GQA_GROUP, row_tokens < length
        queries += row_tokens[:, None].to(tl.int64) * token_stride
        token_rows = token + row_tokens
    else:
        heads, head_mask, token_rows = kv_head * GQA_GROUP + group_head, group_head < GQA_GROUP, token
    if INTERLEAVE:
        split_rows = (
            split * (tokens - first_token) + token_rows - first_token
        ) * KV_HEADS * GQA_GROUP + heads
        if stop == 0:
            tl.store(partial_lse + split_rows, -float("inf"), head_mask)
            return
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
    offs_key = split_keys(start + lookup, split, INTERLEAVE)
    entries = _entry_indices(
        _load_blocks(topk_blocks, offs_key, key_stop, BLOCK_SIZE), offs_key, visible, BLOCK_SIZE
    )
    page = tl.load(pages + tl.maximum(entries, 0) // PAGE_SIZE)
    blocks = _load_blocks(
        topk_blocks, split_keys(start + BLOCK_N + lookup, split, INTERLEAVE), key_stop, BLOCK_SIZE
    )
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
        entries = _entry_indices(
            blocks, split_keys(n_start + BLOCK_N + lookup, split, INTERLEAVE), visible, BLOCK_SIZE
        )
        page = tl.load(pages + tl.maximum(entries, 0) // PAGE_SIZE)
        blocks = _load_blocks(
            topk_blocks, split_keys(n_start + 2 * BLOCK_N + lookup, split, INTERLEAVE), key_stop, BLOCK_SIZE
        )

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
        if BLOCK_Q > 1:
            scores = tl.where(offs_n[None, :] < row_stops[:, None] - n_start, scores, -float("inf"))
        else:
            scores = mask_scores(scores, kv_mask, n_start < stop)
        state = update_softmax(state, scores, values, LOG2_E)

    if INTERLEAVE:
        store_partial(state, partial_out, partial_lse, split_rows, head_mask)
    elif num_splits == 1:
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
