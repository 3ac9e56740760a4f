"""Sort keys for argmax and top-k: a score and its index packed into one int64, so that a maximum finds both.

The order is total: ties go to the lower index, and even a NaN has a place. An index is thus always valid.
"""

import triton
import triton.language as tl

MIN_KEY = tl.constexpr(-(2**63))


@triton.jit
def pack_key(scores: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """scores: float32; indices: int32, not negative"""
    bits = (scores + 0.0).to(tl.int32, bitcast=True)  # the sum turns -0 into 0
    return (_flip_negatives(bits).to(tl.int64) << 32) | (0x7FFFFFFF - indices).to(tl.int64)


@triton.jit
def key_index(keys: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - keys.to(tl.int32)


@triton.jit
def key_score(keys: tl.tensor) -> tl.tensor:
    return _flip_negatives((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Makes floats' bits order as integers: negative floats would run backwards."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
