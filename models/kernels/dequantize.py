"""Weight dequantization, from FP8 or FP4 with block scales."""

import torch
from torch import Tensor

from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.quantization.quantized import Weight

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the low three bits; the fourth is the sign


def dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The weight as an unquantized [out, in] tensor."""
    if isinstance(weight, Tensor):
        return weight
    return dequantize(weight.values, weight.scales, weight.block, dtype)


@dispatch_by_device
def dequantize(values: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Dequantizes the fields of a two-dimensional `Quantized`."""
    if values.dtype == torch.uint8:
        magnitudes = torch.tensor(FP4_MAGNITUDES, device=values.device)
        nibbles = torch.stack([values & 15, values >> 4], dim=-1).flatten(1)  # the low one is the even column
        values = torch.cat([magnitudes, -magnitudes])[nibbles.int()]
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu).float()
    expanded_scales = scales.repeat_interleave(block[0], dim=0).repeat_interleave(block[1], dim=1)
    return (values.float() * expanded_scales[: values.shape[0], : values.shape[1]]).to(dtype)
