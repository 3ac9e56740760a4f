"""Token sampling, with noise that is a pure function of (seed, position, token id).

A request therefore samples the same tokens in any batch, on any replica, and after a restart.
"""

import torch
from torch import Tensor

from crossfeed.models.kernels import ops
from crossfeed.models.kernels.dispatch import dispatch_by_device

_MASK32 = 2**32 - 1


@dispatch_by_device
def sample_tokens(
    logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, limits: Tensor | None = None
) -> Tensor:
    """Samples softmax(logits / temperature) by the Gumbel-max rule. Temperature 0 takes the first maximum.

    logits: [rows, vocabulary], where -inf is never sampled
    temperatures: [rows], float32; seeds: [rows], int64; positions: [rows], int32
    limits: [top_k | top_p | min_p, rows], float32. A top_k of the vocabulary's size, or a top_p above 1, keeps all.
    Returns [token | whether the row is valid, rows], int32. A row with NaN or +inf, or with only -inf, is not.
    """
    scores = logits.to(torch.float32, copy=True)
    is_random = temperatures > 0
    if limits is not None:
        top_k, top_p, min_p = limits
        at = is_random & ((top_k < logits.shape[1]) | (top_p <= 1) | (min_p > 0))
        scores[at] = _truncate(scores[at], temperatures[at], limits[:, at])
    if is_random.any():
        noise = gumbel_noise(seeds[is_random], positions[is_random], logits.shape[1])
        scores[is_random] = scores[is_random] / temperatures[is_random, None] + noise
    best = scores.max(-1)  # NaN if there is one
    return torch.stack([best.indices, best.values.isfinite()]).to(torch.int32)


def _truncate(scores: Tensor, temperatures: Tensor, limits: Tensor) -> Tensor:
    """Applies top-k, top-p and min-p to scores, [rows, vocabulary]. The best token always survives."""
    top_k, top_p, min_p = limits[:, :, None]
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    rank = torch.arange(scores.shape[1], device=scores.device)
    probabilities = ops.softmax((ranked / temperatures[:, None]).masked_fill(rank >= top_k, -torch.inf), -1)
    mass_before = probabilities.cumsum(-1) - probabilities
    dropped = (rank >= top_k) | (mass_before >= top_p) | (probabilities < min_p * probabilities[:, :1])
    return scores.scatter(1, order, ranked.masked_fill(dropped & (rank > 0), -torch.inf))


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocab_size]. Two keys per row, so that no row's noise is another's, permuted."""
    inner_key = _hash(_hash(seeds & _MASK32) ^ positions)[:, None]
    outer_key = _hash(_hash((seeds >> 32) & _MASK32) ^ _hash(positions.long()) ^ (seeds & _MASK32))[:, None]
    bits = _hash(_hash(torch.arange(vocab_size, device=seeds.device) ^ inner_key) ^ outer_key)
    uniform = ((bits >> 9).float() + 0.5) * 2**-23  # exact in float32, and never 0 or 1
    return -ops.log(-ops.log(uniform))


def _hash(word: Tensor) -> Tensor:
    """A bijection on 32-bit words, held in int64, in which every input bit moves every output bit."""
    word = (word + 0x9E3779B9) & _MASK32
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _MASK32
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _MASK32
    return word ^ (word >> 15)
