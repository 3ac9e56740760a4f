"""CPU GEMM on packed weights (our C kernel or oneDNN): for a few tokens, several times faster than `F.linear`."""

import ctypes
import functools
import logging
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)

_COMPILE = ["cc", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
PackedLinear = Callable[[Tensor], Tensor]  # [tokens, in] -> [tokens, out]

_ONEDNN_TOKENS = 8  # oneDNN picks a layout for one number of tokens, and takes any


@dataclass(frozen=True)
class PackedBf16Weights:
    """Weights stored in bfloat16 and multiplied in float32, which halves what a float32 step reads."""

    weights: Tensor  # [matrices, out rounded up to 16, in]
    outputs: int

    @classmethod
    def pack_lossless(cls, weights: Tensor) -> "PackedBf16Weights | None":
        """Packs the weights. Returns None if that would lose a bit, or if the kernel cannot take them."""
        if weights.shape[2] % 32:
            return None
        bf16 = weights.to(torch.bfloat16).contiguous()
        is_exact = all(torch.equal(a.to(b.dtype), b) for a, b in zip(bf16, weights, strict=True))
        if not is_exact or _library() is None:
            return None
        padding = -weights.shape[1] % 16
        return cls(torch.nn.functional.pad(bf16, (0, 0, 0, padding)) if padding else bf16, weights.shape[1])

    def __call__(self, x: Tensor, counts: Sequence[int] = ()) -> Tensor:
        """Grouped GEMM, [rows, in] -> [rows, out]. The first `counts[0]` rows use the first matrix, and so on."""
        counts, library = counts or [len(x)], _library()
        matrices, padded_outputs, width = self.weights.shape
        assert library and x.shape == (sum(counts), width) and len(counts) <= matrices
        deinterleaved = torch.cat([x[:, 0::2], x[:, 1::2]], dim=1).float()
        starts = torch.tensor([0, *accumulate(counts)])
        out = deinterleaved.new_empty(len(x), padded_outputs)
        pointers = (tensor.data_ptr() for tensor in (deinterleaved, self.weights, starts, out))
        library.grouped_gemm(*pointers, len(counts), padded_outputs, width, torch.get_num_threads())
        return out[:, : self.outputs].to(x.dtype)


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Compiles the C kernel for this machine's vector instructions, which takes about a second."""
    with tempfile.TemporaryDirectory() as folder:
        built = str(Path(folder, "cpu_gemm.so"))
        try:
            subprocess.run(
                [*_COMPILE, Path(__file__).with_suffix(".c"), "-o", built], check=True, capture_output=True
            )
            library = ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError) as error:
            log.warning("the CPU will be slower, since a kernel could not be built with `cc`: %s", error)
            return None
    library.grouped_gemm.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 3 + [ctypes.c_int]
    return library


def pack_for_cpu(weight: Tensor) -> PackedLinear | None:
    """Packs `weight`, [out, in]. Returns None if this CPU has nothing better than `F.linear`."""
    if packed := pack_stack(weight[None]):
        return packed
    has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    has_dtype = weight.dtype == torch.float32 or _has_native_bf16(weight)
    return _pack_onednn(weight) if has_onednn and has_dtype else None


def pack_stack(weights: Tensor) -> PackedBf16Weights | None:
    """Packs [matrices, out, in] for the C kernel, unless the CPU has native bfloat16: oneDNN then prefills faster."""
    return None if _has_native_bf16(weights) else PackedBf16Weights.pack_lossless(weights)


def _has_native_bf16(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _pack_onednn(weight: Tensor) -> PackedLinear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ONEDNN_TOKENS)

    def gemm(x: Tensor) -> Tensor:
        # oneDNN keeps half a megabyte of code for each shape, so token counts are rounded up to four bits.
        tokens = x.shape[0]
        padding = -tokens % (1 << max(0, tokens.bit_length() - 4))
        padded = F.pad(x, (0, 0, 0, padding)) if padding else x
        result: Tensor = torch.ops.mkldnn._linear_pointwise(padded, packed, None, "none", [], "")
        return result[:tokens] if padding else result

    return gemm
