"""Attention of 64 heads of one token to keys that are also their values: a window of rows, and cached entries.

Three teams work on different steps of the keys. One fetches them, one scores them, and one, which is twice as
large, adds them up by weight. Shared memory has room for the queries and two steps.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.mla_decode import LatentCache
from crossfeed.models.kernels.partial_attention import PartialAttention, empty_partial
from crossfeed.models.kernels.triton.attention.online_softmax import LOG2_E
from crossfeed.models.kernels.triton.attention.split_kv import (
    MAX_TOKENS,
    PROCESSORS,
    find_part,
    merge_parts,
    part_bounds,
    room_for_parts,
)
from crossfeed.models.kernels.triton.hopper import can_multiply
from crossfeed.models.kernels.triton.hopper.shared_memory import (
    ROWS,
    at,
    copy_split_rows,
    product_layout,
    row_layout,
    signal,
    signal_when_copied,
    signals,
    split_tiles,
    start_scores,
    tiles,
    vectors,
    wait,
)
from crossfeed.models.kernels.triton.paged_cache import TOKEN_PLACES, token_places
from crossfeed.models.kernels.triton.tiles import ceil_div, power_of_two

_WIDTH, _KEYS, _STAGES = gl.constexpr(512), gl.constexpr(64), gl.constexpr(2)
_FEWEST_HEADS = 32
_KEYS_PER_MERGE = 384  # that a program gets through in the time that a merge adds


class Window(NamedTuple):
    """As in `sliding_window_attention`."""

    rows: Tensor
    ring: Tensor
    size: int
    sinks: Tensor


def suits(queries: Tensor, value_width: int, *keys: Tensor) -> bool:
    _, heads, width = queries.shape
    is_wide = heads >= _FEWEST_HEADS and value_width == _WIDTH.value and width - value_width in (0, 64)
    return is_wide and queries.stride(1) % 16 == 0 and can_multiply(queries, *keys)


def attend(
    queries: Tensor, entries: LatentCache | None, batch: Batch, scale: float, window: Window | None = None
) -> PartialAttention:
    """queries: [tokens, heads, 512 or 576], for the batch's first tokens"""
    tokens, heads, width = queries.shape
    cache, tokens_per_entry, selected = entries or (None, 1, None)
    rows, ring, size, sinks = window or (None, None, 0, None)
    head_tiles = ceil_div(heads, ROWS.value)
    shares = _shares(tokens, head_tiles, size, entries)
    result = empty_partial(queries, _WIDTH.value)
    scratch, places = room_for_parts(result, shares)
    _attend_to_entries[((tokens + shares) * head_tiles,)](
        queries,
        cache,
        None if selected is None else selected.contiguous(),
        rows,
        ring,
        sinks,
        *result,
        *scratch,
        places,
        *token_places(batch),
        tokens,
        shares,
        *queries.stride()[:2],
        0 if rows is None else rows.stride(0),
        scale,
        PAGE_STRIDE=0 if cache is None else cache.stride(0),
        PAGE_SIZE=0 if cache is None else cache.shape[2],
        TOKENS_PER_ENTRY=tokens_per_entry,
        SELECTED=0 if selected is None else selected.shape[1],
        RING_STRIDE=0 if ring is None else ring.stride(0),
        LENGTH=0 if ring is None else ring.shape[1],
        WINDOW=size,
        TOKENS=MAX_TOKENS,
        HEADS=heads,
        ENTRY_WIDTH=width,
        num_warps=8,
    )
    if shares:
        merge_parts(scratch, places, result, shares)
    return result


