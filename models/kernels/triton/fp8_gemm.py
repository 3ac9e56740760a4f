"""Block-scaled W8A8 FP8 GEMM. The tensor cores accumulate one K block, and then its scales are applied."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP
from crossfeed.models.kernels.triton.act_quant import to_fp8
from crossfeed.models.kernels.triton.dequantize import decode_scales, load_tile, row_ptrs, weight_shape
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import Tile, cdiv
from crossfeed.models.quantization.quantized import Quantized

# Measured on an H200. Two programs fit an SM, and one applies its scales while the other multiplies.
FP8_TILE = Tile(64, QUANT_GROUP, QUANT_GROUP, warps=4, stages=4)
_GROUP_SIZE_M = 16  # concurrent programs then share both activations and weights in the L2 cache
_CUBLAS_SCALE_ALIGNMENT = 4  # each row of scales must be a multiple of this long
_CUBLAS_N_ALIGNMENT = 16


def quantize_activations(x: Tensor, weight: Quantized, pad_rows: int = 0) -> tuple[Tensor, Tensor]:
    return to_fp8(x, weight.values.dtype, weight.input_scales == "power of two", pad_rows)


def fp8_linear(x: Tensor, weight: Quantized) -> Tensor:
    """Uses cuBLAS, which is faster, where it takes the shape, and otherwise the Triton kernel."""
    n, k = weight_shape(weight)
    fits = n % _CUBLAS_N_ALIGNMENT == 0 and k % (QUANT_GROUP * _CUBLAS_SCALE_ALIGNMENT) == 0
    if fits and x.dtype == torch.bfloat16 and _cublas_has_block_scaling(x.device):
        return _cublas_gemm(x, weight)
    return _triton_gemm(x, weight)


@functools.cache
def _cublas_has_block_scaling(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.version.cuda:
        return False
    version = tuple(map(int, torch.version.cuda.split(".")))
    return version >= (12, 9) and torch.cuda.get_device_capability(device) == (9, 0)


def _cublas_gemm(x: Tensor, weight: Quantized) -> Tensor:
    values, scales = quantize_activations(x, weight, pad_rows=-len(x) % _CUBLAS_SCALE_ALIGNMENT)
    a_scales, b_scales = scales.T.contiguous(), weight.scales.contiguous()
    if b_scales.dtype == torch.uint8:
        b_scales = b_scales.view(torch.float8_e8m0fnu).float()
    output = torch._scaled_mm(values, weight.values.contiguous().T, a_scales.T, b_scales.T, out_dtype=x.dtype)
    return output[: len(x)]


def _triton_gemm(x: Tensor, weight: Quantized) -> Tensor:
    tokens, (n, k) = len(x), weight_shape(weight)
    tile, output = FP8_TILE, x.new_empty(tokens, n)
    m_groups = cdiv(tokens, tile.block_m * _GROUP_SIZE_M)
    _fp8_gemm_kernel[_GROUP_SIZE_M, cdiv(n, tile.block_n), m_groups](
        *quantize_activations(x, weight),
        output,
        tokens,
        weight.values.contiguous(),
        weight.scales.contiguous(),
        BLOCK_K=QUANT_GROUP,
        N=n,
        K=k,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _fp8_gemm_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    BLOCK_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    pdl_wait()
    m_start = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M
    if m_start >= tokens:
        return
    offs_m, n_start = m_start.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None], tl.program_id(1) * BLOCK_N
    load_rows = tl.minimum(offs_m, tokens - 1)
    acc = fp8_gemm_mainloop(a, a_scales, load_rows, b, b_scales, 0, n_start, BLOCK_K, N, K, 1, BLOCK_N)
    offs_n = n_start + tl.arange(0, BLOCK_N)[None, :]
    tl.store(output + offs_m * N + offs_n, acc, (offs_m < tokens) & (offs_n < N))


@triton.jit
def fp8_gemm_mainloop(
    a: tl.tensor,
    a_scales: tl.tensor,
    offs_m: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    matrix: tl.tensor,
    first_n: tl.tensor,
    BLOCK_K: tl.constexpr,  # also the side of the weights' square scale blocks
    N: tl.constexpr,
    K: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Multiplies the rows `offs_m` of `a`, [rows, 1], which must all exist, by one matrix of a stack.

    Returns [rows, BLOCK_N], float32. With 2 HALVES, columns alternate between the gate and up halves of w13. Each
    half's lie in one scale block, so scaling takes one instruction per accumulator. Columns past N repeat others.
    """
    K_BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    HALF: tl.constexpr = N // HALVES
    offs_n, n_start = tl.arange(0, BLOCK_N), first_n // HALVES
    b_rows = tl.minimum(n_start + offs_n // HALVES, HALF - 1) + offs_n % HALVES * HALF
    b_ptrs = b + (matrix * N + b_rows[:, None].to(tl.int64)) * K
    gate_scales = row_ptrs(b, b_scales, matrix, n_start, BLOCK_K, BLOCK_K, N, K)[1]
    up_scales = row_ptrs(b, b_scales, matrix, n_start + N - HALF, BLOCK_K, BLOCK_K, N, K)[1]
    a, a_scales = a + offs_m * K, a_scales + offs_m * K_BLOCKS

    acc = tl.zeros((offs_m.shape[0], BLOCK_N), tl.float32)
    a_s, gate_s, up_s = tl.load(a_scales), tl.load(gate_scales), tl.load(up_scales)
    for k in range(K_BLOCKS):
        scale = a_s * decode_scales(gate_s)
        if HALVES == 2:
            scale = tl.where(offs_n[None, :] % 2 == 0, scale, a_s * decode_scales(up_s))
        next_k = tl.minimum(k + 1, K_BLOCKS - 1)  # Triton does not prefetch the scales by itself
        a_s = tl.load(a_scales + next_k)
        gate_s = tl.load(gate_scales + next_k)
        up_s = tl.load(up_scales + next_k)
        a_tile = load_tile(a, True, k * BLOCK_K, K, BLOCK_K)
        acc += tl.dot(a_tile, tl.trans(load_tile(b_ptrs, True, k * BLOCK_K, K, BLOCK_K))) * scale
    return acc
