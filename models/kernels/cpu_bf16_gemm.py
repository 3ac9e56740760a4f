"""Builds and calls `cpu_bf16_gemm.c`."""

import ctypes
import functools
import logging
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_COMPILE = ["cc", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


@dataclass(frozen=True)
class SixteenBit:
    """Matrices that are kept in bfloat16, and multiplied in float32. That halves what a float32 step reads."""

    weights: Tensor  # [matrices, out rounded up to 16, in]
    outputs: int

    @classmethod
    def exactly(cls, weights: Tensor) -> "SixteenBit | None":
        """None if a bit of the weights would be lost, or if the kernel cannot take them."""
        if weights.shape[2] % 32:
            return None
        narrow = weights.to(torch.bfloat16).contiguous()
        is_exact = all(torch.equal(a.to(b.dtype), b) for a, b in zip(narrow, weights, strict=True))
        if not is_exact or _library() is None:
            return None
        missing = -weights.shape[1] % 16
        return cls(
            torch.nn.functional.pad(narrow, (0, 0, 0, missing)) if missing else narrow, weights.shape[1]
        )

    def __call__(self, x: Tensor, counts: Sequence[int] = ()) -> Tensor:
        """[rows, in] -> [rows, out]. With several matrices, the first `counts[0]` rows meet the first, and so on."""
        counts, library = counts or [len(x)], _library()
        matrices, padded_outputs, width = self.weights.shape
        assert library and x.shape == (sum(counts), width) and len(counts) <= matrices
        halves = torch.cat([x[:, 0::2], x[:, 1::2]], dim=1).float()
        starts = torch.tensor([0, *accumulate(counts)])
        out = halves.new_empty(len(x), padded_outputs)
        pointers = (tensor.data_ptr() for tensor in (halves, self.weights, starts, out))
        library.grouped_product(*pointers, len(counts), padded_outputs, width, torch.get_num_threads())
        return out[:, : self.outputs].to(x.dtype)


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Built on the machine that runs it, for its own vector instructions. That takes about a second."""
    with tempfile.TemporaryDirectory() as folder:
        built = str(Path(folder, "cpu_bf16_gemm.so"))
        try:
            subprocess.run(
                [*_COMPILE, Path(__file__).with_suffix(".c"), "-o", built], check=True, capture_output=True
            )
            library = ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError) as error:
            log.warning("the CPU will be slower, since a kernel could not be built with `cc`: %s", error)
            return None
    library.grouped_product.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 3 + [ctypes.c_int]
    return library
