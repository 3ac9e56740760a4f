"""The paged KV cache write, with one program per token, and page table lookups."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait


def store(entries: Tensor, cache: Tensor, batch: Batch) -> None:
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
