"""Batch-invariant split-KV: a token's keys are dealt out to a fixed number of splits, `interleave` at a time.

A key's split thus follows from its index alone, and the grid is bounded for any context. Prefill and decode take the
same kernel. In a prefill chunk, a query tile holds several tokens, which share their loads of the keys.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.partial_attention import PartialAttention
from crossfeed.models.kernels.triton.attention.split_kv import SplitLaunch
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2

QUERY_TILE_ARGS = ["chunk_table", "first_token", "tile_tokens"]
_SPLITS = tl.constexpr(8)
_MAX_SCRATCH_BYTES = 2**28
_MERGE_BLOCK = 1024  # values


def run_interleaved_splits(
    launch: Callable[[SplitLaunch], None],
    result: PartialAttention,
    batch: Batch,
    max_keys: Callable[[int], int],
    interleave: int,
    block_q: int,
) -> None:
    """Fills `result`, for the batch's first tokens, with as many tokens at a time as the scratch holds.

    max_keys: the most keys of a token with a given context; block_q: the most tokens in a query tile
    The kernel writes [splits, tokens of the launch, heads]: an LSE for each, and an output unless that is -inf.
    """
    tokens, heads, width = result.output.shape
    dtype = torch.float16 if result.output.itemsize == 2 else torch.float32

    def splits_for(context: int) -> int:
        return max(1, min(int(_SPLITS.value), cdiv(max_keys(context), interleave)))

    # The scratch does not depend on the contexts, so a warm-up meets its full size.
    max_splits = splits_for(2**31)
    rows = min(tokens * max_splits, max(max_splits, _MAX_SCRATCH_BYTES // (heads * width * dtype.itemsize)))
    scratch = PartialAttention(
        result.lse.new_empty(rows, heads, width, dtype=dtype), result.lse.new_empty(rows, heads)
    )
    # Only the device knows the decodes' context lengths.
    ranges = [(range(min(tokens, batch.decodes)), max_splits, 1)]
    if tokens > batch.decodes:
        ranges.append(
            (range(batch.decodes, tokens), splits_for(max(map(batch.context, batch.chunks))), block_q)
        )
    block_heads = min(next_power_of_2(heads), _MERGE_BLOCK // width)
    for token_range, splits, tile_tokens in ranges:
        size = rows // splits
        for part in (token_range[start : start + size] for start in range(0, len(token_range), size)):
            tiles = cdiv(len(part), tile_tokens) + (len(batch.chunk_table) if tile_tokens > 1 else 0)
            query_tiles = batch.chunk_table, part.start, tile_tokens
            launch(SplitLaunch(tiles, splits, scratch, None, part.stop, 0, query_tiles))
            _merge_interleaved_splits_kernel[len(part), cdiv(heads, block_heads)](
                *scratch, *result, part.start, splits, heads, width, block_heads
            )


@triton.jit
def find_query_tile(
    tile: tl.tensor,
    offs_q: tl.tensor,
    slots: tl.tensor,
    chunk_table: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    tile_tokens: tl.tensor,
) -> tl.tuple:
    """A tile's first token, which is `end_token` if it has none, and how many it has, all of one sequence.

    A tile starts at every multiple of `tile_tokens`. After those come the tiles of chunks that start elsewhere.
    offs_q: 0, 1, 2 and so on, for at least `tile_tokens`
    """
    token, aligned_tiles = first_token + tile * tile_tokens, (end_token - first_token - 1) // tile_tokens + 1
    if tile >= aligned_tiles:
        token = tl.load(chunk_table + 4 * (tile - aligned_tiles))
        is_new = (token > first_token) & (token < end_token) & ((token - first_token) % tile_tokens != 0)
        token = tl.where(is_new, token, end_token)
    room = tl.minimum(end_token - token, tile_tokens - (token - first_token) % tile_tokens)
    is_own = tl.load(slots + token + offs_q, offs_q < room, -1) == tl.load(slots + token, room > 0, 0)
    return token, tl.minimum(room, tl.min(tl.where(is_own, room, offs_q)))


@triton.jit
def split_length(count: tl.tensor, split: tl.tensor, INTERLEAVE: tl.constexpr) -> tl.tensor:
    """How many of the first `count` keys a split has."""
    ROUND: tl.constexpr = INTERLEAVE * _SPLITS
    return count // ROUND * INTERLEAVE + tl.minimum(
        tl.maximum(count % ROUND - split * INTERLEAVE, 0), INTERLEAVE
    )


@triton.jit
def split_keys(offs_n: tl.tensor, split: tl.tensor, INTERLEAVE: tl.constexpr) -> tl.tensor:
    """The indices, among all of a token's keys, of a split's keys `offs_n`. Without INTERLEAVE, they are the same."""
    if INTERLEAVE:
        offs_n = (offs_n // INTERLEAVE * _SPLITS + split) * INTERLEAVE + offs_n % INTERLEAVE
    return offs_n


@pdl_kernel
@triton.jit(do_not_specialize=["first_token", "splits"])
def _merge_interleaved_splits_kernel(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    first_token: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Adds the splits in order. One without keys adds an exact zero, whether or not it was launched."""
    pdl_wait()
    token, heads = tl.program_id(0), tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    rows, split_stride, offs_d = (
        token * HEADS + heads,
        tl.num_programs(0) * HEADS,
        tl.arange(0, WIDTH)[None, :],
    )
    lses, m_i = (), tl.full((BLOCK_HEADS, 1), -1e38, tl.float32)
    for split in tl.static_range(_SPLITS):
        mask = (heads < HEADS) & (split < splits)
        lses += (tl.load(partial_lse + split * split_stride + rows, mask, -float("inf")),)  # type: ignore[assignment]
        m_i = tl.maximum(m_i, lses[split])
    l_i, acc = tl.zeros((BLOCK_HEADS, 1), tl.float32), tl.zeros((BLOCK_HEADS, WIDTH), tl.float32)
    for split in tl.static_range(_SPLITS):
        sources = partial_out + (split * split_stride + rows) * WIDTH + offs_d
        weight = tl.exp(lses[split] - m_i)
        l_i += weight
        acc += weight * tl.load(sources, lses[split] != -float("inf"), 0.0).to(tl.float32)
    out_rows, divisor = first_token.to(tl.int64) * HEADS + rows, tl.where(l_i == 0, 1.0, l_i)
    tl.store(output + out_rows * WIDTH + offs_d, acc * (1 / divisor), heads < HEADS)
    tl.store(lse + out_rows, tl.where(l_i == 0, -float("inf"), m_i + tl.log(divisor)), heads < HEADS)
