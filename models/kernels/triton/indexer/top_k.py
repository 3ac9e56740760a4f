"""An exact top-k of rows whose lengths only the device knows: one program per row.

A bitwise radix select finds the k-th score, which takes up to 32 passes. So a long row is first filtered down to
about what registers hold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.triton.indexer.scores import IndexerScoring
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.sort_key import key_score, pack_key
from crossfeed.models.kernels.triton.tiles import NUM_SMS, cdiv, next_power_of_2

_MAX_TOP_K = 4096
_MASK_BITS = tl.constexpr(31)  # the bits of an int32, less its sign
_MIN_INT32 = tl.constexpr(-(2**31))


def topk_per_row(
    scores: Tensor,
    indices: Tensor,
    row_length: int,
    positions: Tensor,
    scoring: IndexerScoring,
    tokens: range,
    selected: Tensor,
) -> None:
    """Fills `selected[tokens]`. `indices` is scratch, as large as `scores`."""
    _, selections, top_k = selected.shape
    if top_k > _MAX_TOP_K:
        raise SetupError(f"attention on a GPU supports a top-k of up to {_MAX_TOP_K}, not {top_k}")
    block = max(128, 2 * next_power_of_2(top_k))
    rows = len(tokens) * selections
    _topk_per_row_kernel[(rows,)](
        scores,
        indices,
        selected,
        positions,
        tokens.start,
        row_length,
        SELECTIONS=selections,
        TOKENS_PER_CANDIDATE=scoring.tokens_per_candidate,
        TOKENS_NEEDED=1 if scoring.blocks else scoring.tokens_per_entry,
        TOP_K=top_k,
        BLOCK=block,
        num_warps=min(16, block // 128) if rows <= NUM_SMS else min(8, cdiv(block, 256)),
        **({} if torch.version.hip else {"maxnreg": 128}),  # room on an SM for two rows of 8 warps
    )


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "first_token"])
def _topk_per_row_kernel(
    scores: tl.tensor,
    indices: tl.tensor,
    selected: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    row_length: tl.tensor,
    SELECTIONS: tl.constexpr,
    TOKENS_PER_CANDIDATE: tl.constexpr,
    TOKENS_NEEDED: tl.constexpr,  # of a candidate's tokens, before it counts
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    scores += row * row_length
    indices += row * row_length
    selected += (first_token * SELECTIONS + row) * TOP_K
    context = tl.load(positions + first_token + row // SELECTIONS) + 1
    count = (context + TOKENS_PER_CANDIDATE - TOKENS_NEEDED) // TOKENS_PER_CANDIDATE
    if count <= TOP_K:
        tl.store(selected + lanes, tl.where(lanes < count, lanes, -1), lanes < TOP_K)
        return

    is_filtered = count > BLOCK
    if is_filtered:
        count = _prefilter(scores, indices, count, TOP_K, BLOCK)
    row_state = scores, indices, is_filtered, count
    _, first_block = _load_candidates(row_state, lanes)
    threshold, above = _find_threshold(first_block, row_state, TOP_K, SLACK=0)

    # Everything above the threshold is kept, and as many ties as still fit.
    above_before, tied_before = 0, 0
    for start in range(0, count, BLOCK):
        offs = start + lanes
        candidates, keys = _load_candidates(row_state, offs)
        is_above, is_tied = keys > threshold, (keys == threshold) & (offs < count)
        both = is_above.to(tl.int32) + (is_tied.to(tl.int32) << 16)  # one scan counts the two
        running, total = tl.cumsum(both), tl.sum(both)
        num_above, num_tied = above_before + (running & 0xFFFF), tied_before + (running >> 16)
        is_kept = is_above | (is_tied & (num_tied <= TOP_K - above))
        tl.store(selected + num_above + tl.minimum(num_tied, TOP_K - above) - 1, candidates, is_kept)
        above_before += total & 0xFFFF
        tied_before += total >> 16


@triton.jit
def _prefilter(
    scores: tl.tensor, indices: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Lists the candidates that may be among the best in `indices`, and counts them.

    Each lane's best is a different score, so the k-th best of those is no higher than the row's.
    """
    lanes = tl.arange(0, BLOCK)
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in tl.range(0, count, BLOCK, loop_unroll_factor=4):
        block_scores = _load_scores(scores, start + lanes, count)
        best = tl.where(block_scores > best, block_scores, best)
    key, _ = _find_threshold(_as_key(best), None, TOP_K, SLACK=TOP_K // 8)
    threshold = key_score(key.to(tl.int64) << 32)

    num_kept = 0
    for first in range(0, count, _MASK_BITS * BLOCK):
        # Few pass, so a lane notes them as bits, and then lists one of those at a time.
        bits, found = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
        for tile in tl.range(tl.minimum(_MASK_BITS, tl.cdiv(count - first, BLOCK)), loop_unroll_factor=4):
            offs = first + tile * BLOCK + lanes
            passes = ~(_load_scores(scores, offs, count) < threshold) & (offs < count)  # as a NaN does
            bits, found = tl.where(passes, bits | (1 << tile), bits), found + passes.to(tl.int32)
        targets = num_kept + tl.cumsum(found) - found
        for i in range(tl.max(found)):
            lowest = bits & -bits
            tiles = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its exponent
            tl.store(indices + targets + i, first + tiles * BLOCK + lanes, bits != 0)
            bits -= lowest
        num_kept += tl.sum(found)
    tl.debug_barrier()
    return num_kept


@triton.jit
def _find_threshold(
    first_block: tl.tensor, row_state: tl.tuple, TOP_K: tl.constexpr, SLACK: tl.constexpr
) -> tl.tuple:
    """Finds a key that TOP_K to TOP_K + SLACK keys reach, or more through ties. With ties, also how many exceed it.

    row_state: as for `_load_candidates`, or None if there are no more keys
    """
    BLOCK: tl.constexpr = first_block.shape[0]
    threshold, bit = tl.full((), _MIN_INT32, tl.int32), tl.full((), 31, tl.int32)
    reached, above = -1, 0
    while (bit >= 0) & ((reached < TOP_K) | (reached > TOP_K + SLACK)):
        probe = threshold ^ (1 << bit)
        reached = tl.sum((first_block >= probe).to(tl.int32))
        if row_state is not None:
            for start in range(BLOCK, row_state[3], BLOCK):
                _, keys = _load_candidates(row_state, start + tl.arange(0, BLOCK))
                reached += tl.sum((keys >= probe).to(tl.int32))
        threshold = tl.where(reached >= TOP_K, probe, threshold)
        above = tl.where(reached >= TOP_K, above, reached)
        bit -= 1
    return threshold, above


@triton.jit
def _load_candidates(row_state: tl.tuple, offs: tl.tensor) -> tl.tuple:
    """Loads some of the candidates that passed the prefilter, and their keys."""
    scores, indices, is_filtered, count = row_state
    candidates = tl.load(indices + offs, is_filtered & (offs < count), offs)
    return candidates, tl.where(offs < count, _as_key(tl.load(scores + candidates, offs < count)), _MIN_INT32)


@triton.jit
def _load_scores(scores: tl.tensor, offs: tl.tensor, count: tl.tensor) -> tl.tensor:
    # Rows are padded to a multiple of 16, and a mask that ends at one allows wide loads.
    loaded = tl.load(scores + offs, offs < tl.cdiv(count, 16) * 16, 0.0)
    return tl.where(offs < count, loaded, -float("inf"))


@triton.jit
def _as_key(scores: tl.tensor) -> tl.tensor:
    """An int32 in the scores' order."""
    return (pack_key(scores, tl.zeros(scores.shape, tl.int32)) >> 32).to(tl.int32)
