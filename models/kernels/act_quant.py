"""Activations in FP8, for the way to the experts or for a product: each run of 128 channels has a float32 scale."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.dispatch import triton_on_gpu

QUANT_GROUP = 128
SMALLEST_PEAK = 1e-10  # keeps the scale of a run of zeros above zero
MANTISSA = 2**23 - 1  # a float32's bits


def scales_for(peaks: Tensor, fp8: torch.dtype, powers_of_two: bool) -> Tensor:
    """The smallest that bring each of the float32 `peaks` into FP8's range."""
    scales = peaks.clamp(min=SMALLEST_PEAK) * (1 / torch.finfo(fp8).max)
    if powers_of_two:  # any mantissa is carried into the exponent
        scales = ((scales.view(torch.int32) + MANTISSA) & ~MANTISSA).view(torch.float32)
    return scales


@triton_on_gpu
def to_fp8(hidden: Tensor, fp8: torch.dtype, powers_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """[tokens, hidden] -> values [tokens, hidden] and scales [tokens, runs]"""
    width, largest = hidden.shape[1], torch.finfo(fp8).max
    runs = F.pad(hidden.float(), (0, -width % QUANT_GROUP)).view(
        len(hidden), -(-width // QUANT_GROUP), QUANT_GROUP
    )
    scales = scales_for(runs.abs().amax(2), fp8, powers_of_two)
    values = (runs / scales[:, :, None]).clamp(-largest, largest).flatten(1)[:, :width]
    return values.to(fp8).contiguous(), scales


@triton_on_gpu
def from_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype, counts: Tensor | None = None) -> Tensor:
    """values: [rows, hidden], or [experts, rows, hidden] of which each expert's first `counts` rows are needed."""
    return (values.float() * scales.repeat_interleave(QUANT_GROUP, dim=-1)[..., : values.shape[-1]]).to(dtype)
