"""Writing paged state: one program per token."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait


def store(entries: Tensor, cache: Tensor, batch: Batch) -> None:
    _store[(len(entries),)](
        entries.contiguous(), cache, *token_places(batch), cache.stride(0), *cache.shape[2:], num_warps=1
    )


def token_places(batch: Batch) -> tuple[Tensor, Tensor, Tensor, int]:
    """The kernel arguments that are named in TOKEN_PLACES."""
    return batch.positions, batch.slots, batch.page_table, batch.page_table.stride(0)


TOKEN_PLACES = ["positions", "slots", "page_table", "table_stride"]


@triton.jit
def entry_offset(
    pages: tl.tensor,
    position: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Within a head's cache. `pages` is the sequence's row of the page table."""
    return tl.load(pages + position // PAGE_SIZE).to(tl.int64) * PAGE_STRIDE + position % PAGE_SIZE * WIDTH


@pdl_kernel
@triton.jit(do_not_specialize=TOKEN_PLACES)
def _store(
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
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    pages = page_table + tl.load(slots + token) * table_stride
    entry = cache + entry_offset(pages, tl.load(positions + token), PAGE_STRIDE, PAGE_SIZE, WIDTH)
    inside = channels < WIDTH
    tl.store(entry + channels, tl.load(entries + token * WIDTH + channels, inside), inside)
