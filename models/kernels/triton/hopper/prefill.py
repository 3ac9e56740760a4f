"""Causal attention for chunks, whose keys are in pages or in a piece of expanded latents.

A *tile* is consecutive tokens times the heads that share their keys. Each processor has one program, which takes
tile after tile. One team fetches, and each of two or three others has 64 of the tile's rows. A team takes one step's
softmax while the tensor cores weigh the values of the step before.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.split_kv import PROCESSORS
from crossfeed.models.kernels.triton.hopper import can_multiply
from crossfeed.models.kernels.triton.hopper.shared_memory import (
    ROWS,
    at,
    copy_rows,
    copy_split_rows,
    product_layout,
    row_layout,
    signal,
    signal_when_copied,
    signals,
    split_tiles,
    start_scores,
    tiles,
    wait,
)
from crossfeed.models.kernels.triton.tiles import ceil_div

_KEYS, _STAGES = gl.constexpr(128), gl.constexpr(2)  # keys in a step; steps in shared memory
_TEAMS = {128: 2, 64: 3}  # by width. Narrow heads have twice the softmax for each product.
_NARROW_GROUP = 8  # with fewer heads to share narrow keys, the portable kernel is as fast


class Piece(NamedTuple):
    """As in `mla_prefill_attention`."""

    chunks: range
    origin: int  # of the first of those
    block: int
    rotary_keys: Tensor  # [rows, rotary]
    means: Tensor
    log_totals: Tensor


class _Shape(NamedTuple):
    """What a kernel is compiled for."""

    teams: int  # that attend
    rows: int  # of a tile
    width: int  # of a head's own keys, and of its values
    heads: int
    group: int  # heads that share their keys
    together: int  # how many groups run at one time: few enough for their keys to stay cached
    rotary: int  # further channels of a key, which all heads share
    query_stride: int
    page_stride: int
    head_stride: int
    row_stride: int
    rotary_stride: int
    page_size: int  # 0 for a piece
    run: int  # consecutive keys that one thread fetches, all from one page
    block: int  # 0 for pages
    token_stride: int  # as in Batch
    query_stages: int


def suits(queries: Tensor, keys: Tensor, key_width: int, value_width: int) -> bool:
    widths = key_width, queries.shape[2] - key_width, value_width
    is_wide = widths in ((128, 0, 128), (128, 64, 128))
    is_narrow = widths == (64, 0, 64) and queries.shape[1] >= _NARROW_GROUP * keys.shape[1]
    return (is_wide or is_narrow) and can_multiply(queries, keys)


def attend(
    queries: Tensor, keys: Tensor, batch: Batch, scale: float, output: Tensor, piece: Piece | None = None
) -> None:
    """Weights are 2 ** (score * scale).

    keys: [pages, kv heads, rows, key | value]. A piece is one page.
    output: [the batch's last tokens, heads, value]
    """
    heads, (_, kv_heads, page_size, _) = queries.shape[1], keys.shape
    width = output.shape[2]
    shape = _Shape(
        teams=_TEAMS[width],
        rows=_TEAMS[width] * ROWS.value,
        width=width,
        heads=heads,
        group=heads // kv_heads,
        together=math.gcd(kv_heads, 16),
        rotary=piece.rotary_keys.shape[1] if piece else 0,
        query_stride=queries.stride(0),
        page_stride=0 if piece else keys.stride(0),
        head_stride=keys.stride(1),
        row_stride=keys.stride(2),
        rotary_stride=piece.rotary_keys.stride(0) if piece else 0,
        page_size=0 if piece else page_size,
        run=8 if piece else math.gcd(page_size, 8),
        block=piece.block if piece else 0,
        token_stride=batch.stride,
        query_stages=1 if piece else 2,  # as shared memory allows
    )
    chunks = piece.chunks if piece else range(len(batch.chunks))
    spans = batch.chunks[chunks.start : chunks.stop]
    count = kv_heads * sum(ceil_div(span.length * shape.group, shape.rows) for span in spans)
    _attend_chunks[(min(count, PROCESSORS),)](
        queries,
        keys,
        output,
        *((piece.rotary_keys, piece.means, piece.log_totals) if piece else (None, None, None)),
        queries.new_zeros(1, dtype=torch.int32),
        batch.chunk_table,
        batch.page_table,
        batch.page_table.stride(0),
        count,
        chunks.start,
        *((piece.origin, page_size) if piece else (0, 2**31 - 1)),
        len(queries) - len(output),
        scale,
        shape,
        num_warps=4,
    )


_COUNTS = ["table_stride", "count", "first_chunk", "first_origin", "piece_length", "first_output"]


@gluon.jit(do_not_specialize=["chunk_table", "page_table", *_COUNTS])
def _attend_chunks(
    queries: gl.tensor,
    keys: gl.tensor,
    output: gl.tensor,
    rotary_keys: gl.tensor,  # these three are None for pages
    means: gl.tensor,
    log_totals: gl.tensor,
    taken: gl.tensor,  # counts the tiles, after each program's first
    chunk_table: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    count: gl.tensor,  # of tiles
    first_chunk: gl.tensor,
    first_origin: gl.tensor,
    piece_length: gl.tensor,
    first_output: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
) -> None:
    # A queue is a ring of tiles, and the signals that a place is filled and that it is used up.
    own = split_tiles(queries, S.query_stages * S.teams, ROWS, S.width, S.rotary)
    own_queue = own, signals(S.query_stages, 128 + 1), signals(S.query_stages, S.teams)
    key_tiles = split_tiles(queries, _STAGES, _KEYS, S.width, S.rotary)
    key_queue = key_tiles, signals(_STAGES, 128), signals(_STAGES, S.teams)
    value_queue = tiles(queries, _STAGES, _KEYS, S.width), signals(_STAGES, 128), signals(_STAGES, S.teams)
    # The tiles' numbers travel with their queries. One past the last ends a team.
    numbers = gl.allocate_shared_memory(gl.int32, [S.query_stages, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    queues = own_queue, key_queue, value_queue, numbers, signals(S.teams, 1)

    work = (chunk_table + 4 * first_chunk, 0, first_origin), count, piece_length
    sources = queries, keys, rotary_keys, page_table, table_stride
    results = output, means, log_totals, first_output
    if S.teams == 2:
        gl.warp_specialize(
            [
                (_fetch, (queues, work, sources, taken, S)),
                (_attend, (queues, work, results, scale, 0, S)),
                (_attend, (queues, work, results, scale, 1, S)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[224, 224],
        )
    else:
        gl.warp_specialize(
            [
                (_fetch, (queues, work, sources, taken, S)),
                (_attend, (queues, work, results, scale, 0, S)),
                (_attend, (queues, work, results, scale, 1, S)),
                (_attend, (queues, work, results, scale, 2, S)),
            ],
            worker_num_warps=[4, 4, 4],
            worker_num_regs=[160, 160, 160],
        )


@gluon.jit
def _row_tiles(span: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gl.load(span + 1) * S.group, S.rows)


@gluon.jit
def _walk_to(number: gl.tensor, chunk: gl.tuple, S: gl.constexpr) -> gl.tuple:
    """The chunk that has a tile: its span, its first tile's number, and its origin. Numbers only rise."""
    span, first, origin = chunk
    while number >= first + _row_tiles(span, S) * (S.heads // S.group):
        first += _row_tiles(span, S) * (S.heads // S.group)
        if S.block:
            context = gl.load(span + 3) + (gl.load(span + 1) - 1) * S.token_stride + 1
            origin += gl.cdiv(context, S.block) * S.block
        span += 4
    return span, first, origin


@gluon.jit
def _locate(number: gl.tensor, chunk: gl.tuple, piece_length: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """A tile's KV head and first row, where its keys start and end, and its steps within the piece."""
    span, first, origin = chunk
    row_tiles, turn = _row_tiles(span, S), (number - first) // S.together
    kv_head = turn // row_tiles * S.together + (number - first) % S.together
    first_row = (row_tiles - 1 - turn % row_tiles) * S.rows  # those with the most keys come first
    last_token = gl.minimum((first_row + S.rows - 1) // S.group, gl.load(span + 1) - 1)
    start, end = gl.maximum(origin, 0), origin + gl.load(span + 3) + last_token * S.token_stride + 1
    return (
        kv_head,
        first_row,
        start,
        end,
        gl.maximum(gl.cdiv(gl.minimum(end, piece_length) - start, _KEYS), 1),
    )


@gluon.jit
def _fetch(queues: gl.tuple, work: gl.tuple, sources: gl.tuple, taken: gl.tensor, S: gl.constexpr) -> None:
    own_queue, key_queue, value_queue, numbers, _ = queues
    own, own_filled, own_used = own_queue
    key_tiles, keys_filled, keys_used = key_queue
    value_tiles, values_filled, values_used = value_queue
    chunk, count, piece_length = work
    queries, keys, rotary_keys, page_table, table_stride = sources
    in_step = gl.arange(0, _KEYS, gl.SliceLayout(1, row_layout(4, S.run)))
    runs, in_run = in_step // S.run * S.run, in_step % S.run

    number, lap, step = gl.program_id(0), 0, 0
    while number < count:
        chunk = _walk_to(number, chunk, S)
        kv_head, first_row, start, end, steps = _locate(number, chunk, piece_length, S)
        pages, head_keys = (
            page_table + gl.load(chunk[0] + 2) * table_stride,
            keys + kv_head.to(gl.int64) * S.head_stride,
        )
        for done in range(steps):  # from the last keys to the first
            first = start + (steps - 1 - done) * _KEYS
            exists = in_step < end - first
            if S.page_size:
                page = gl.load(pages + (first + runs) // S.page_size, runs < end - first, 0)
                rows = (
                    head_keys
                    + page.to(gl.int64) * S.page_stride
                    + (first + runs) % S.page_size * S.row_stride
                )
            else:
                rows = head_keys + (first + runs) * S.row_stride
            rows += in_run * S.row_stride
            wait(keys_used, step - _STAGES)
            copy_rows(at(key_tiles[0], step), rows, exists)
            if S.rotary:
                shared_rows = rotary_keys + (first + runs) * S.rotary_stride + in_run * S.rotary_stride
                copy_rows(at(key_tiles[1], step), shared_rows, exists)
            signal_when_copied(keys_filled, step)
            if done == 0:
                wait(own_used, lap - S.query_stages)
                _fetch_queries(own, lap, queries, chunk[0], kv_head, first_row, S)
                _announce(number, numbers, own_filled, lap)
            wait(values_used, step - _STAGES)
            copy_rows(at(value_tiles, step), rows + S.width, exists)
            signal_when_copied(values_filled, step)
            step += 1
        number, lap = gl.num_programs(0) + gl.atomic_add(taken, 1, sem="relaxed"), lap + 1
    wait(own_used, lap - S.query_stages)
    _announce(number, numbers, own_filled, lap)
    wait(own_filled, lap)


@gluon.jit
def _fetch_queries(
    own: gl.tuple,
    lap: gl.tensor,
    queries: gl.tensor,
    span: gl.tensor,
    kv_head: gl.tensor,
    first_row: gl.tensor,
    S: gl.constexpr,
) -> None:
    offset, length = gl.load(span), gl.load(span + 1)
    for team in range(S.teams):
        rows = first_row + team * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, row_layout(4)))
        tokens, heads = rows // S.group, kv_head * S.group + rows % S.group
        sources = queries + (offset + tokens).to(gl.int64) * S.query_stride + heads * (S.width + S.rotary)
        copy_split_rows(own, lap * S.teams + team, sources, tokens < length)


@gluon.constexpr_function
def _one_number() -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.jit
def _announce(number: gl.tensor, numbers: gl.tensor, filled: gl.tensor, lap: gl.tensor) -> None:
    at(numbers, lap).store(gl.full([1], number, gl.int32, _one_number()))
    signal_when_copied(filled, lap)
    signal(filled, lap)


@gluon.jit
def _next_number(queues: gl.tuple, lap: gl.tensor) -> gl.tensor:
    wait(queues[0][1], lap)
    return gl.max(at(queues[3], lap).load(_one_number()), 0)


@gluon.jit
def _attend(
    queues: gl.tuple, work: gl.tuple, results: gl.tuple, scale: gl.tensor, TEAM: gl.constexpr, S: gl.constexpr
) -> None:
    own_queue, key_queue, value_queue, _, turns = queues
    own, _, own_used = own_queue
    key_tiles, keys_filled, keys_used = key_queue
    value_tiles, values_filled, values_used = value_queue
    chunk, count, piece_length = work
    LAYOUT: gl.constexpr = product_layout(_KEYS)  # of the scores
    lap, step = 0, 0
    number = _next_number(queues, lap)
    while number < count:
        chunk = _walk_to(number, chunk, S)
        kv_head, first_row, start, end, steps = _locate(number, chunk, piece_length, S)
        first_row += TEAM * ROWS
        # These count from the first key of the last step, which is taken first.
        position = chunk[2] + gl.load(chunk[0] + 3) - start - (steps - 1) * _KEYS
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        last_visible = position + rows // S.group * S.token_stride
        # Only the first few steps have keys to hide.
        hiding = gl.cdiv(_KEYS - 1 - position - first_row // S.group * S.token_stride, _KEYS)

        peak = gl.full([ROWS], -1e38, gl.float32, gl.SliceLayout(1, LAYOUT))
        weighted = gl.full([ROWS, S.width], 0.0, gl.float32, product_layout(S.width))
        wait(keys_filled, step)
        _take_turn(turns, step, TEAM)
        pending = start_scores(own, lap * S.teams + TEAM, key_tiles, step)
        signal(turns, TEAM + 1)
        scores = warpgroup_mma_wait(0, deps=[pending])
        signal(keys_used, step)
        wide, peak, total, _fade = _softmax(_hide(scores, last_visible), peak, gl.zeros_like(peak), scale)
        weights = _as_operand(wide, value_tiles)
        for done in range(1, steps):
            wait(keys_filled, step + 1)
            wait(values_filled, step)
            _take_turn(turns, step + 1, TEAM)
            pending = start_scores(own, lap * S.teams + TEAM, key_tiles, step + 1)
            summing = warpgroup_mma(weights, at(value_tiles, step), weighted, is_async=True)
            signal(turns, TEAM + 1)
            scores = warpgroup_mma_wait(1, deps=[pending])
            signal(keys_used, step + 1)
            if done < hiding:
                scores = _hide(scores, last_visible + done * _KEYS)
            wide, peak, total, fade = _softmax(scores, peak, total, scale)
            wait(values_filled, step)  # long past, but it keeps the assembler from moving the next line up
            weighted, weights = warpgroup_mma_wait(0, deps=[summing, weights])
            signal(values_used, step)
            weights = _as_operand(wide, value_tiles)
            weighted *= _by_row(fade, weighted)[:, None]
            step += 1
        signal(own_used, lap)
        wait(values_filled, step)
        weighted = warpgroup_mma(weights, at(value_tiles, step), weighted)
        signal(values_used, step)

        if end > start:  # or an earlier piece finished these rows
            _store(results, (peak, total, weighted), chunk, kv_head, first_row, end <= piece_length, S)
        lap, step = lap + 1, step + 1
        number = _next_number(queues, lap)


@gluon.jit
def _take_turn(turns: gl.tensor, step: gl.tensor, TEAM: gl.constexpr) -> None:
    """The teams start their products in turn, so that one's run during another's softmax."""
    mbarrier.wait(turns.index(TEAM), (step + (TEAM == 0)) & 1)


@gluon.jit
def _hide(scores: gl.tensor, last_visible: gl.tensor) -> gl.tensor:
    keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    return gl.where(keys[None, :] <= last_visible[:, None], scores, -float("inf"))


@gluon.jit
def _softmax(scores: gl.tensor, peak: gl.tensor, total: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """The weights, the new peak and total, and how much the earlier weights fade."""
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, fade = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, new_peak, total * fade + gl.sum(weights, 1), fade


@gluon.jit
def _as_operand(weights: gl.tensor, values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(
        weights.to(values.dtype), gl.DotOperandLayout(0, product_layout(values.shape[2]), 2)
    )


@gluon.jit
def _by_row(vector: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def _store(
    results: gl.tuple,
    sums: gl.tuple,
    chunk: gl.tuple,
    kv_head: gl.tensor,
    first_row: gl.tensor,
    is_finished: gl.tensor,
    S: gl.constexpr,
) -> None:
    output, means, log_totals, first_output = results
    span, _, origin = chunk
    peak, total, weighted = _by_row(sums[0], sums[2]), _by_row(sums[1], sums[2]), sums[2]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, weighted.type.layout)
    rows = first_row + gl.arange(0, ROWS, BY_ROW)
    tokens, heads = rows // S.group, kv_head * S.group + rows % S.group
    places, is_row = (
        (gl.load(span) - first_output + tokens).to(gl.int64) * S.heads + heads,
        tokens < gl.load(span + 1),
    )
    channels = (
        places[:, None] * S.width + gl.arange(0, S.width, gl.SliceLayout(0, weighted.type.layout))[None, :]
    )
    if means is not None:  # noqa: SIM102 (this one is decided when compiling)
        if origin < 0:
            earlier = gl.load(log_totals + places, is_row, 0.0)
            new_peak = gl.maximum(peak, earlier)
            fade, mass = gl.exp2(peak - new_peak), gl.exp2(earlier - new_peak)
            weighted = (
                weighted * fade[:, None] + gl.load(means + channels, is_row[:, None], 0.0) * mass[:, None]
            )
            peak, total = new_peak, total * fade + mass
    weighted *= (1 / total)[:, None]
    if is_finished:
        gl.store(output + channels, weighted, is_row[:, None])
    elif means is not None:
        gl.store(means + channels, weighted, is_row[:, None])
        gl.store(log_totals + places, peak + gl.log2(total), is_row)
