"""Gumbel-max sampling in two kernels: an argmax in each block of the vocabulary, then one across the blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.sort_key import MIN_KEY, key_index, key_score, pack_key
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2

_BLOCK = 2048


def sample_tokens(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    blocks = cdiv(vocab_size, _BLOCK)
    block_keys = logits.new_empty(rows, blocks, dtype=torch.int64)
    sampled = logits.new_empty(2, rows, dtype=torch.int32)
    _gumbel_argmax_kernel[rows, blocks](
        logits,
        temperatures.contiguous(),
        seeds.contiguous(),
        positions.contiguous(),
        block_keys,
        logits.stride(0),
        vocab_size,
        _BLOCK,
    )
    _argmax_reduce_kernel[(rows,)](block_keys, sampled, blocks, next_power_of_2(blocks), num_warps=1)
    return sampled


@pdl_kernel
@triton.jit(do_not_specialize=["logits", "temperatures", "seeds", "positions", "row_stride"])
def _gumbel_argmax_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    block_keys: tl.tensor,
    row_stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token_ids = block * BLOCK + tl.arange(0, BLOCK)
    mask = token_ids < VOCAB_SIZE
    scores = tl.load(logits + row * row_stride + token_ids, mask).to(tl.float32)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        noise = _gumbel_noise(tl.load(seeds + row), tl.load(positions + row), token_ids)
        scores = scores / temperature + noise
    scores = tl.where(scores == scores, scores, float("inf"))  # a NaN must win, to be seen
    best = tl.max(tl.where(mask, pack_key(scores, token_ids), MIN_KEY))
    tl.store(block_keys + row * tl.num_programs(1) + block, best)


@pdl_kernel
@triton.jit
def _argmax_reduce_kernel(
    block_keys: tl.tensor, sampled: tl.tensor, BLOCKS: tl.constexpr, PADDED: tl.constexpr
) -> None:
    pdl_wait()
    row, blocks = tl.program_id(0), tl.arange(0, PADDED)
    keys = tl.load(block_keys + row * BLOCKS + blocks, blocks < BLOCKS, MIN_KEY)
    best = tl.max(keys)
    tl.store(sampled + row, key_index(best))
    tl.store(sampled + tl.num_programs(0) + row, (tl.abs(key_score(best)) < float("inf")).to(tl.int32))


@triton.jit
def _gumbel_noise(seed: tl.tensor, position: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    """The same bits as the reference `gumbel_noise`, in uint32 arithmetic that wraps by itself."""
    low, high, position = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), position.to(tl.uint32)
    inner_key = _hash(_hash(low) ^ position)
    outer_key = _hash(_hash(high) ^ _hash(position) ^ low)
    bits = _hash(_hash(token_ids.to(tl.uint32) ^ inner_key) ^ outer_key)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2**-23
    return -tl.log(-tl.log(uniform))


@triton.jit
def _hash(word: tl.tensor) -> tl.tensor:
    word += 0x9E3779B9
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)
