"""Gumbel-max sampling: an argmax in each block of the vocabulary, then one across the blocks.

Top-k, top-p and min-p need no sort. They keep a prefix of the ranking, so a third kernel checks whether the winner
is in it. If not, it draws again with the same noise, among the tokens that rank higher.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.sort_key import MIN_KEY, key_index, key_score, pack_key
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2

_BLOCK = 2048
_ROW_BLOCK = 8192  # for a program that walks a whole row


def sample_tokens(
    logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, limits: Tensor | None = None
) -> Tensor:
    rows, vocab_size = logits.shape
    if MODE.is_on:  # another row's penalties make them float32, and each dtype has a kernel of its own
        logits = logits.float()
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    blocks = cdiv(vocab_size, _BLOCK)
    block_keys = logits.new_empty(rows, blocks, dtype=torch.int64)
    sampled = logits.new_empty(2, rows, dtype=torch.int32)
    inputs = logits, temperatures.contiguous(), seeds.contiguous(), positions.contiguous()
    _gumbel_argmax_kernel[rows, blocks](*inputs, block_keys, logits.stride(0), vocab_size, _BLOCK)
    _argmax_reduce_kernel[(rows,)](block_keys, sampled, blocks, next_power_of_2(blocks), num_warps=1)
    if limits is not None:
        block = min(_ROW_BLOCK, next_power_of_2(vocab_size))
        _redraw_truncated_kernel[(rows,)](
            *inputs,
            limits.contiguous(),
            sampled,
            logits.stride(0),
            vocab_size,
            block,
            num_warps=cdiv(block, 512),
        )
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


@pdl_kernel
@triton.jit(do_not_specialize=["logits", "temperatures", "seeds", "positions", "limits", "row_stride"])
def _redraw_truncated_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    limits: tl.tensor,
    sampled: tl.tensor,
    row_stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    row, rows = tl.program_id(0), tl.num_programs(0)
    logits += row.to(tl.int64) * row_stride
    temperature, seed, position = tl.load(temperatures + row), tl.load(seeds + row), tl.load(positions + row)
    top_k, top_p, min_p = (
        tl.load(limits + row),
        tl.load(limits + rows + row),
        tl.load(limits + 2 * rows + row),
    )
    token, is_valid = tl.load(sampled + row), tl.load(sampled + rows + row) != 0
    is_open = is_valid & (temperature > 0) & ((top_k < VOCAB_SIZE) | (top_p <= 1) | (min_p > 0))
    while is_open:
        score = tl.load(logits + token).to(tl.float32)
        rank, mass_before, mass, largest = _rank_token(logits, token, score, temperature, VOCAB_SIZE, BLOCK)
        # Top-p is of the top-k's mass. That lies between these two bounds, which mostly decide.
        is_undecided = (mass_before >= top_p * (mass_before + 1)) & (mass_before < top_p * mass)
        if is_undecided & (rank < top_k) & (top_k < VOCAB_SIZE):
            mass = _top_k_mass(logits, top_k.to(tl.int32), score, temperature, VOCAB_SIZE, BLOCK)
        is_open = (rank > 0) & ((rank >= top_k) | (mass_before >= top_p * mass) | (min_p * largest > 1))
        if is_open:
            best = tl.full((), MIN_KEY, tl.int64)
            for start in range(0, VOCAB_SIZE, BLOCK):
                token_ids, scores = _load_scores(logits, start, VOCAB_SIZE, BLOCK)
                keys = pack_key(scores / temperature + _gumbel_noise(seed, position, token_ids), token_ids)
                is_ahead = _is_ahead(scores, token_ids, score, token)
                best = tl.maximum(best, tl.max(tl.where(is_ahead, keys, MIN_KEY)))
            token = key_index(best)
    tl.debug_barrier()  # every warp has read the first draw
    tl.store(sampled + row, token)


@triton.jit
def _load_scores(
    logits: tl.tensor, start: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    token_ids = start + tl.arange(0, BLOCK)
    return token_ids, tl.load(logits + token_ids, token_ids < VOCAB_SIZE, -float("inf")).to(tl.float32)


@triton.jit
def _is_ahead(scores: tl.tensor, token_ids: tl.tensor, score: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (scores > score) | ((scores == score) & (token_ids < token))


@triton.jit
def _rank_token(
    logits: tl.tensor,
    token: tl.tensor,
    score: tl.tensor,
    temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """How many tokens rank higher, their probability, that of all tokens, and the best's.

    Probabilities are relative to the token's own. The noise is bounded, so a winner's cannot be far below the best's.
    """
    ahead, inverse = tl.zeros((BLOCK,), tl.int32), 1 / temperature
    before, total, largest = (
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
    )
    for start in range(0, VOCAB_SIZE, BLOCK):
        token_ids, scores = _load_scores(logits, start, VOCAB_SIZE, BLOCK)
        weights, is_ahead = tl.exp((scores - score) * inverse), _is_ahead(scores, token_ids, score, token)
        ahead += is_ahead.to(tl.int32)
        before += tl.where(is_ahead, weights, 0.0)
        total += weights
        largest = tl.maximum(largest, weights)
    return tl.sum(ahead), tl.sum(before), tl.sum(total), tl.max(largest)


@triton.jit
def _top_k_mass(
    logits: tl.tensor,
    top_k: tl.tensor,
    score: tl.tensor,
    temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The probability of the best `top_k` tokens, relative to `score`'s. A radix select finds the last one's score."""
    key, bit, reached = tl.full((), MIN_KEY, tl.int64), tl.full((), 63, tl.int64), -1
    while (bit >= 32) & (reached != top_k):
        probe, counts = key ^ (tl.full((), 1, tl.int64) << bit), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, VOCAB_SIZE, BLOCK):
            token_ids, scores = _load_scores(logits, start, VOCAB_SIZE, BLOCK)
            counts += (pack_key(scores, token_ids) >= probe).to(tl.int32)
        reached = tl.sum(counts)
        key, bit = tl.where(reached >= top_k, probe, key), bit - 1
    last = key_score(key)
    mass, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        token_ids, scores = _load_scores(logits, start, VOCAB_SIZE, BLOCK)
        mass += tl.where(scores > last, tl.exp((scores - score) / temperature), 0.0)
        counts += (scores > last).to(tl.int32)
    return tl.sum(mass) + (top_k - tl.sum(counts)) * tl.exp((last - score) / temperature)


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