def _shares(tokens: int, head_tiles: int, window: int, entries: LatentCache | None) -> int:
    """As for `find_part`, or 0 if merging parts would take longer than they save."""
    if entries is None or tokens > MAX_TOKENS:
        return 0
    shares = max(1, PROCESSORS // head_tiles)
    if entries.selected is None:
        return shares
    keys, parts = window + entries.selected.shape[1], max(1, shares // power_of_two(tokens))
    return shares if keys - keys // parts >= _KEYS_PER_MERGE else 0


@gluon.jit(do_not_specialize=[*TOKEN_PLACES, "tokens", "shares"])
def _attend_to_entries(
    queries: gl.tensor,
    cache: gl.tensor,  # these five may be None
    selected: gl.tensor,
    rows: gl.tensor,
    ring: gl.tensor,
    sinks: gl.tensor,
    output: gl.tensor,
    log_mass: gl.tensor,
    part_outputs: gl.tensor,
    part_log_masses: gl.tensor,
    places: gl.tensor,
    positions: gl.tensor,
    slots: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    tokens: gl.tensor,
    shares: gl.tensor,
    token_stride: gl.tensor,
    query_stride: gl.tensor,
    row_stride: gl.tensor,
    scale: gl.tensor,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    TOKENS_PER_ENTRY: gl.constexpr,
    SELECTED: gl.constexpr,
    RING_STRIDE: gl.constexpr,
    LENGTH: gl.constexpr,
    WINDOW: gl.constexpr,
    TOKENS: gl.constexpr,  # at least `tokens`, if there are shares
    HEADS: gl.constexpr,
    ENTRY_WIDTH: gl.constexpr,
) -> None:
    """A token's keys are numbered through its window, in whole steps, and then through its entries."""
    RECENT: gl.constexpr = (WINDOW + _KEYS - 1) // _KEYS * _KEYS
    TILES: gl.constexpr = (HEADS + ROWS - 1) // ROWS
    FLAT: gl.constexpr = gl.BlockedLayout([2], [32], [8], [0])
    first_head, token = gl.program_id(0) % TILES * ROWS, gl.program_id(0) // TILES
    part, parts, first_row = 0, 1, 0
    if shares > 0:
        each = gl.arange(0, TOKENS, FLAT)
        counts = (gl.load(positions + each, each < tokens, -1) + 1) // TOKENS_PER_ENTRY
        if selected is not None:
            counts = gl.minimum(counts, SELECTED)
        counts = gl.where(each < tokens, RECENT + counts, 0)
        token, part, parts, first_row = find_part(token, each, counts, shares, 2 * _KEYS)
    if token >= tokens:
        return
    gl.store(places + 2 * token, first_row)
    gl.store(places + 2 * token + 1, parts)

    own = split_tiles(queries, 1, ROWS, _WIDTH, ENTRY_WIDTH - _WIDTH)
    keys = split_tiles(queries, _STAGES, _KEYS, _WIDTH, ENTRY_WIDTH - _WIDTH)
    # The keys, -inf for those that are missing, and when a step is fetched and when it is summed.
    queue = keys, vectors(_STAGES, _KEYS), signals(_STAGES, 128 + 1), signals(_STAGES, 1)
    # One step's weights, how much the earlier ones fade, and when those are there.
    weighing = tiles(queries, 1, ROWS, _KEYS).index(0), vectors(1, ROWS).index(0), signals(1, 1)
    own_fetched, masses = signals(1, 256), vectors(2, ROWS)
    tl.debug_barrier()

    heads = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, row_layout(8)))
    own_rows = queries + token.to(gl.int64) * token_stride + heads.to(gl.int64) * query_stride
    copy_split_rows(own, 0, own_rows, heads < HEADS)
    signal_when_copied(own_fetched, 0)

    position, slot = gl.load(positions + token), gl.load(slots + token)
    count = 0 if cache is None else (position + 1) // TOKENS_PER_ENTRY
    if selected is not None:
        selected += token.to(gl.int64) * SELECTED
        listed = gl.arange(0, triton.next_power_of_2(SELECTED), FLAT)
        count = gl.max(gl.where(gl.load(selected + listed, listed < SELECTED, -1) >= 0, listed + 1, 0))
    start, stop = part_bounds(RECENT + count, part, parts, _KEYS)
    steps = gl.cdiv(stop - start, _KEYS)

    recent = rows, row_stride, ring, slots, token, slot, position
    past = cache, selected, page_table + slot * table_stride
    (weighted,) = gl.warp_specialize(
        [
            (_sum, (queue, weighing, steps)),
            (_score, (queue, weighing, steps, own, own_fetched, masses, scale * LOG2_E)),
            (
                _fetch,
                (
                    queue,
                    start,
                    stop,
                    recent,
                    past,
                    WINDOW,
                    RING_STRIDE,
                    LENGTH,
                    PAGE_STRIDE,
                    PAGE_SIZE,
                    ENTRY_WIDTH,
                ),
            ),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[104, 56],
    )

    BY_ROW: gl.constexpr = gl.SliceLayout(1, weighted.type.layout)
    peak, total, fade = masses.index(0).load(BY_ROW), masses.index(1).load(BY_ROW), 1.0
    heads = first_head + gl.arange(0, ROWS, BY_ROW)
    if sinks is not None:
        sink = gl.load(sinks + heads, (part == 0) & (heads < HEADS), -float("inf")) * LOG2_E
        new_peak = gl.maximum(peak, sink)
        fade = gl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + gl.exp2(sink - new_peak)
    means = weighted * gl.where(total == 0, 0.0, fade / total)[:, None]
    logs = (peak + gl.log2(total)) / LOG2_E
    if parts == 1:
        gl.store(log_mass + token * HEADS + heads, logs, heads < HEADS)
        narrow = gl.convert_layout(means.to(output.dtype.element_ty), row_layout(8))
        _store(narrow, output, token, first_head, HEADS)
    else:
        gl.store(part_log_masses + (first_row + part) * HEADS + heads, logs, heads < HEADS)
        _store(means, part_outputs, first_row + part, first_head, HEADS)


@gluon.jit
def _store(
    means: gl.tensor, output: gl.tensor, row: gl.tensor, first_head: gl.tensor, HEADS: gl.constexpr
) -> None:
    heads = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, means.type.layout))[:, None]
    channels = gl.arange(0, _WIDTH, gl.SliceLayout(0, means.type.layout))[None, :]
    gl.store(output + (row.to(gl.int64) * HEADS + heads) * _WIDTH + channels, means, heads < HEADS)


