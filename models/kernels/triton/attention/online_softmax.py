"""Attention's inner loop: a softmax that is built up one block of keys at a time."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def no_keys_yet(ROWS: tl.constexpr, HEAD_SIZE: tl.constexpr) -> tl.tuple:
    """Each row's highest score; and relative to it, the sum of its weights and of its weighted values."""
    peak = tl.full((ROWS,), -1e38, tl.float32)  # finite, since a block may have no visible key
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, HEAD_SIZE), tl.float32)


@triton.jit
def for_cache(queries: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """In the type to multiply the entries in. One instruction widens two FP8 values, but only to float16."""
    if cache.dtype.element_ty.is_fp8() and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float32).to(tl.float16)
    return queries


@triton.jit
def add_keys(so_far: tl.tuple, scores: tl.tensor, values: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """scores: [rows, keys], -inf where hidden; values: [keys, head size]. Weights are 2 ** (score * scale)."""
    peak, total, weighted = so_far
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    total = total * fade + tl.sum(weights, 1)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
    return new_peak, total, weighted


@triton.jit
def hide(scores: tl.tensor, exists: tl.tensor, always: tl.tensor) -> tl.tensor:
    """Sets the scores of keys that do not exist to -inf. `always` is true, but the compiler must not know.

    If Triton sees one product feed another, it splits the first by rows only, and with 64 rows and 8 warps
    computes it twice. It does not see through a branch.
    """
    if always:
        scores = tl.where(exists[None, :], scores, -float("inf"))
    return scores


@triton.jit
def store_partial(
    sums: tl.tuple, output: tl.tensor, log_mass: tl.tensor, rows: tl.tensor, is_row: tl.tensor
) -> None:
    """Writes `rows` of a contiguous Partial."""
    peak, total, weighted = sums
    WIDTH: tl.constexpr = weighted.shape[1]
    divisor = tl.where(total == 0, 1.0, total)
    channels = rows.to(tl.int64)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(output + channels, weighted * (1 / divisor)[:, None], is_row[:, None])
    tl.store(log_mass + rows, tl.where(total == 0, -float("inf"), (peak + tl.log2(divisor)) / LOG2_E), is_row)


@triton.jit
def attend(
    so_far: tl.tuple,
    queries: tl.tensor,
    head_cache: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    last_visible: tl.tensor,  # or None
    scale: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Adds the keys at positions `start` to `stop` of the sequence whose page table row is `pages`.

    queries: [rows, head size]
    last_visible: [rows, 1] or a scalar. None promises whole blocks of KEYS that every row may see.
    """
    HEAD_SIZE: tl.constexpr = queries.shape[1]
    queries, channels = for_cache(queries, head_cache), tl.arange(0, HEAD_SIZE)[None, :]
    # Pages are looked up one block ahead, so that loading keys never waits for the table.
    ahead = start + tl.arange(0, KEYS)
    page = tl.load(pages + ahead // PAGE_SIZE, ahead < stop, 0)
    for block in range(start, stop, KEYS):
        positions = tl.multiple_of(block, KEYS) + tl.arange(0, KEYS)
        offsets = page.to(tl.int64) * PAGE_STRIDE + positions % PAGE_SIZE * (2 * HEAD_SIZE)
        page = tl.load(pages + (positions + KEYS) // PAGE_SIZE, positions + KEYS < stop, 0)
        entries = head_cache + offsets[:, None] + channels
        if last_visible is None:
            keys, values = tl.load(entries), tl.load(entries + HEAD_SIZE)
        else:  # what lies past a sequence's end may be NaN, which even a weight of 0 would spread
            written = positions[:, None] < stop
            keys, values = tl.load(entries, written, 0.0), tl.load(entries + HEAD_SIZE, written, 0.0)

        scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee")
        if last_visible is not None:
            scores = tl.where(positions[None, :] <= last_visible, scores, -float("inf"))
        so_far = add_keys(so_far, scores, values.to(queries.dtype), scale)
    return so_far
