"""The paged KV cache write, with one program per token, page table lookups, and access to packed entries."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.act_quant import MANTISSA_MASK, MIN_AMAX
from crossfeed.models.kernels.paged_cache import SCALE_BYTES, is_packed
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait

_SCALE_BYTES, _MIN_AMAX, _MANTISSA_MASK = map(tl.constexpr, (SCALE_BYTES, MIN_AMAX, MANTISSA_MASK))


def store(entries: Tensor, cache: Tensor, batch: Batch) -> None:
    assert not is_packed(cache), "the kernels that compute packed entries also store them"
    _cache_write_kernel[(len(entries),)](
        entries.contiguous(), cache, *paging_args(batch), cache.stride(0), *cache.shape[2:], num_warps=1
    )


def paging_args(batch: Batch) -> tuple[Tensor, Tensor, Tensor, int]:
    """The kernel arguments that are named in PAGING_ARGS."""
    return batch.positions, batch.slots, batch.page_table, batch.page_table.stride(0)


PAGING_ARGS = ["positions", "slots", "page_table", "table_stride"]


@triton.jit
def entry_offset(
    pages: tl.tensor,
    position: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """An entry's offset within a head's cache. `pages` is the sequence's row of the page table."""
    return tl.load(pages + position // PAGE_SIZE).to(tl.int64) * PAGE_STRIDE + position % PAGE_SIZE * WIDTH


@triton.jit
def as_values(entries: tl.tensor) -> tl.tensor:
    """Gives pointers into a packed cache the type of its E4M3 values. Those into other caches stay as they are."""
    if entries.dtype.element_ty == tl.uint8:
        entries = entries.to(tl.pointer_type(tl.float8e4nv))
    return entries


@triton.jit
def rope_pointers(entries: tl.tensor, VALUES: tl.constexpr) -> tl.tensor:
    """Pointers to the RoPE channels that follow VALUES others in an entry."""
    entries += VALUES
    if entries.dtype.element_ty == tl.uint8:
        entries = entries.to(tl.pointer_type(tl.bfloat16))
    return entries


@triton.jit
def scale_pointers(entries: tl.tensor, ENTRY_WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to packed entries' first scales."""
    return (entries + (ENTRY_WIDTH - _SCALE_BYTES)).to(tl.pointer_type(tl.float32))


@triton.jit
def e4m3_scales(amax: tl.tensor) -> tl.tuple:
    """The smallest powers of two that bring each float32 `amax` into E4M3's range, and their inverses."""
    bits = (tl.maximum(amax, _MIN_AMAX) * (1 / 448.0)).to(tl.int32, bitcast=True)
    scales = ((bits + _MANTISSA_MASK) & ~_MANTISSA_MASK).to(tl.float32, bitcast=True)
    return scales, invert_pow2(scales)


@triton.jit
def invert_pow2(x: tl.tensor) -> tl.tensor:
    """1 / x for a float32 power of two, by negating its exponent. For zero it is large but finite."""
    return ((254 << 23) - x.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def store_values(
    entry: tl.tensor, x: tl.tensor, offs_d: tl.tensor, mask: tl.tensor, ENTRY_WIDTH: tl.constexpr
) -> None:
    """Stores one entry's float32 values, which a packed cache quantizes."""
    if entry.dtype.element_ty == tl.uint8:
        scale, inverse = e4m3_scales(tl.max(tl.where(mask, tl.abs(x), 0.0)))
        tl.store(scale_pointers(entry, ENTRY_WIDTH), scale)
        x *= inverse
    tl.store(as_values(entry) + offs_d, x, mask)


@triton.jit
def load_values(
    entries: tl.tensor,
    offs_d: tl.tensor,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    GROUP: tl.constexpr = 0,
) -> tl.tensor:
    """Loads channels as DTYPE, times a packed cache's scale number GROUP. entries and mask: [count, 1]"""
    values = tl.load(as_values(entries) + offs_d, mask, 0.0).to(DTYPE)
    if entries.dtype.element_ty == tl.uint8:
        values *= tl.load(scale_pointers(entries, ENTRY_WIDTH) + GROUP, mask, 0.0).to(DTYPE)
    return values


@triton.constexpr_function
def kv_width(cache_type: tl.pointer_type, head_size: int) -> int:
    """The width of a GQA cache's entries."""
    return 2 * head_size + (int(_SCALE_BYTES.value) if cache_type.element_ty == tl.uint8 else 0)


@triton.jit
def load_kv(entries: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, HEAD_SIZE: tl.constexpr) -> tl.tuple:
    """Loads a GQA cache's keys and values as DTYPE. entries and mask: [count, 1]"""
    WIDTH: tl.constexpr = kv_width(entries.dtype, HEAD_SIZE)
    offs_d = tl.arange(0, HEAD_SIZE)[None, :]
    keys = load_values(entries, offs_d, mask, DTYPE, WIDTH)
    return keys, load_values(entries, HEAD_SIZE + offs_d, mask, DTYPE, WIDTH, GROUP=1)


@pdl_kernel
@triton.jit(do_not_specialize=PAGING_ARGS)
def _cache_write_kernel(
    entries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pdl_wait()
    token, offs_d = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    pages = page_table + tl.load(slots + token) * table_stride
    entry = cache + entry_offset(pages, tl.load(positions + token), PAGE_STRIDE, PAGE_SIZE, WIDTH)
    mask = offs_d < WIDTH
    tl.store(entry + offs_d, tl.load(entries + token * WIDTH + offs_d, mask), mask)
