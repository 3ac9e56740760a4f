"""Maps programs to prefill chunks on the device, so that a grid depends only on upper bounds and suits a CUDA graph."""

import triton
import triton.language as tl

from crossfeed.models.batch import Batch

CHUNK_ARGS = ["chunk_table", "chunks"]  # the table, and its length
CHUNK_BLOCK = tl.constexpr(64)  # chunks that a program looks at in one step


def max_chunk_tiles(batch: Batch, rows_per_token: int, block_m: int) -> int:
    """How many tiles `find_chunk_tile` numbers. Each chunk has up to one that is empty."""
    return (len(batch.positions) - batch.decodes) * rows_per_token // block_m + len(batch.chunk_table)


@triton.jit
def load_span(chunk_table: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    span = chunk_table + 4 * chunk
    return tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)


@triton.jit
def find_chunk_tile(
    chunk_table: tl.tensor,
    chunks: tl.tensor,
    tile: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """A tile's chunk, and its first row there, which is negative for an empty tile.

    A chunk's last rows have the most keys, so they come first.
    """
    first_offset, chunk = tl.load(chunk_table), -1
    for start in range(0, chunks, CHUNK_BLOCK):
        offs = start + tl.arange(0, CHUNK_BLOCK)
        rows_before = (tl.load(chunk_table + 4 * offs, offs < chunks, 0) - first_offset) * ROWS_PER_TOKEN
        chunk += tl.sum(((rows_before // BLOCK_M + offs <= tile) & (offs < chunks)).to(tl.int32))
    offset, length, _, _ = load_span(chunk_table, chunk)
    in_chunk = tile - (offset - first_offset) * ROWS_PER_TOKEN // BLOCK_M - chunk
    return chunk, (tl.cdiv(length * ROWS_PER_TOKEN, BLOCK_M) - 1 - in_chunk) * BLOCK_M


@triton.jit
def context_len(position: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return position + (length - 1) * STRIDE + 1


@triton.jit
def aligned_contexts(
    chunk_table: tl.tensor, offs: tl.tensor, chunks: tl.tensor, ALIGNMENT: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """The context lengths of the chunks `offs`, each rounded up to ALIGNMENT. 0 from chunk number `chunks` on."""
    lengths = tl.load(chunk_table + 4 * offs + 1, offs < chunks, 0)
    positions = tl.load(chunk_table + 4 * offs + 3, offs < chunks, 0)
    return tl.where(lengths > 0, tl.cdiv(context_len(positions, lengths, STRIDE), ALIGNMENT) * ALIGNMENT, 0)


@triton.jit
def sum_contexts(
    chunk_table: tl.tensor, chunks: tl.tensor, ALIGNMENT: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """The sum of the first chunks' `aligned_contexts`."""
    total = 0
    for start in range(0, chunks, CHUNK_BLOCK):
        total += tl.sum(
            aligned_contexts(chunk_table, start + tl.arange(0, CHUNK_BLOCK), chunks, ALIGNMENT, STRIDE)
        )
    return total


@triton.jit
def find_context(
    chunk_table: tl.tensor, chunks: tl.tensor, row: tl.tensor, ALIGNMENT: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    """The chunk that has `row` of the concatenated `aligned_contexts`, or `chunks`; and the row of its position 0."""
    chunk, origin, total = 0, 0, 0
    for start in range(0, chunks, CHUNK_BLOCK):
        offs = start + tl.arange(0, CHUNK_BLOCK)
        contexts = aligned_contexts(chunk_table, offs, chunks, ALIGNMENT, STRIDE)
        is_earlier = (total + tl.cumsum(contexts) <= row) & (offs < chunks)
        chunk += tl.sum(is_earlier.to(tl.int32))
        origin += tl.sum(tl.where(is_earlier, contexts, 0))
        total += tl.sum(contexts)
    return chunk, origin
