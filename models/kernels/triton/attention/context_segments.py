"""Segments of the prefill chunks' contexts, for kernels that convert cache entries into a workspace first.

The contexts are concatenated, each padded to whole blocks, and taken a segment at a time. Tokens whose context
continues in the next segment leave a partial output and LSE in float32. Memory thus depends on no context's length.
In a CUDA graph, the segments past the last context do nothing.
"""

import triton
import triton.language as tl

from crossfeed.core.scheduler.step_shape import CONTEXT_ALIGNMENT
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.chunk_tiles import context_len, find_context, load_span
from crossfeed.models.kernels.triton.paged_cache import entry_offset
from crossfeed.models.kernels.triton.tiles import cdiv

_MAX_WORKSPACE = 2**27  # values


def segment_capacity(row_values: int, max_rows: int) -> int:
    """The rows of a workspace. It has this size even for short contexts, so that a warm-up meets the peak."""
    rows = min(max_rows, _MAX_WORKSPACE // row_values)
    return max(rows // CONTEXT_ALIGNMENT, 1) * CONTEXT_ALIGNMENT


def context_segments(batch: Batch, capacity: int) -> list[tuple[int, int]]:
    """Each segment's first row and length."""
    rows = sum(cdiv(batch.context(chunk), CONTEXT_ALIGNMENT) for chunk in batch.chunks) * CONTEXT_ALIGNMENT
    return [(start, min(capacity, rows - start)) for start in range(0, rows, capacity)]


@triton.jit
def locate_entries(
    chunk_table: tl.tensor,
    chunks: tl.tensor,
    first_row: tl.tensor,  # among the rows of all the contexts
    page_table: tl.tensor,
    table_stride: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """Whether BLOCK_M rows lie in a context; their entries' offsets, [BLOCK_M, 1]; and which are not padding."""
    chunk, origin = find_context(chunk_table, chunks, first_row, ALIGNMENT, STRIDE)
    positions = first_row - origin + tl.arange(0, BLOCK_M)[:, None]
    offsets, context = tl.zeros_like(positions).to(tl.int64), 0
    if chunk < chunks:
        _, length, slot, position = load_span(chunk_table, chunk)
        pages, context = page_table + slot * table_stride, context_len(position, length, STRIDE)
        offsets = entry_offset(pages, tl.minimum(positions, context - 1), PAGE_STRIDE, PAGE_SIZE, ENTRY_WIDTH)
    return chunk < chunks, offsets, positions < context
