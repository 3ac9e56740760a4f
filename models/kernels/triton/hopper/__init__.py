"""Warp-specialized attention and FP8 GEMMs for Hopper (H100, H200), in Triton's lower-level dialect, Gluon.

Attention with many rows is bound by the tensor cores, and Triton's compiler leaves those idle while a program
loads keys or computes a softmax. Here a program's warp groups each have one job, and run at the same time.
Every other GPU, dtype and shape takes the portable kernels, and so does the interpreter.
"""

import functools

import triton
from torch import Tensor


def can_use_wgmma(queries: Tensor, *keys: Tensor) -> bool:
    """Whether this is Hopper, and rows can go to wgmma unconverted, by aligned 16-byte cp.async copies."""
    return (
        queries.is_cuda
        and queries.itemsize == 2
        and is_hopper()
        and all(
            x.dtype == queries.dtype and x.data_ptr() % 16 == 0 and x.stride(0) % 16 == 0
            for x in (queries, *keys)
        )
    )


@functools.cache
def is_hopper() -> bool:
    target = triton.runtime.driver.active.get_current_target()
    return (target.backend, target.arch) == ("cuda", 90)
