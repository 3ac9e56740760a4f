"""Numbers the tiles of a GEMM, dense or grouped by expert, from counts that only the device knows."""

import triton
import triton.language as tl

from crossfeed.models.kernels.act_quant import ExpertRows, QuantizedInput

_GROUP_SIZE_M = tl.constexpr(16)  # concurrent tiles then share both activations and weights in the L2 cache


def scale_strides(x: QuantizedInput, rows: ExpertRows | None) -> tuple[int, int, int]:
    """A scale lies at expert * first + row * second + group * third, with rows numbered through all experts."""
    *expert_stride, row_stride, group_stride = x.scales.stride()
    return (
        expert_stride[0] - rows.capacity * row_stride if rows and expert_stride else 0,
        row_stride,
        group_stride,
    )


@triton.jit
def count_tiles(counts: tl.tensor, N_TILES: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    return tl.sum((counts + BLOCK_M - 1) // BLOCK_M, 0) * N_TILES


@triton.jit
def expert_span(counts: tl.tensor, offs_e: tl.tensor, expert: tl.tensor, capacity: tl.tensor) -> tl.tuple:
    """An expert's first row and its count. The arguments are those of an `ExpertRows`."""
    packed_start = tl.sum(tl.where(offs_e < expert, counts, 0), 0)
    count = tl.sum(tl.where(offs_e == expert, counts, 0), 0)
    return tl.where(capacity > 0, expert * capacity, packed_start), count


@triton.jit
def locate_tile(
    tile: tl.tensor,
    counts: tl.tensor,  # by expert, or None for one matrix of `rows` rows
    offs_e: tl.tensor,
    rows: tl.tensor,  # with `counts`, an expert's capacity
    N_TILES: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """A tile's expert, its first row, the end of that expert's rows, and its place along N."""
    if counts is None:
        expert, start, count = 0, 0, rows
    else:
        tiles = (counts + BLOCK_M - 1) // BLOCK_M * N_TILES
        is_earlier = tl.associative_scan(tiles, 0, _add) <= tile
        expert = tl.sum(is_earlier.to(tl.int32), 0)
        tile -= tl.sum(tl.where(is_earlier, tiles, 0), 0)
        start, count = expert_span(counts, offs_e, expert, rows)
    first_m, in_group = tile // (_GROUP_SIZE_M * N_TILES) * _GROUP_SIZE_M, tile % (_GROUP_SIZE_M * N_TILES)
    height = tl.minimum((count + BLOCK_M - 1) // BLOCK_M - first_m, _GROUP_SIZE_M)
    return expert, start + (first_m + in_group % height) * BLOCK_M, start + count, in_group // height


@triton.jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b
