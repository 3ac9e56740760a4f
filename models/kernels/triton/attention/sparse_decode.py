"""Attention in which each token reads its own keys: its whole context, or the blocks of it that it chose.

A program's rows are heads of one token, so this suits models in which many heads share their keys.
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
    add_keys,
    for_cache,
    hide,
    no_keys_yet,
    store_partial,
)
from crossfeed.models.kernels.triton.attention.split_kv import (
    MAX_TOKENS,
    PROCESSORS,
    find_part,
    merge_parts,
    part_bounds,
    room_for_parts,
)
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div

_WIDTHS = (16, 32, 64, 128, 256, 512)
_FEW_TOKENS = 32  # one warp shares these out alone, which saves a microsecond


class Keys(NamedTuple):
    cache: Tensor  # [pages, kv heads, entries in a page, width]; an entry starts with its key
    value_start: int  # the channel of an entry at which its value starts
    value_width: int
    tokens_per_entry: int = 1
    chosen: Tensor | None = None  # [tokens, kv heads, count] blocks, or -1. None stands for all.
    block_size: int = 1  # entries


class Plan(NamedTuple):
    tile: Tile  # heads by keys
    programs: int  # that fill the GPU


def attend_by_token(queries: Tensor, keys: Keys, batch: Batch, scale: float) -> PartialAttention:
    """queries: [tokens, heads, key width], for the batch's first tokens"""
    (tokens, heads, key_width), (_, kv_heads, page_size, entry_width) = queries.shape, keys.cache.shape
    tile, programs = plan(heads // kv_heads, keys.value_width, queries.itemsize)
    if key_width != keys.value_width:
        require_width("keys' channels beyond the value's", key_width - keys.value_width)
    head_tiles = kv_heads * ceil_div(heads // kv_heads, tile.rows)
    shares = max(1, programs // head_tiles) if tokens <= MAX_TOKENS else 0

    queries, result = with_dense_rows(queries), empty_partial(queries, keys.value_width)
    if keys.cache.itemsize == 1 and tile.rows >= 64:
        queries = (
            queries.half()
        )  # Triton would keep queries that it converts in registers, which these outgrow
    scratch, places = room_for_parts(result, shares)
    _attend_part[((tokens + shares) * head_tiles,)](
        queries,
        keys.cache,
        None if keys.chosen is None else keys.chosen.contiguous(),
        *result,
        *scratch,
        places,
        batch.positions,
        batch.slots,
        batch.page_table,
        batch.page_table.stride(0),
        tokens,
        shares,
        *queries.stride()[:2],
        scale,
        PAGE_STRIDE=keys.cache.stride(0),
        HEAD_STRIDE=keys.cache.stride(1),
        PAGE_SIZE=page_size,
        ENTRY_WIDTH=entry_width,
        VALUE_START=keys.value_start,
        VALUE_WIDTH=keys.value_width,
        EXTRA_WIDTH=key_width - keys.value_width,
        TOKENS_PER_ENTRY=keys.tokens_per_entry,
        CHOSEN=0 if keys.chosen is None else keys.chosen.shape[2],
        BLOCK_SIZE=keys.block_size,
        TOKENS=_FEW_TOKENS if tokens <= _FEW_TOKENS else MAX_TOKENS,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        ROWS=tile.rows,
        KEYS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if shares:
        merge_parts(scratch, places, result, shares)
    return result


@functools.cache
def plan(group: int, value_width: int, itemsize: int) -> Plan:
    """group: how many heads share their keys"""
    require_width("values", value_width)
    if itemsize == 4:
        return Plan(Tile(16, 16, value_width, warps=8, stages=1), PROCESSORS)
    if value_width <= 128:
        return Plan(Tile(16, 32, value_width, warps=1, stages=3), 4 * PROCESSORS)
    if group <= 32:
        return Plan(Tile(16, 32, value_width, warps=4, stages=3), 2 * PROCESSORS)
    return Plan(Tile(64, 32, value_width, warps=8, stages=3), PROCESSORS)


def require_width(what: str, width: int) -> None:
    if width not in _WIDTHS:
        raise SetupError(f"attention on a GPU supports the widths {_WIDTHS} for {what}, not {width}")


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "slots", "page_table", "table_stride", "tokens", "shares"])
def _attend_part(
    queries: tl.tensor,
    cache: tl.tensor,
    chosen: tl.tensor,  # or None
    output: tl.tensor,
    log_mass: tl.tensor,
    part_outputs: tl.tensor,
    part_log_masses: tl.tensor,
    places: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    shares: tl.tensor,
    token_stride: tl.tensor,
    query_stride: tl.tensor,
    scale: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    VALUE_START: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    EXTRA_WIDTH: tl.constexpr,
    TOKENS_PER_ENTRY: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,  # at least `tokens`, if there are shares
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    pdl_wait()
    # Programs that read the same keys are neighbours, so that they meet in the L2 cache.
    TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    program = tl.program_id(0)
    tile, kv_head, token = program % TILES, program // TILES % KV_HEADS, program // (TILES * KV_HEADS)
    part, parts, first_row = 0, 1, 0
    if shares > 0:
        each = tl.arange(0, TOKENS)
        counts = (tl.load(positions + each, each < tokens, -1) + 1) // TOKENS_PER_ENTRY
        if chosen is not None:
            counts = tl.minimum(counts, CHOSEN * BLOCK_SIZE)
        token, part, parts, first_row = find_part(token, each, counts, shares, SHORTEST=32)
    if token >= tokens:
        return
    tl.store(places + 2 * token, first_row)
    tl.store(places + 2 * token + 1, parts)

    visible = (tl.load(positions + token) + 1) // TOKENS_PER_ENTRY
    pages = page_table + tl.load(slots + token) * table_stride
    count = visible
    if chosen is not None:
        chosen += (token * KV_HEADS + kv_head) * CHOSEN
        count = _without_padding(chosen, CHOSEN) * BLOCK_SIZE
    start, stop = part_bounds(count, part, parts, KEYS)

    in_group = tile * ROWS + tl.arange(0, ROWS)
    heads, is_head = kv_head * GROUP + in_group, in_group < GROUP
    own = queries + token.to(tl.int64) * token_stride + heads[:, None].to(tl.int64) * query_stride
    channels = tl.arange(0, VALUE_WIDTH)[None, :]
    own_main = for_cache(tl.load(own + channels, is_head[:, None], 0.0), cache)
    if EXTRA_WIDTH:  # a tile's sides are powers of two, so 576 channels are 512 and 64
        extra_channels = VALUE_WIDTH + tl.arange(0, EXTRA_WIDTH)[None, :]
        own_extra = for_cache(tl.load(own + extra_channels, is_head[:, None], 0.0), cache)

    # A step whose keys lie together needs one look-up. Otherwise each key needs its own.
    TOGETHER: tl.constexpr = PAGE_SIZE % KEYS == 0 and (chosen is None or BLOCK_SIZE % KEYS == 0)
    in_step = tl.arange(0, KEYS)
    looked_up = 0 if TOGETHER else in_step
    # Pages are looked up one step ahead, and blocks two, so that loading keys waits for neither.
    entries = _entries(
        _blocks(chosen, start + looked_up, stop, BLOCK_SIZE), start + looked_up, visible, BLOCK_SIZE
    )
    page = tl.load(pages + tl.maximum(entries, 0) // PAGE_SIZE)
    blocks = _blocks(chosen, start + KEYS + looked_up, stop, BLOCK_SIZE)
    sums = no_keys_yet(ROWS, VALUE_WIDTH)
    for step in range(start, stop, KEYS):
        rows = cache + kv_head * HEAD_STRIDE + page.to(tl.int64) * PAGE_STRIDE
        rows += tl.maximum(entries, 0) % PAGE_SIZE * ENTRY_WIDTH
        # What was never written may be NaN, which even a weight of 0 would spread.
        if TOGETHER:
            exists = in_step < tl.where(entries < 0, 0, visible - entries)
            rows, readable = rows + in_step[:, None] * ENTRY_WIDTH, exists[:, None]
        else:  # the sequence's first entry stands in for the missing ones
            exists = entries >= 0
            rows, readable = rows[:, None], True
        entries = _entries(blocks, step + KEYS + looked_up, visible, BLOCK_SIZE)
        page = tl.load(pages + tl.maximum(entries, 0) // PAGE_SIZE)
        blocks = _blocks(chosen, step + 2 * KEYS + looked_up, stop, BLOCK_SIZE)

        keys = tl.load(rows + channels, readable, 0.0).to(own_main.dtype)
        values = tl.load(rows + VALUE_START + channels, readable, 0.0).to(keys.dtype) if VALUE_START else keys
        scores = tl.dot(own_main, tl.trans(keys), input_precision="ieee") * scale
        if EXTRA_WIDTH:
            extra = tl.load(rows + extra_channels, readable, 0.0).to(keys.dtype)
            scores += tl.dot(own_extra, tl.trans(extra), input_precision="ieee") * scale
        sums = add_keys(sums, hide(scores, exists, step < stop), values, LOG2_E)

    if parts == 1:
        store_partial(sums, output, log_mass, token * KV_HEADS * GROUP + heads, is_head)
    else:
        scratch_rows = (first_row + part) * KV_HEADS * GROUP + heads
        store_partial(sums, part_outputs, part_log_masses, scratch_rows, is_head)


@triton.jit
def _without_padding(chosen: tl.tensor, CHOSEN: tl.constexpr) -> tl.tensor:
    """The length of the list, less the -1s at its end."""
    places = tl.arange(0, triton.next_power_of_2(CHOSEN))
    return tl.max(tl.where(tl.load(chosen + places, places < CHOSEN, -1) >= 0, places + 1, 0))


@triton.jit
def _blocks(chosen: tl.tensor, keys: tl.tensor, stop: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """The blocks that a token's `keys` are in, or -1. Without `chosen`, a block is one entry."""
    if chosen is None:
        blocks = tl.where(keys < stop, keys, -1)
    else:
        blocks = tl.load(chosen + keys // BLOCK_SIZE, keys < stop, -1)
    return blocks


@triton.jit
def _entries(blocks: tl.tensor, keys: tl.tensor, visible: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Where in their sequence those keys are. Negative for those that the token must not read."""
    entries = blocks * BLOCK_SIZE + keys % BLOCK_SIZE
    return tl.where(entries < visible, entries, -1)
