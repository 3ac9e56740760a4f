"""Load-balanced split-KV: divides the tokens' keys among a fixed number of programs, and merges their outputs.

A token gets splits in proportion to its keys. That is worked out on the device, so a CUDA graph can replay it
for any contexts. A token with several splits keeps them in consecutive rows of a scratch `PartialAttention`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.partial_attention import PartialAttention
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2

MAX_SPLIT_TOKENS = 512  # a larger batch is not split


class SplitLaunch(NamedTuple):
    """An attention kernel's grid and arguments, for load-balanced or for interleaved split-KV."""

    programs: int  # on the grid's first axis, for each tile of heads
    splits: int  # its second axis
    scratch: PartialAttention
    split_info: Tensor | None
    end_token: int
    split_budget: int
    query_tiles: tuple[Tensor, int, int] | tuple[None, None, None] = (
        None,
        None,
        None,
    )  # for `find_query_tile`


def run_balanced_splits(
    launch: Callable[[SplitLaunch], None], result: PartialAttention, split_budget: int, dtype: torch.dtype
) -> None:
    """Fills `result`. `dtype` is that of the splits' outputs."""
    tokens, heads, width = result.output.shape
    outputs = result.lse.new_empty(split_budget + 1, heads, width, dtype=dtype)
    scratch = PartialAttention(outputs, result.lse.new_empty(split_budget + 1, heads))
    split_info = outputs.new_empty(tokens, 2, dtype=torch.int32)
    launch(SplitLaunch(tokens + split_budget, 1, scratch, split_info, tokens, split_budget))
    if split_budget:
        _merge_ragged_splits(scratch, split_info, result, split_budget)


@triton.jit
def find_split(
    program: tl.tensor, offs_t: tl.tensor, kv_lens: tl.tensor, split_budget: tl.tensor, MIN_LEN: tl.constexpr
) -> tl.tuple:
    """A program's token, its split, the token's number of splits, and the token's first scratch row.

    offs_t: 0, 1, 2 and so on; kv_lens: each token's, and then zeros. There are at most `split_budget` more
    splits than tokens, and at most as many need a scratch row. Spare programs get a token past the last.
    """
    split_len = tl.maximum(tl.cdiv(tl.sum(kv_lens), split_budget), MIN_LEN)
    num_splits = tl.maximum(kv_lens // split_len, 1)
    is_earlier = tl.cumsum(num_splits) <= program
    token = tl.sum(is_earlier.to(tl.int32))
    first_program = tl.sum(tl.where(is_earlier, num_splits, 0))
    first_row = tl.sum(tl.where(is_earlier & (num_splits > 1), num_splits, 0))
    return token, program - first_program, tl.sum(tl.where(offs_t == token, num_splits, 0)), first_row


@triton.jit
def split_bounds(count: tl.tensor, split: tl.tensor, num_splits: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """Where a split of `count` keys starts and stops. It starts at a multiple of STEP, and may be empty."""
    steps = tl.cdiv(count, STEP)
    return steps * split // num_splits * STEP, tl.minimum(steps * (split + 1) // num_splits * STEP, count)


def _merge_ragged_splits(
    scratch: PartialAttention, split_info: Tensor, result: PartialAttention, split_budget: int
) -> None:
    """Merges into `result`. split_info: [tokens, first scratch row | splits]. An unsplit token is already there."""
    tokens, heads, width = result.output.shape
    block_heads, block_splits, block_d, warps = _merge_config(
        split_budget // next_power_of_2(tokens), heads, width, scratch.output.itemsize
    )
    block_d = min(block_d, width)
    _merge_ragged_splits_kernel[tokens, cdiv(heads, block_heads), width // block_d](
        *scratch, split_info, *result, heads, width, block_heads, block_splits, block_d, num_warps=warps
    )


def _merge_config(typical_splits: int, heads: int, width: int, itemsize: int) -> tuple[int, int, int, int]:
    """A program's heads, splits at a time, channels and warps."""
    if typical_splits > 16:
        return (1, 32, 64, 1) if itemsize == 2 else (1, 64, 32, 2)
    if typical_splits > 4:
        return 1, 16, 128, 1
    if typical_splits > 1:
        return 1, 4, width, 1
    # Few tokens are split, and a program for each head would take long just to end.
    return min(16, next_power_of_2(heads)), 2, width, 4


@pdl_kernel
@triton.jit
def _merge_ragged_splits_kernel(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    split_info: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0)
    first_row, num_splits = tl.load(split_info + 2 * token), tl.load(split_info + 2 * token + 1)
    if num_splits == 1:
        return

    # Tiles are [splits, heads, channels]. The last head stands in for those past it.
    heads = tl.minimum(tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), HEADS - 1)[:, None]
    offs_d = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    m_i, l_i = tl.full((BLOCK_HEADS, 1), -1e38, tl.float32), tl.zeros((BLOCK_HEADS, 1), tl.float32)
    acc = tl.zeros((BLOCK_HEADS, BLOCK_D), tl.float32)
    for start in range(0, num_splits, BLOCK_SPLITS):
        offs_s = start + tl.arange(0, BLOCK_SPLITS)[:, None, None]
        rows = (first_row + offs_s) * HEADS + heads[None, :, :]
        lses = tl.load(partial_lse + rows, offs_s < num_splits, -float("inf"))
        outs = tl.load(partial_out + rows * WIDTH + offs_d[None, :, :], offs_s < num_splits, 0.0)
        m_new = tl.maximum(m_i, tl.max(lses, 0))
        weights, alpha = tl.exp(lses - m_new[None, :, :]), tl.exp(m_i - m_new)
        l_i = l_i * alpha + tl.sum(weights, 0)
        acc = acc * alpha + tl.sum(weights * outs, 0)
        m_i = m_new
    out_rows, divisor = token * HEADS + heads, tl.where(l_i == 0, 1.0, l_i)
    tl.store(output + out_rows * WIDTH + offs_d, acc / divisor)
    tl.store(lse + out_rows, tl.where(l_i == 0, -float("inf"), m_i + tl.log(divisor)))
