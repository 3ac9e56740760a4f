"""Random weights in each quantized format."""

import math

import torch

from crossfeed.models.quantization.quantized import Encoding, Quantized

# The values' encoding, the scales' type (None for the model's), and the block.
FORMATS = {
    "fp8-joined": (Encoding.FP8, torch.float32, (64, 128)),
    "fp8-odd-blocks": (Encoding.FP8, torch.uint8, (24, 48)),
    "mxfp8": (Encoding.FP8, torch.uint8, (1, 32)),
    "mxfp4": (Encoding.FP4, torch.uint8, (1, 32)),
    "fp4-float-scales": (Encoding.FP4, torch.float32, (1, 32)),
    "nvfp4": (Encoding.FP4, torch.float8_e4m3fn, (1, 16)),
    "int4": (Encoding.INT4, None, (1, 32)),
    "int4-zero-points": (Encoding.INT4, None, (1, 128)),
    "int8-per-channel": (Encoding.INT8, torch.float32, (1, None)),
}
_SQUARE = {
    "fp8": (Encoding.FP8, torch.float32, (128, 128)),
    "fp8-e8m0": (Encoding.FP8, torch.uint8, (128, 128)),
}
_OTHER_GROUPS = {
    "int4-128": (Encoding.INT4, None, (1, 128)),
    "int4-zero-points-32": (Encoding.INT4, None, (1, 32)),
    "int4-zero-points-64": (Encoding.INT4, None, (1, 64)),
}
_SPREADS = {Encoding.FP8: 3, Encoding.FP4: 3, Encoding.INT4: 6, Encoding.INT8: 74}


def random_quantized(harness, name, matrices, outputs, inputs):
    """A stack whose GEMM outputs are a little below 1 in size. Neighbouring scales differ."""
    (encoding, scale_dtype, block), device = (FORMATS | _SQUARE | _OTHER_GROUPS)[name], harness.device
    block = block[0], block[1] or inputs
    if encoding is Encoding.FP8:
        values = (3 * torch.randn(matrices, outputs, inputs, device=device)).to(torch.float8_e4m3fn)
    else:
        shape = matrices, outputs, inputs // encoding.per_byte
        values = torch.randint(256, shape, dtype=torch.uint8, device=device).view(encoding.dtype)
    blocks = matrices, -(-outputs // block[0]), -(-inputs // block[1])
    exponents = -math.log2(_SPREADS[encoding] * inputs**0.5) - 2 * torch.rand(blocks, device=device)
    zero_points = torch.randint(16, blocks, dtype=torch.uint8, device=device) if "zero" in name else None
    row_scales = None
    if name == "nvfp4":
        row_scales = (1 + torch.rand(matrices, outputs, 1, device=device)) / 2**12
        exponents -= row_scales.log2()
    scales = (exponents + 127).round() if scale_dtype == torch.uint8 else 2**exponents
    return Quantized(
        values, scales.to(scale_dtype or harness.dtype), block, encoding, zero_points, row_scales
    )
