"""Writing rings, and finding a token's earlier rows.

A sequence's tokens are consecutive in a batch, so two tokens with the same slot are as far apart there as
in their sequence. The scratch slot breaks that rule, but its results are never used.
"""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.sparse_decode import with_dense_rows
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import power_of_two


def push(rows: Tensor, ring: Tensor, batch: Batch) -> None:
    rows, (_, length, width) = with_dense_rows(rows), ring.shape
    _push[(len(rows),)](
        rows,
        ring,
        batch.positions,
        batch.slots,
        rows.stride(0),
        RING_STRIDE=ring.stride(0),
        LENGTH=length,
        WIDTH=width,
        CHANNELS=power_of_two(width),
    )


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "slots"])
def _push(
    rows: tl.tensor,
    ring: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    row_stride: tl.tensor,
    RING_STRIDE: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    pdl_wait()
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, CHANNELS)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    is_overwritten = tl.load(slots + token + LENGTH, token + LENGTH < tl.num_programs(0), -1) == slot
    if not is_overwritten:
        row = tl.load(rows + token * row_stride + channels, channels < WIDTH)
        place = slot.to(tl.int64) * RING_STRIDE + position % LENGTH * WIDTH
        tl.store(ring + place + channels, row, channels < WIDTH)


@triton.jit
def tokens_before(slots: tl.tensor, token: tl.tensor, REACH: tl.constexpr) -> tl.tensor:
    """How many of the REACH tokens before this one in the batch are of its sequence."""
    back = 1 + tl.arange(0, triton.next_power_of_2(REACH))
    return tl.sum((tl.load(slots + token - back, back <= token, -1) == tl.load(slots + token)).to(tl.int32))


@triton.jit
def earlier_rows(
    own_row: tl.tensor,
    row_stride: tl.tensor,
    own_ring: tl.tensor,
    position: tl.tensor,
    in_batch: tl.tensor,
    back: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Pointers to the rows `back` positions before a token's. `in_batch` is from `tokens_before`."""
    in_ring = own_ring + (position - back) % LENGTH * WIDTH
    return tl.where(back <= in_batch, own_row - back * row_stride, in_ring)
