"""Attention for an H100 or H200 alone, in Triton's lower-level dialect, Gluon.

Attention with many rows is bound by the tensor cores, and Triton's compiler leaves those idle while a program
loads keys or takes a softmax. Here a program's warps form *teams* with a job each, which run at the same time.
Every other GPU, type and shape takes the portable kernels, and so does the interpreter.
"""

import functools

import triton
from torch import Tensor


def can_multiply(queries: Tensor, *keys: Tensor) -> bool:
    """Rows go from memory to the tensor cores as they are, in aligned pieces of 16 bytes."""
    return (
        queries.is_cuda
        and queries.itemsize == 2
        and _is_hopper()
        and all(
            x.dtype == queries.dtype and x.data_ptr() % 16 == 0 and x.stride(0) % 16 == 0
            for x in (queries, *keys)
        )
    )


@functools.cache
def _is_hopper() -> bool:
    target = triton.runtime.driver.active.get_current_target()
    return (target.backend, target.arch) == ("cuda", 90)
