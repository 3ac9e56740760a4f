"""Batch-invariant mode, in which a token's result depends on neither its batch nor the number of threads.

Like torch's inference mode, it belongs to a thread, and so covers the greenlets of two-batch overlap.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.cpu.library import load_library
from crossfeed.models.platform import architecture_of


class _Mode(threading.local):
    is_on = False


MODE = _Mode()


@contextmanager
def batch_invariant_mode(is_on: bool = True) -> Iterator[None]:
    """Weights must be prepared in the mode in which they run."""
    before, MODE.is_on = MODE.is_on, is_on
    try:
        yield
    finally:
        MODE.is_on = before


def require_invariant_gpu(architecture: str) -> None:
    # GEMMs choose their tiles by the batch. Elsewhere, the tiles' matrix instructions are not known to add alike.
    if not architecture.startswith(("sm8", "sm9")):
        raise SetupError(
            f"deterministic: needs an NVIDIA GPU of compute capability 8.0 to 9.0, and this is {architecture}"
        )


def require_invariant_kernels(device: torch.device) -> None:
    if device.type == "cuda":
        require_invariant_gpu(architecture_of(device))
    if device.type == "cpu" and load_library() is None:
        raise SetupError("deterministic: needs the CPU's C kernels, which could not be built with `cc`")
