"""Drawing tokens. Each block of the vocabulary names its best, and a second kernel picks among those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.ranking import UNRANKED, index_of, rank, score_of
from crossfeed.models.kernels.triton.tiles import ceil_div, power_of_two

_BLOCK = 2048


def sample_tokens(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    blocks = ceil_div(vocab_size, _BLOCK)
    finalists = logits.new_empty(rows, blocks, dtype=torch.int64)
    drawn = logits.new_empty(2, rows, dtype=torch.int32)
    _best_of_block[rows, blocks](
        logits,
        temperatures.contiguous(),
        seeds.contiguous(),
        positions.contiguous(),
        finalists,
        logits.stride(0),
        vocab_size,
        _BLOCK,
    )
    _best_of_row[(rows,)](finalists, drawn, blocks, power_of_two(blocks), num_warps=1)
    return drawn


@pdl_kernel
@triton.jit(do_not_specialize=["logits", "temperatures", "seeds", "positions", "row_stride"])
def _best_of_block(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    finalists: tl.tensor,
    row_stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token_ids = block * BLOCK + tl.arange(0, BLOCK)
    inside = token_ids < VOCAB_SIZE
    scores = tl.load(logits + row * row_stride + token_ids, inside).to(tl.float32)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        noise = _gumbel_noise(tl.load(seeds + row), tl.load(positions + row), token_ids)
        scores = scores / temperature + noise
    scores = tl.where(scores == scores, scores, float("inf"))  # a NaN must win, to be seen
    best = tl.max(tl.where(inside, rank(scores, token_ids), UNRANKED))
    tl.store(finalists + row * tl.num_programs(1) + block, best)


@pdl_kernel
@triton.jit
def _best_of_row(finalists: tl.tensor, drawn: tl.tensor, BLOCKS: tl.constexpr, PADDED: tl.constexpr) -> None:
    pdl_wait()
    row, blocks = tl.program_id(0), tl.arange(0, PADDED)
    ranks = tl.load(finalists + row * BLOCKS + blocks, blocks < BLOCKS, UNRANKED)
    best = tl.max(ranks)
    tl.store(drawn + row, index_of(best))
    tl.store(drawn + tl.num_programs(0) + row, (tl.abs(score_of(best)) < float("inf")).to(tl.int32))


@triton.jit
def _gumbel_noise(seed: tl.tensor, position: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    """The same bits as the plain `gumbel_noise`, in words that wrap by themselves."""
    low, high, position = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), position.to(tl.uint32)
    inner_key = _mix(_mix(low) ^ position)
    outer_key = _mix(_mix(high) ^ _mix(position) ^ low)
    bits = _mix(_mix(token_ids.to(tl.uint32) ^ inner_key) ^ outer_key)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2**-23
    return -tl.log(-tl.log(uniform))


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word += 0x9E3779B9
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)
