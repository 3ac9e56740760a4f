"""A score and its index as one int64, so that a plain maximum finds both.

The order is total: ties go to the lower index, and even a NaN has a place. An index is thus always valid.
"""

import triton
import triton.language as tl

UNRANKED = tl.constexpr(-(2**63))


@triton.jit
def rank(scores: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """scores: float32; indices: int32, not negative"""
    bits = (scores + 0.0).to(tl.int32, bitcast=True)  # the sum turns -0 into 0
    return (_flip_negatives(bits).to(tl.int64) << 32) | (0x7FFFFFFF - indices).to(tl.int64)


@triton.jit
def index_of(ranks: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - ranks.to(tl.int32)


@triton.jit
def score_of(ranks: tl.tensor) -> tl.tensor:
    return _flip_negatives((ranks >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Read as integers, negative floats run backwards."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
