"""GQA decode attention with split-KV (flash-decoding): each context is split, and the splits' outputs are merged.

The grid depends only on the number of sequences, so a CUDA graph can replay it for any context. The
programs work out the split length themselves, and a program without a split ends at once.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.online_softmax import attend_paged, init_softmax
from crossfeed.models.kernels.triton.paged_cache import PAGING_ARGS, paging_args
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, next_power_of_2


def decode_attention(queries: Tensor, cache: Tensor, batch: Batch, scale: float, output: Tensor) -> None:
    _, heads, head_size = queries.shape
    _, kv_heads, page_size, _ = cache.shape
    gqa_group = heads // kv_heads
    num_splits, min_split_len, tile = _split_config(
        next_power_of_2(batch.decodes), kv_heads, gqa_group, head_size, queries.itemsize
    )
    partial_out, partial_lse = alloc_splits(batch.decodes, output, num_splits)
    _decode_attention_kernel[kv_heads, batch.decodes, num_splits](
        queries,
        cache,
        partial_out,
        partial_lse,
        *paging_args(batch),
        min_split_len,
        scale,
        QUERY_STRIDE=queries.stride(0),
        PAGE_STRIDE=cache.stride(0),
        HEAD_STRIDE=cache.stride(1),
        PAGE_SIZE=page_size,
        GQA_GROUP=gqa_group,
        HEAD_SIZE=head_size,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    merge_splits(partial_out, partial_lse, output, num_splits)


def alloc_splits(tokens: int, output: Tensor, num_splits: int) -> tuple[Tensor, Tensor]:
    """Allocates an output and a base-2 LSE for each token, head and split."""
    _, heads, head_size = output.shape
    partial_out = output.new_empty(tokens, heads, num_splits, head_size, dtype=torch.float32)
    return partial_out, partial_out.new_empty(tokens, heads, num_splits)


def merge_splits(partial_out: Tensor, partial_lse: Tensor, output: Tensor, max_splits: int) -> None:
    tokens, heads, num_splits, head_size = partial_out.shape
    warps = 4 if max_splits > 16 else 1
    _merge_splits_kernel[(tokens * heads,)](
        partial_out, partial_lse, output, num_splits, max_splits, head_size, num_warps=warps
    )


@functools.cache
def _split_config(
    sequences: int, kv_heads: int, gqa_group: int, head_size: int, itemsize: int
) -> tuple[int, int, Tile]:
    """The maximum number of splits, their minimum length in tokens, and the tile.

    Few sequences need many short splits to fill the GPU. Many need splits only to spread out a long context.
    """
    contexts = sequences * next_power_of_2(kv_heads)
    warps = 4 if itemsize == 4 else max(1, head_size // 64)
    tile = Tile(max(16, next_power_of_2(gqa_group)), 32, head_size, warps, stages=3)
    return min(64, max(8, 2048 // contexts)), min(512, max(64, contexts)), tile


@pdl_kernel
@triton.jit(do_not_specialize=[*PAGING_ARGS, "min_split_len"])
def _decode_attention_kernel(
    queries: tl.tensor,
    cache: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    min_split_len: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    pdl_wait()
    kv_head, token, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, num_splits = tl.num_programs(0), tl.num_programs(2)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    split_len = tl.cdiv(tl.maximum(tl.cdiv(position + 1, num_splits), min_split_len), BLOCK_N) * BLOCK_N
    start = split * split_len

    rows, offs_d = tl.arange(0, BLOCK_M), tl.arange(0, HEAD_SIZE)[None, :]
    heads, head_mask = kv_head * GQA_GROUP + rows, rows < GQA_GROUP
    out_rows = (token * kv_heads * GQA_GROUP + heads) * num_splits + split
    if start > position:
        tl.store(partial_lse + out_rows, -float("inf"), head_mask)
        return

    q = tl.load(queries + token * QUERY_STRIDE + heads[:, None] * HEAD_SIZE + offs_d, head_mask[:, None], 0.0)
    head_cache, pages = cache + kv_head * HEAD_STRIDE, page_table + slot * table_stride
    stop = tl.minimum(start + split_len, position + 1)
    state = init_softmax(BLOCK_M, HEAD_SIZE)
    m_i, l_i, acc = attend_paged(
        state, q, head_cache, pages, start, stop, position, scale, PAGE_STRIDE, PAGE_SIZE, BLOCK_N
    )
    tl.store(partial_out + out_rows[:, None] * HEAD_SIZE + offs_d, acc / l_i[:, None], head_mask[:, None])
    tl.store(partial_lse + out_rows, m_i + tl.log2(l_i), head_mask)


@pdl_kernel
@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits_kernel(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    output: tl.tensor,
    num_splits: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """Merges the splits of one token and head. A split with an LSE of -inf has no output."""
    pdl_wait()
    head, offs_d = tl.program_id(0), tl.arange(0, HEAD_SIZE)
    offs_s = tl.arange(0, MAX_SPLITS)[:, None]
    rows = head * num_splits + offs_s
    lses = tl.load(partial_lse + rows, offs_s < num_splits, -float("inf"))
    outs = tl.where(
        lses == -float("inf"),
        0.0,
        tl.load(partial_out + rows * HEAD_SIZE + offs_d[None, :], offs_s < num_splits),
    )
    weights = tl.exp2(lses - tl.maximum(tl.max(lses), -1e38))  # the largest is 1, unless all are 0
    out = tl.sum(weights * outs, 0) / tl.maximum(tl.sum(weights), 1.0)
    tl.store(output + head * HEAD_SIZE + offs_d, out)
