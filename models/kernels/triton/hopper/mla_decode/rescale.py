"""Conditional rescaling of the online softmax's accumulator."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LOG2_MAX_LAG = gl.constexpr(6)  # a probability may exceed one by this power of two
_ONE = gl.constexpr(0x3F800000)  # the bits of 1.0, since a warp reduces integers in one instruction


@gluon.jit
def lagging_max(m_i: gl.tensor, block_max: gl.tensor) -> gl.tensor:
    """A row's new m_i. It moves only for a much larger score, so that most steps need no rescaling."""
    return gl.where(block_max > m_i + LOG2_MAX_LAG, block_max, m_i)


@gluon.jit
def needs_rescale(alpha: gl.tensor) -> gl.tensor:
    """Whether any of the factors in shared memory is below one. Each warp reads them all."""
    factors = alpha.load(gl.BlockedLayout([2], [32], [8], [0]))
    return gl.min(factors.to(gl.int32, bitcast=True)) < _ONE
