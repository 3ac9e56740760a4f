"""Per-token-group FP8 activation quantization, for dispatch or a GEMM: a float32 scale for each 128 channels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.quantization.quantized import ActQuant

QUANT_GROUP = 128
MIN_AMAX = 1e-10  # keeps the scale of an all-zero group above zero
MANTISSA_MASK = 2**23 - 1  # of a float32


@dataclass(frozen=True, slots=True)
class QuantizedInput:
    """Activations that are ready for a W8A8 GEMM. Both tensors may end with undefined rows."""

    values: Tensor  # [rows, width], FP8
    scales: (
        Tensor  # [rows, groups] with any strides, or [experts, capacity, groups] for rows batched by expert
    )
    tokens: int
    dtype: torch.dtype  # the model's
    original: Tensor | None = None  # [tokens, width], if it was kept for other layers

    def __len__(self) -> int:
        return self.tokens

    @property
    def is_cuda(self) -> bool:
        return self.values.is_cuda

    def __getitem__(self, rows: slice) -> "QuantizedInput":
        start, stop, _ = rows.indices(self.tokens)
        original = None if self.original is None else self.original[rows]
        return QuantizedInput(self.values[start:], self.scales[start:], stop - start, self.dtype, original)


LinearInput = Tensor | QuantizedInput  # [tokens, width]


class ExpertRows(NamedTuple):
    """Says which rows are each local expert's, for a grouped GEMM."""

    counts: Tensor  # [experts], int32
    capacity: int  # an expert's rows start at a multiple of this, or with 0, where those before them end
    expected: int  # the host's estimate of the sum of `counts`, by which tiles are chosen


def unquantized(x: LinearInput) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return from_fp8(x.values[: len(x)], x.scales[: len(x)], x.dtype) if x.original is None else x.original


def compute_scales(amax: Tensor, fp8: torch.dtype, pow2_scales: bool) -> Tensor:
    """The smallest scales that bring each float32 `amax` into FP8's range."""
    scales = amax.clamp(min=MIN_AMAX) * (1 / torch.finfo(fp8).max)
    if pow2_scales:  # rounds up: a nonzero mantissa overflows into the exponent
        scales = ((scales.view(torch.int32) + MANTISSA_MASK) & ~MANTISSA_MASK).view(torch.float32)
    return scales


@dispatch_by_device
def to_fp8(hidden: Tensor, fp8: torch.dtype, pow2_scales: bool = False) -> tuple[Tensor, Tensor]:
    """Quantizes [tokens, hidden] to values [tokens, hidden] and scales [tokens, groups]."""
    width, fp8_max = hidden.shape[1], torch.finfo(fp8).max
    groups = F.pad(hidden.float(), (0, -width % QUANT_GROUP)).view(
        len(hidden), -(-width // QUANT_GROUP), QUANT_GROUP
    )
    scales = compute_scales(groups.abs().amax(2), fp8, pow2_scales)
    values = (groups / scales[:, :, None]).clamp(-fp8_max, fp8_max).flatten(1)[:, :width]
    return values.to(fp8).contiguous(), scales


@dispatch_by_device
def quantize(x: Tensor, quant: ActQuant) -> QuantizedInput:
    """As `to_fp8`, in the layout that the GEMMs read fastest."""
    return QuantizedInput(*to_fp8(x, *quant), len(x), x.dtype, x)


@dispatch_by_device
def from_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype, counts: Tensor | None = None) -> Tensor:
    """Dequantizes [rows, hidden], or [experts, rows, hidden] where only each expert's first `counts` rows matter."""
    return (values.float() * scales.repeat_interleave(QUANT_GROUP, dim=-1)[..., : values.shape[-1]]).to(dtype)
