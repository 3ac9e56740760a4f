"""Weight dequantization."""

import torch
from torch import Tensor

from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.quantization.quantized import Encoding, Quantized, Weight, unpack_nibbles

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the low three bits; the fourth is the sign


def dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The weight as an unquantized [out, in] tensor."""
    return weight if isinstance(weight, Tensor) else dequantize(weight, dtype)


@dispatch_by_device
def dequantize(weight: Quantized, dtype: torch.dtype) -> Tensor:
    """Dequantizes one matrix."""
    (outputs, inputs), (height, width) = weight.shape, weight.block

    def per_value(blocks: Tensor) -> Tensor:
        return (
            blocks.float().repeat_interleave(height, dim=0).repeat_interleave(width, dim=1)[:outputs, :inputs]
        )

    values, scales = weight.values, weight.scales
    if weight.encoding is Encoding.FP4:
        magnitudes = torch.tensor(FP4_MAGNITUDES, device=values.device)
        values = torch.cat([magnitudes, -magnitudes])[unpack_nibbles(values).int()]
    elif weight.encoding is Encoding.INT4:
        values = unpack_nibbles(values).float() - (
            8 if weight.zero_points is None else per_value(weight.zero_points)
        )
    matrix = values.float() * per_value(
        scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    )
    return (matrix if weight.row_scales is None else matrix * weight.row_scales).to(dtype)
