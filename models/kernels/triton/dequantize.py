"""Weight dequantization, and the loads of quantized tiles that the GEMM kernels share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.mxfp4 import PackedMxfp4
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv
from crossfeed.models.quantization.quantized import Quantized, Weight

_BLOCK_N, _BLOCK_K = 32, 128


def dequantize(values: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype) -> Tensor:
    weight = Quantized(values, scales, block)
    n, k = weight_shape(weight)
    output = torch.empty(n, k, dtype=dtype, device=values.device)
    _dequantize_kernel[cdiv(n, _BLOCK_N), cdiv(k, _BLOCK_K)](
        output, *weight_arguments(weight), n, k, _BLOCK_N, _BLOCK_K
    )
    return output


def weight_shape(weight: Weight | PackedMxfp4) -> tuple[int, int]:
    """(N, K): the numbers of outputs and inputs."""
    if isinstance(weight, PackedMxfp4):
        return weight.shape[1:]
    stored = weight if isinstance(weight, Tensor) else weight.values
    return stored.shape[-2], stored.shape[-1] * (2 if stored.dtype == torch.uint8 else 1)


def weight_arguments(weight: Weight) -> tuple[Tensor, Tensor | None, int, int]:
    """A kernel's `values`, `scales`, `GROUP_N` and `GROUP_K`."""
    if isinstance(weight, Tensor):
        return weight.contiguous(), None, 1, 1
    return weight.values.contiguous(), weight.scales.contiguous(), *weight.block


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
    return tl.load(scales + offs_k // GROUP_K, row_mask & (offs_k < K), 0)


@triton.jit
def load_weights(
    values: tl.tensor,
    block_scales: tl.tensor,
    row_mask: tl.tensor,
    k_start: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Dequantizes [rows, BLOCK_K] to float32, from `row_ptrs` and `load_scales`."""
    if values.dtype.element_ty == tl.uint8:
        packed = load_tile(values, row_mask, k_start // 2, K // 2, BLOCK_K // 2)
        w = tl.interleave(decode_fp4(packed & 15), decode_fp4(packed >> 4))
    else:
        w = load_tile(values, row_mask, k_start, K, BLOCK_K).to(tl.float32)
    block_scales = decode_scales(block_scales)
    NUM_SCALES: tl.constexpr = block_scales.shape[1]
    expanded = tl.broadcast_to(block_scales[:, :, None], (values.shape[0], NUM_SCALES, BLOCK_K // NUM_SCALES))
    return w * tl.reshape(expanded, w.shape)


@triton.jit
def decode_scales(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:  # E8M0: a float32's exponent, except that the smallest is subnormal
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scales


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
) -> None:
    pdl_wait()
    rows, k_start = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None], tl.program_id(1) * BLOCK_K
    values, scales = row_ptrs(values, scales, 0, rows, GROUP_N, GROUP_K, N, K)
    block_scales = load_scales(scales, rows < N, k_start, GROUP_K, K, BLOCK_K)
    w = load_weights(values, block_scales, rows < N, k_start, K, BLOCK_K)
    offs_k = k_start + tl.arange(0, BLOCK_K)[None, :]
    tl.store(output + rows.to(tl.int64) * K + offs_k, w, (rows < N) & (offs_k < K))
