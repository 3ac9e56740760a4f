"""Random weights in each quantized format."""

import math

import torch

from crossfeed.models.quantization.quantized import Quantized

# Whether the values are FP4, the scales' type, and the block.
FORMATS = {
    "fp8-joined": (False, torch.float32, (64, 128)),
    "fp8-odd-blocks": (False, torch.uint8, (24, 48)),
    "mxfp8": (False, torch.uint8, (1, 32)),
    "mxfp4": (True, torch.uint8, (1, 32)),
    "fp4-float-scales": (True, torch.float32, (1, 32)),
}
_SQUARE = {"fp8": (False, torch.float32, (128, 128)), "fp8-e8m0": (False, torch.uint8, (128, 128))}


def random_quantized(harness, name, matrices, outputs, inputs):
    """A stack whose GEMM outputs are a little below 1 in size. Neighbouring scales differ."""
    fp4, scale_dtype, block = (FORMATS | _SQUARE)[name]
    if fp4:
        values = torch.randint(
            256, (matrices, outputs, inputs // 2), dtype=torch.uint8, device=harness.device
        )
    else:
        values = (3 * torch.randn(matrices, outputs, inputs, device=harness.device)).to(torch.float8_e4m3fn)
    blocks = matrices, -(-outputs // block[0]), -(-inputs // block[1])
    exponents = -math.log2(3 * inputs**0.5) - 2 * torch.rand(blocks, device=harness.device)
    scales = 2**exponents if scale_dtype == torch.float32 else (exponents + 127).round().to(torch.uint8)
    return Quantized(values, scales, block)