@gluon.jit
def _fetch(
    queue: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    recent: gl.tuple,
    past: gl.tuple,
    WINDOW: gl.constexpr,
    RING_STRIDE: gl.constexpr,
    LENGTH: gl.constexpr,
    PAGE_STRIDE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    ENTRY_WIDTH: gl.constexpr,
) -> None:
    RECENT: gl.constexpr = (WINDOW + _KEYS - 1) // _KEYS * _KEYS
    rows, row_stride, ring, slots, token, slot, position = recent
    cache, selected, pages = past
    in_step, step = gl.arange(0, _KEYS, gl.SliceLayout(1, row_layout(4))), 0
    if WINDOW:
        for first in range(start, gl.minimum(stop, RECENT), _KEYS):
            back = first + in_step
            is_in_batch = gl.load(slots + token - back, back <= token, -1) == slot
            in_ring = ring + slot.to(gl.int64) * RING_STRIDE + (position - back) % LENGTH * ENTRY_WIDTH
            sources = gl.where(is_in_batch, rows + (token - back).to(gl.int64) * row_stride, in_ring)
            _enqueue(queue, step, gl.multiple_of(sources, 16), (back < WINDOW) & (back <= position))
            step += 1
    if cache is not None:
        start, stop = gl.maximum(start - RECENT, 0), stop - RECENT
        # Pages are looked up one step ahead, and entries two, so that copying waits for neither.
        entries = _entries(selected, start + in_step, stop)
        following = _entries(selected, start + _KEYS + in_step, stop)
        page = gl.load(pages + entries // PAGE_SIZE, entries >= 0, 0)
        for first in range(start, stop, _KEYS):
            sources = (
                cache + page.to(gl.int64) * PAGE_STRIDE + gl.maximum(entries, 0) % PAGE_SIZE * ENTRY_WIDTH
            )
            exists = entries >= 0
            entries, following = following, _entries(selected, first + 2 * _KEYS + in_step, stop)
            page = gl.load(pages + entries // PAGE_SIZE, entries >= 0, 0)
            _enqueue(queue, step, sources, exists)
            step += 1


@gluon.jit
def _entries(selected: gl.tensor, numbers: gl.tensor, stop: gl.tensor) -> gl.tensor:
    """Where in their sequence these are, or -1."""
    if selected is None:
        entries = gl.where(numbers < stop, numbers, -1)
    else:
        entries = gl.load(selected + numbers, numbers < stop, -1)
    return entries


@gluon.jit
def _enqueue(queue: gl.tuple, step: gl.tensor, sources: gl.tensor, exists: gl.tensor) -> None:
    keys, hidden, fetched, summed = queue
    wait(summed, step - _STAGES)
    copy_split_rows(keys, step, sources, exists)
    signal_when_copied(fetched, step)
    at(hidden, step).store(gl.where(exists, 0.0, -float("inf")))
    signal(fetched, step)


@gluon.jit
def _score(
    queue: gl.tuple,
    weighing: gl.tuple,
    steps: gl.tensor,
    own: gl.tuple,
    own_fetched: gl.tensor,
    masses: gl.tensor,
    scale: gl.tensor,
) -> None:
    """Leaves in `masses` each row's highest score, and relative to it the sum of its weights."""
    keys, hidden, fetched, summed = queue
    shared_weights, shared_fade, weighed = weighing
    LAYOUT: gl.constexpr = product_layout(_KEYS)
    peak = gl.full([ROWS], -1e38, gl.float32, gl.SliceLayout(1, LAYOUT))
    total = gl.zeros_like(peak)
    wait(own_fetched, 0)
    for step in range(steps):
        wait(fetched, step)
        pending, bias = start_scores(own, 0, keys, step), at(hidden, step).load(gl.SliceLayout(0, LAYOUT))
        scores = warpgroup_mma_wait(0, deps=[pending]) * scale + bias[None, :]
        new_peak = gl.maximum(peak, gl.max(scores, 1))
        weights, fade = gl.exp2(scores - new_peak[:, None]), gl.exp2(peak - new_peak)
        wait(summed, step - 1)
        shared_weights.store(weights.to(shared_weights.dtype))
        shared_fade.store(fade)
        fence_async_shared()
        signal(weighed, step)
        peak, total = new_peak, total * fade + gl.sum(weights, 1)
    masses.index(0).store(peak)
    masses.index(1).store(total)


@gluon.jit
def _sum(queue: gl.tuple, weighing: gl.tuple, steps: gl.tensor) -> gl.tuple:
    keys, _, _, summed = queue
    weights, fade, weighed = weighing
    LAYOUT: gl.constexpr = product_layout(_WIDTH, 8)
    weighted = gl.zeros([ROWS, _WIDTH], gl.float32, LAYOUT)
    for step in range(steps):
        wait(weighed, step)
        weighted *= fade.load(gl.SliceLayout(1, LAYOUT))[:, None]
        weighted = warpgroup_mma(weights, at(keys[0], step), weighted)
        signal(summed, step)
    return (weighted,)
