"""Activations in FP8, for their way to the experts: each run of 128 channels has a float32 scale."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.twin import triton_on_gpu

RUN = 128
SMALLEST_PEAK = 1e-10  # keeps the scale of a run of zeros above zero


@triton_on_gpu
def to_fp8(hidden: Tensor, fp8: torch.dtype) -> tuple[Tensor, Tensor]:
    """[tokens, hidden] -> values [tokens, hidden] and scales [tokens, runs]"""
    width, largest = hidden.shape[1], torch.finfo(fp8).max
    runs = F.pad(hidden.float(), (0, -width % RUN)).view(len(hidden), -(-width // RUN), RUN)
    scales = runs.abs().amax(2).clamp(min=SMALLEST_PEAK) / largest
    values = (runs / scales[:, :, None]).clamp(-largest, largest).flatten(1)[:, :width]
    return values.to(fp8).contiguous(), scales


@triton_on_gpu
def from_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype, counts: Tensor | None = None) -> Tensor:
    """values: [rows, hidden], or [experts, rows, hidden] of which each expert's first `counts` rows are needed."""
    return (values.float() * scales.repeat_interleave(RUN, dim=-1)[..., : values.shape[-1]]).to(dtype)
