"""The partition that copies blocks of keys into shared memory.

A token's keys are numbered through its window, in whole blocks, and then through its cache entries. With interleaved
split-KV, only the entries of one split are numbered.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from crossfeed.models.kernels.paged_cache import SCALE_BYTES
from crossfeed.models.kernels.triton.attention.interleaved_split_kv import split_keys
from crossfeed.models.kernels.triton.hopper.shared_memory import (
    arrive,
    arrive_after_copy,
    copy_layout,
    copy_pair_rows,
    copy_vector,
    stage_of,
    wait,
)
from crossfeed.models.kernels.triton.tiles import cdiv

V_HEAD_DIM, BLOCK_N = gl.constexpr(512), gl.constexpr(64)
_SCALE_WIDTH = gl.constexpr(SCALE_BYTES // 2)


@dataclass(frozen=True)
class KeyLayout:
    """Where the keys lie. Widths and strides count 16-bit elements, also in a packed cache."""

    window: int
    ring_stride: int
    ring_len: int
    page_stride: int
    page_size: int
    entry_width: int
    rope_dim: int
    packed: bool
    interleave: int

    @property
    def window_keys(self) -> int:
        return cdiv(int(self.window), BLOCK_N.value) * int(BLOCK_N.value)


@gluon.constexpr_function
def key_layout(*constants: int) -> KeyLayout:
    return KeyLayout(*map(gl.constexpr, constants))


@gluon.jit
def window_rows(window_args: gl.tuple, back: gl.tensor, KEYS: gl.constexpr) -> gl.tuple:
    """Pointers to the rows `back` positions before the token's, and whether each is in its window."""
    rows, row_stride, ring, slots, token, slot, position = window_args
    is_in_batch = gl.load(slots + token - back, back <= token, -1) == slot
    in_ring = ring + slot.to(gl.int64) * KEYS.ring_stride + (position - back) % KEYS.ring_len * V_HEAD_DIM
    sources = gl.where(is_in_batch, rows + (token - back).to(gl.int64) * row_stride, in_ring)
    return gl.multiple_of(sources, 16), (back < KEYS.window) & (back <= position)


@gluon.jit
def mask_rows(scores: gl.tensor, row_stops: gl.tensor, step: gl.tensor) -> gl.tensor:
    """The causal mask for a tile of several tokens. `row_stops`, in shared memory, has each row's number of keys."""
    if row_stops is not None:
        stops = row_stops.load(gl.SliceLayout(1, scores.type.layout)).to(gl.int32) - step * BLOCK_N
        offs_n = gl.arange(0, BLOCK_N, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(offs_n[None, :] < stops[:, None], scores, -float("inf"))
    return scores


@gluon.jit
def producer(
    kv_pipe: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    window_args: gl.tuple,
    cache_args: gl.tuple,
    KEYS: gl.constexpr,
) -> None:
    cache, selected, pages, split = cache_args
    offs_n, step = gl.arange(0, BLOCK_N, gl.SliceLayout(1, copy_layout(4))), 0
    if KEYS.window:
        for first in range(start, gl.minimum(stop, KEYS.window_keys), BLOCK_N):
            if not KEYS.packed:  # otherwise the consumer quantizes the window into these stages
                sources, kv_mask = window_rows(window_args, first + offs_n, KEYS)
                _load_stage(kv_pipe, step, sources, kv_mask, KEYS)
            step += 1
    if cache is not None:
        start, stop = gl.maximum(start - KEYS.window_keys, 0), stop - KEYS.window_keys
        # Pages are looked up one step ahead, and entries two, so that copying waits for neither.
        entries = _entry_indices(selected, start + offs_n, stop, split, KEYS)
        next_entries = _entry_indices(selected, start + BLOCK_N + offs_n, stop, split, KEYS)
        page = gl.load(pages + entries // KEYS.page_size, entries >= 0, 0)
        for first in range(start, stop, BLOCK_N):
            sources = cache + page.to(gl.int64) * KEYS.page_stride
            sources += gl.maximum(entries, 0) % KEYS.page_size * KEYS.entry_width
            kv_mask = entries >= 0
            entries = next_entries
            next_entries = _entry_indices(selected, first + 2 * BLOCK_N + offs_n, stop, split, KEYS)
            page = gl.load(pages + entries // KEYS.page_size, entries >= 0, 0)
            _load_stage(kv_pipe, step, sources, kv_mask, KEYS)
            step += 1


@gluon.jit
def _entry_indices(
    selected: gl.tensor, offs_n: gl.tensor, stop: gl.tensor, split: gl.tensor, KEYS: gl.constexpr
) -> gl.tensor:
    """The keys' indices in their sequence, or -1."""
    offs_key = split_keys(offs_n, split, KEYS.interleave)
    if selected is None:
        entries = gl.where(offs_n < stop, offs_key, -1)
    else:
        entries = gl.load(selected + offs_key, offs_n < stop, -1)
    return entries


@gluon.jit
def _load_stage(
    kv_pipe: gl.tuple, step: gl.tensor, sources: gl.tensor, kv_mask: gl.tensor, KEYS: gl.constexpr
) -> None:
    """Fills a stage with keys, and its vector with their scales (0 if masked) or their mask (0 or -inf)."""
    keys, vectors, kv_full, kv_empty = kv_pipe
    wait(kv_empty, step - kv_empty.shape[0])
    copy_pair_rows(keys, step, sources, kv_mask)
    if KEYS.packed:
        scales = (sources + (KEYS.entry_width - _SCALE_WIDTH)).to(gl.pointer_type(gl.float32))
        copy_vector(stage_of(vectors, step), scales, kv_mask)
        arrive_after_copy(kv_full, step)
    else:
        arrive_after_copy(kv_full, step)
        stage_of(vectors, step).store(gl.where(kv_mask, 0.0, -float("inf")))
        arrive(kv_full, step)
