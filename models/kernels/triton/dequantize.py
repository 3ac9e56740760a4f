"""Weight dequantization, and the loads of quantized tiles that the GEMM kernels share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.mxfp4 import PackedMxfp4
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv
from crossfeed.models.quantization.quantized import Encoding, Quantized, Weight

_BLOCK_N, _BLOCK_K = 32, 128


def dequantize(weight: Quantized, dtype: torch.dtype) -> Tensor:
    n, k = weight_shape(weight)
    output = torch.empty(n, k, dtype=dtype, device=weight.values.device)
    _dequantize_kernel[cdiv(n, _BLOCK_N), cdiv(k, _BLOCK_K)](
        output, *weight_arguments(weight), n, k, _BLOCK_N, _BLOCK_K, **weight_keywords(weight)
    )
    return output


def weight_shape(weight: Weight | PackedMxfp4) -> tuple[int, int]:
    """(N, K): the numbers of outputs and inputs."""
    *_, n, k = weight.shape
    return n, k


def weight_arguments(weight: Weight) -> tuple[Tensor, Tensor | None, int, int]:
    """A kernel's `values`, `scales`, `GROUP_N` and `GROUP_K`."""
    if isinstance(weight, Tensor):
        return weight.contiguous(), None, 1, 1
    return weight.values.contiguous(), weight.scales.contiguous(), *weight.block


def weight_keywords(weight: Weight) -> dict[str, object]:
    """A kernel's `zero_points`, `row_scales` and `INT4`, for the formats that have them."""
    if isinstance(weight, Tensor):
        return {}
    if weight.encoding is Encoding.INT4:
        return {"zero_points": weight.zero_points, "INT4": True}
    return {} if weight.row_scales is None else {"row_scales": weight.row_scales}


@triton.jit
def row_ptrs(
    values: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    """Pointers to the values and to the scales of some rows of one matrix in a stack."""
    STORED_K: tl.constexpr = K // 2 if values.dtype.element_ty == tl.uint8 else K
    scale_rows = matrix * ((N + GROUP_N - 1) // GROUP_N) + rows // GROUP_N
    return (
        values + (matrix * N + rows.to(tl.int64)) * STORED_K,
        scales + scale_rows * ((K + GROUP_K - 1) // GROUP_K),
    )


@triton.jit
def load_scales(
    scales: tl.tensor,
    row_mask: tl.tensor,
    k_start: tl.tensor,
    GROUP_K: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads [rows, spans] scales as stored, for BLOCK_K columns. A span is sure to lie within one scale block."""
    # Two spans at least: Triton would load a lone column once for every value that it scales.
    SCALE_SPAN: tl.constexpr = min(BLOCK_K // 2, GROUP_K & -GROUP_K)
    offs_k = k_start + tl.arange(0, BLOCK_K // SCALE_SPAN)[None, :] * SCALE_SPAN
    return tl.load(scales + offs_k // GROUP_K, row_mask & (offs_k < K), 0.0)


@triton.jit
def load_weights(
    values: tl.tensor,
    block_scales: tl.tensor,
    row_mask: tl.tensor,
    k_start: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    block_zeros: tl.tensor,  # or None
    INT4: tl.constexpr,
) -> tl.tensor:
    """Dequantizes [rows, BLOCK_K] to float32, from `row_ptrs` and `load_scales`, but for the rows' scales."""
    if INT4:
        packed = load_tile(values, row_mask, k_start // 2, K // 2, BLOCK_K // 2)
        w = tl.interleave(packed & 15, packed >> 4).to(tl.float32)
        w -= 8.0 if block_zeros is None else repeat_columns(block_zeros.to(tl.float32), BLOCK_K)
    elif values.dtype.element_ty == tl.uint8:
        packed = load_tile(values, row_mask, k_start // 2, K // 2, BLOCK_K // 2)
        w = tl.interleave(decode_fp4(packed & 15), decode_fp4(packed >> 4))
    else:
        w = load_tile(values, row_mask, k_start, K, BLOCK_K).to(tl.float32)
    return w * repeat_columns(decode_scales(block_scales), BLOCK_K)


@triton.jit
def repeat_columns(spans: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, spans] -> [rows, WIDTH]"""
    ROWS: tl.constexpr = spans.shape[0]
    SPANS: tl.constexpr = spans.shape[1]
    return tl.reshape(tl.broadcast_to(spans[:, :, None], (ROWS, SPANS, WIDTH // SPANS)), (ROWS, WIDTH))


@triton.jit
def decode_scales(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:  # E8M0: a float32's exponent, except that the smallest is subnormal
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def load_tile(
    rows: tl.tensor, row_mask: tl.tensor, k_start: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Loads [rows, BLOCK_K], padded with zeros. `rows` is [rows, 1] pointers; `k_start` is a multiple of BLOCK_K."""
    offs_k = tl.multiple_of(k_start, BLOCK_K) + tl.arange(0, BLOCK_K)[None, :]
    return tl.load(rows + offs_k, row_mask if K % BLOCK_K == 0 else row_mask & (offs_k < K), 0.0)


@triton.jit
def decode_fp4(codes: tl.tensor) -> tl.tensor:
    """Decodes E2M1. In a float16's sign, low exponent bits and first mantissa bit, a code is 2 ** 14 too small."""
    bits = codes.to(tl.uint16)
    return ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14


@pdl_kernel
@triton.jit
def _dequantize_kernel(
    output: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    zero_points: tl.tensor = None,
    row_scales: tl.tensor = None,
    INT4: tl.constexpr = False,
) -> None:
    pdl_wait()
    rows, k_start = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None], tl.program_id(1) * BLOCK_K
    values, scales = row_ptrs(values, scales, 0, rows, GROUP_N, GROUP_K, N, K)
    block_scales = load_scales(scales, rows < N, k_start, GROUP_K, K, BLOCK_K)
    block_zeros = None
    if zero_points is not None:
        zero_points += rows * ((K + GROUP_K - 1) // GROUP_K)
        block_zeros = load_scales(zero_points, rows < N, k_start, GROUP_K, K, BLOCK_K)
    w = load_weights(values, block_scales, rows < N, k_start, K, BLOCK_K, block_zeros, INT4)
    if row_scales is not None:
        w *= tl.load(row_scales + rows, rows < N, 0.0)
    offs_k = k_start + tl.arange(0, BLOCK_K)[None, :]
    tl.store(output + rows.to(tl.int64) * K + offs_k, w, (rows < N) & (offs_k < K))
