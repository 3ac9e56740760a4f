"""CPU GEMM on packed weights (our C kernel or oneDNN): for a few tokens, several times faster than `F.linear`."""

import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.cpu.library import call, can_use_amx, load_library, takes

PackedLinear = Callable[[Tensor], Tensor]  # [tokens, in] -> [tokens, out]

_ONEDNN_TOKENS = 8  # oneDNN picks a layout for one number of tokens, and takes any
SPARE_ROWS = 16  # of float32 scratch: AMX reads up to 32 rows of bfloat16 past the last


@dataclass(frozen=True)
class PackedBf16Weights:
    """Weights for the C kernel, stored in bfloat16 for either dtype, which halves what a float32 step reads."""

    weights: Tensor  # [matrices, out rounded up to 32, in]
    outputs: int
    for_amx: bool  # each 16 rows are stored as [in / 2, 16, 2], and the input must be bfloat16
    out_dtype: torch.dtype | None = None  # or the input's

    @classmethod
    def pack_lossless(cls, weights: Tensor) -> "PackedBf16Weights | None":
        """Packs the weights. Returns None if that would lose a bit, or if the kernel cannot take them."""
        if load_library() is None or weights.shape[2] % 32 or not takes(weights):
            return None
        bf16 = weights.to(torch.bfloat16).contiguous()
        if weights.dtype != bf16.dtype and not all(map(torch.equal, map(Tensor.float, bf16), weights)):
            return None
        padding = -weights.shape[1] % 32
        padded = F.pad(bf16, (0, 0, 0, padding)) if padding else bf16
        if for_amx := weights.dtype == torch.bfloat16 and can_use_amx():
            pairs = padded.view(torch.int32).view(-1, 16, padded.shape[2] // 2)
            padded = pairs.mT.contiguous().view(torch.bfloat16).view(padded.shape)
        return cls(padded, weights.shape[1], for_amx)

    def __getitem__(self, index: int) -> "PackedBf16Weights":
        return PackedBf16Weights(self.weights[index : index + 1], self.outputs, self.for_amx)

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], with the first matrix."""
        rows, (_, padded_outputs, width) = x.shape[0], self.weights.shape
        assert x.shape == (rows, width) and takes(x) and (x.dtype == torch.bfloat16 or not self.for_amx)
        out = x.new_empty(rows, self.outputs, dtype=self.out_dtype)
        scratch = x.new_empty(rows + SPARE_ROWS, width + padded_outputs, dtype=torch.float32)
        sizes = rows, self.outputs, padded_outputs, width
        call("linear", x.contiguous(), self.weights, out, scratch, *sizes, self.for_amx)
        return out


def pack_for_cpu(weight: Tensor) -> PackedLinear | None:
    """Packs `weight`, [out, in]. Returns None if this CPU has nothing better than `F.linear`."""
    if not _onednn_has_matrix_unit(weight) and (packed := PackedBf16Weights.pack_lossless(weight[None])):
        return packed
    has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    has_dtype = weight.dtype == torch.float32 or _has_native_bf16(weight)
    return _pack_onednn(weight) if has_onednn and has_dtype else None


def pack_stack(weights: Tensor) -> PackedBf16Weights | None:
    """Packs experts, [matrices, out, in], for the C kernel, unless only oneDNN could use the matrix unit."""
    is_slower = _onednn_has_matrix_unit(weights) and not can_use_amx()
    return None if is_slower else PackedBf16Weights.pack_lossless(weights)


def _onednn_has_matrix_unit(weight: Tensor) -> bool:
    """On AMX or Arm's bfloat16 instructions, oneDNN prefills one matrix faster than the C kernel."""
    return (torch.cpu._is_amx_tile_supported() or platform.machine() != "x86_64") and _has_native_bf16(weight)


def _has_native_bf16(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def reorder_for_onednn(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _ONEDNN_TOKENS)
    return packed


def _pack_onednn(weight: Tensor) -> PackedLinear:
    packed = reorder_for_onednn(weight)

    def gemm(x: Tensor) -> Tensor:
        # oneDNN keeps half a megabyte of code for each shape, so token counts are rounded up to four bits.
        tokens = x.shape[0]
        padding = -tokens % (1 << max(0, tokens.bit_length() - 4))
        padded = F.pad(x, (0, 0, 0, padding)) if padding else x
        result: Tensor = torch.ops.mkldnn._linear_pointwise(padded, packed, None, "none", [], "")
        return result[:tokens] if padding else result

    return gemm
