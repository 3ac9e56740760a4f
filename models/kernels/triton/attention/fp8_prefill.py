"""GQA prefill from an FP8 cache on Hopper: segments of the contexts are dequantized for the 16-bit kernel.

Every tile of queries reads the same keys, so dequantizing them once costs far less than in each tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.scheduler.step_shape import CONTEXT_ALIGNMENT
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.chunk_tiles import CHUNK_ARGS
from crossfeed.models.kernels.triton.attention.context_segments import (
    context_segments,
    locate_entries,
    segment_capacity,
)
from crossfeed.models.kernels.triton.hopper import prefill as hopper
from crossfeed.models.kernels.triton.paged_cache import kv_width, load_kv
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait

_MAX_SEGMENT = 32768  # tokens: more than a CUDA graph's contexts
_BLOCK_M = 32


def tokens_per_segment(cache: Tensor, head_size: int, batch: Batch) -> int:
    """How many tokens attend to a segment, weighted by their keys. Segments run in turn, so these must fill the GPU."""
    capacity, longest = _capacity(cache, head_size), max(map(batch.context, batch.chunks))
    pairs = sum(chunk.length * batch.context(chunk) for chunk in batch.chunks)
    return pairs // (len(context_segments(batch, capacity)) * min(capacity, longest))


def fp8_prefill_attention(queries: Tensor, cache: Tensor, batch: Batch, scale: float, output: Tensor) -> None:
    """Fills the chunks' rows of `output`. `scale` is for a base-2 softmax."""
    head_size, (_, kv_heads, page_size, _) = queries.shape[2], cache.shape
    capacity, output = _capacity(cache, head_size), output[batch.decodes :]
    workspace = queries.new_empty(1, kv_heads, capacity, 2 * head_size)
    partial_out = torch.empty_like(output, dtype=torch.float32)
    partial_lse = partial_out.new_empty(output.shape[:2])
    for start, length in context_segments(batch, capacity):
        _dequantize_kv_kernel[length // _BLOCK_M, kv_heads](
            cache,
            workspace,
            batch.chunk_table,
            len(batch.chunk_table),
            start,
            batch.page_table,
            batch.page_table.stride(0),
            PAGE_STRIDE=cache.stride(0),
            HEAD_STRIDE=cache.stride(1),
            PAGE_SIZE=page_size,
            HEAD_SIZE=head_size,
            CAPACITY=capacity,
            ALIGNMENT=CONTEXT_ALIGNMENT,
            STRIDE=batch.stride,
            BLOCK_M=_BLOCK_M,
        )
        segment = hopper.ContextSegment(start, CONTEXT_ALIGNMENT, partial_out, partial_lse)
        hopper.prefill_attention(queries, workspace[:, :, :length], batch, scale, output, segment)


def _capacity(cache: Tensor, head_size: int) -> int:
    return segment_capacity(cache.shape[1] * 2 * head_size, _MAX_SEGMENT)


@pdl_kernel
@triton.jit(do_not_specialize=[*CHUNK_ARGS, "segment_start", "page_table", "table_stride"])
def _dequantize_kv_kernel(
    cache: tl.tensor,
    workspace: tl.tensor,
    chunk_table: tl.tensor,
    chunks: tl.tensor,
    segment_start: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    CAPACITY: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    pdl_wait()
    first_row, kv_head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    has_context, offsets, is_written = locate_entries(
        chunk_table,
        chunks,
        segment_start + first_row,
        page_table,
        table_stride,
        PAGE_STRIDE,
        PAGE_SIZE,
        kv_width(cache.dtype, HEAD_SIZE),
        ALIGNMENT,
        STRIDE,
        BLOCK_M,
    )
    if has_context:
        entries = cache + kv_head * HEAD_STRIDE + offsets
        keys, values = load_kv(entries, is_written, workspace.dtype.element_ty, HEAD_SIZE)
        rows = kv_head * CAPACITY + first_row + tl.arange(0, BLOCK_M)[:, None]
        targets = workspace + rows * (2 * HEAD_SIZE) + tl.arange(0, HEAD_SIZE)[None, :]
        tl.store(targets, keys)
        tl.store(targets + HEAD_SIZE, values)
