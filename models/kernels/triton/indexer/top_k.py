"""An exact top-k of rows whose lengths only the device knows: one program per row.

The k-th best score is found bit by bit, which takes up to 32 counts. So a long row is first thinned out to
about what registers hold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.triton.attention.split_kv import PROCESSORS
from crossfeed.models.kernels.triton.indexer.scores import Scoring
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.ranking import rank, score_of
from crossfeed.models.kernels.triton.tiles import ceil_div, power_of_two

_LARGEST_TOP_K = 4096
_MARKS = tl.constexpr(31)  # the bits of an int32, less its sign
_LOWEST = tl.constexpr(-(2**31))


def keep_best(
    scores: Tensor,
    indices: Tensor,
    row_length: int,
    positions: Tensor,
    scoring: Scoring,
    tokens: range,
    selected: Tensor,
) -> None:
    """Fills `selected[tokens]`. `indices` is scratch, as large as `scores`."""
    _, lists, top_k = selected.shape
    if top_k > _LARGEST_TOP_K:
        raise SetupError(f"attention on a GPU supports a top-k of up to {_LARGEST_TOP_K}, not {top_k}")
    tile = max(128, 2 * power_of_two(top_k))
    rows = len(tokens) * lists
    _keep_best[(rows,)](
        scores,
        indices,
        selected,
        positions,
        tokens.start,
        row_length,
        LISTS=lists,
        TOKENS_PER_CANDIDATE=scoring.tokens_per_candidate,
        TOKENS_NEEDED=1 if scoring.blocks else scoring.tokens_per_entry,
        TOP_K=top_k,
        TILE=tile,
        num_warps=min(16, tile // 128) if rows <= PROCESSORS else min(8, ceil_div(tile, 256)),
        **({} if torch.version.hip else {"maxnreg": 128}),  # room on a processor for two rows of 8 warps
    )


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "first_token"])
def _keep_best(
    scores: tl.tensor,
    indices: tl.tensor,
    selected: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    row_length: tl.tensor,
    LISTS: tl.constexpr,
    TOKENS_PER_CANDIDATE: tl.constexpr,
    TOKENS_NEEDED: tl.constexpr,  # of a candidate's tokens, before it counts
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    row, lanes = tl.program_id(0), tl.arange(0, TILE)
    scores += row * row_length
    indices += row * row_length
    selected += (first_token * LISTS + row) * TOP_K
    context = tl.load(positions + first_token + row // LISTS) + 1
    count = (context + TOKENS_PER_CANDIDATE - TOKENS_NEEDED) // TOKENS_PER_CANDIDATE
    if count <= TOP_K:
        tl.store(selected + lanes, tl.where(lanes < count, lanes, -1), lanes < TOP_K)
        return

    is_thinned = count > TILE
    if is_thinned:
        count = _thin_out(scores, indices, count, TOP_K, TILE)
    contest = scores, indices, is_thinned, count
    _, first_tile = _remaining(contest, lanes)
    bar, above = _find_bar(first_tile, contest, TOP_K)

    # Everything above the bar is kept, and of what is level with it, as much as still fits.
    better_before, level_before = 0, 0
    for start in range(0, count, TILE):
        places = start + lanes
        candidates, keys = _remaining(contest, places)
        is_better, is_level = keys > bar, (keys == bar) & (places < count)
        both = is_better.to(tl.int32) + (is_level.to(tl.int32) << 16)  # one scan counts the two
        running, total = tl.cumsum(both), tl.sum(both)
        better, level = better_before + (running & 0xFFFF), level_before + (running >> 16)
        is_kept = is_better | (is_level & (level <= TOP_K - above))
        tl.store(selected + better + tl.minimum(level, TOP_K - above) - 1, candidates, is_kept)
        better_before += total & 0xFFFF
        level_before += total >> 16


@triton.jit
def _thin_out(
    scores: tl.tensor, indices: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Lists the candidates that may be among the best in `indices`, and counts them.

    Each lane's best is a different score, so the k-th best of those is no higher than the row's.
    """
    lanes = tl.arange(0, TILE)
    best = tl.full((TILE,), -float("inf"), tl.float32)
    for start in tl.range(0, count, TILE, loop_unroll_factor=4):
        some = _load_scores(scores, start + lanes, count)
        best = tl.where(some > best, some, best)
    key, _ = _find_bar(_as_key(best), None, TOP_K)
    bar = score_of(key.to(tl.int64) << 32)

    listed = 0
    for first in range(0, count, _MARKS * TILE):
        # Few pass, so a lane notes them as bits, and then lists one of those at a time.
        marks, found = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.int32)
        for tile in tl.range(tl.minimum(_MARKS, tl.cdiv(count - first, TILE)), loop_unroll_factor=4):
            places = first + tile * TILE + lanes
            passes = ~(_load_scores(scores, places, count) < bar) & (places < count)  # as a NaN does
            marks, found = tl.where(passes, marks | (1 << tile), marks), found + passes.to(tl.int32)
        targets = listed + tl.cumsum(found) - found
        for turn in range(tl.max(found)):
            lowest = marks & -marks
            tiles = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its exponent
            tl.store(indices + targets + turn, first + tiles * TILE + lanes, marks != 0)
            marks -= lowest
        listed += tl.sum(found)
    tl.debug_barrier()
    return listed


@triton.jit
def _find_bar(first_tile: tl.tensor, contest: tl.tuple, TOP_K: tl.constexpr) -> tl.tuple:
    """A key that TOP_K keys reach, or, through ties, more. In that case, also how many exceed it.

    contest: as for `_remaining`, or None if there are no more keys
    """
    TILE: tl.constexpr = first_tile.shape[0]
    bar, bit = tl.full((), _LOWEST, tl.int32), tl.full((), 31, tl.int32)
    reached, above = -1, 0
    while (bit >= 0) & (reached != TOP_K):
        trial = bar ^ (1 << bit)
        reached = tl.sum((first_tile >= trial).to(tl.int32))
        if contest is not None:
            for start in range(TILE, contest[3], TILE):
                _, keys = _remaining(contest, start + tl.arange(0, TILE))
                reached += tl.sum((keys >= trial).to(tl.int32))
        bar, above = tl.where(reached >= TOP_K, trial, bar), tl.where(reached >= TOP_K, above, reached)
        bit -= 1
    return bar, above


@triton.jit
def _remaining(contest: tl.tuple, places: tl.tensor) -> tl.tuple:
    """Some of the candidates that are still in the running, and their keys."""
    scores, indices, is_thinned, count = contest
    candidates = tl.load(indices + places, is_thinned & (places < count), places)
    return candidates, tl.where(
        places < count, _as_key(tl.load(scores + candidates, places < count)), _LOWEST
    )


@triton.jit
def _load_scores(scores: tl.tensor, places: tl.tensor, count: tl.tensor) -> tl.tensor:
    # Rows are padded to a multiple of 16, and a mask that ends at one allows wide loads.
    loaded = tl.load(scores + places, places < tl.cdiv(count, 16) * 16, 0.0)
    return tl.where(places < count, loaded, -float("inf"))


@triton.jit
def _as_key(scores: tl.tensor) -> tl.tensor:
    """An int32 in the scores' order."""
    return (rank(scores, tl.zeros(scores.shape, tl.int32)) >> 32).to(tl.int32)
