"""Block-scaled W8A8 FP8 GEMMs, dense and grouped: the choice of kernel, and the portable one.

This module is also the `MoeBackend` named crossfeed.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, ExpertRows, QuantizedInput
from crossfeed.models.kernels.activation import GatedActivation
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.triton.activation import swiglu_quantized
from crossfeed.models.kernels.triton.dequantize import load_tile
from crossfeed.models.kernels.triton.hopper import fp8_gemm as hopper
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tile_scheduler import count_tiles, locate_tile, scale_strides
from crossfeed.models.kernels.triton.tiles import Tile, cdiv, next_power_of_2
from crossfeed.models.quantization.quantized import Quantized

_MIN_CUBLAS_TOKENS = 2049  # from here on, cuBLAS is up to 13% faster on an H200
_CUBLAS_K_ALIGNMENT, _CUBLAS_N_ALIGNMENT = 4 * QUANT_GROUP, 16


def fp8_linear(x: QuantizedInput, weight: Quantized, groups: int = 1) -> Tensor:
    """[tokens, groups * in] -> [tokens, out]. Each group of inputs has its own equal slice of the weight's rows."""
    n, k = weight.values.shape
    if not hopper.is_supported(x, weight):
        return _triton_gemm(x, weight, None, groups)
    fits_cublas = (
        not MODE.is_on and groups == 1 and n % _CUBLAS_N_ALIGNMENT == 0 and k % _CUBLAS_K_ALIGNMENT == 0
    )
    if len(x) >= _MIN_CUBLAS_TOKENS and fits_cublas and _cublas_has_block_scaling(x.values.device):
        return torch._scaled_mm(x.values, weight.values.T, x.scales, weight.scales.T, out_dtype=x.dtype)[
            : len(x)
        ]
    return hopper.gemm(
        x, weight, hopper.choose_tile(next_power_of_2(len(x)), None, n, k, False), None, groups
    )


def row_alignment(w13: Quantized, expected: int) -> int:
    return 1


def fp8_expert_mlp(
    x: QuantizedInput, rows: ExpertRows, w13: Quantized, w2: Quantized, activation: GatedActivation
) -> Tensor:
    assert w2.act_quant
    if not hopper.is_supported(x, w13) or not hopper.is_supported(x, w2):
        gated = swiglu_quantized(_triton_gemm(x, w13, rows), activation, w2.act_quant, rows)
        return _triton_gemm(gated, w2, rows)
    (experts, n, k), expected = w13.values.shape, next_power_of_2(rows.expected)
    tile = hopper.choose_tile(expected, experts, n, k, True)
    if hopper.fuses_activation(tile, n):
        gated = hopper.gated_gemm(x, w13, tile, rows, activation)
    else:
        gated = swiglu_quantized(hopper.gemm(x, w13, tile, rows, 1), activation, w2.act_quant, rows)
    return hopper.gemm(gated, w2, hopper.choose_tile(expected, experts, k, n // 2, False), rows, 1)


@functools.cache
def _cublas_has_block_scaling(device: torch.device) -> bool:
    return device.type == "cuda" and tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)


def _triton_gemm(x: QuantizedInput, weight: Quantized, rows: ExpertRows | None, groups: int = 1) -> Tensor:
    (n, k), experts = weight.values.shape[-2:], len(rows.counts) if rows else 1
    # On Hopper, the two tiles' instructions accumulate FP8 products differently.
    few_rows = (rows.expected if rows else len(x)) <= 8 * experts and not MODE.is_on
    # Two programs fit an SM, and one applies its scales while the other multiplies.
    tile = Tile(16, 64, QUANT_GROUP, 4, 4) if few_rows else Tile(64, QUANT_GROUP, QUANT_GROUP, 4, 4)
    output = x.values.new_empty(len(x), n, dtype=x.dtype)
    m_tiles = min(len(x), len(x) // tile.block_m + experts)
    _fp8_gemm_kernel[(m_tiles * cdiv(n, tile.block_n),)](
        x.values,
        x.scales,
        weight.values,
        weight.scales,
        output,
        rows.counts if rows else None,
        rows.capacity if rows else len(x),
        *scale_strides(x, rows),
        EXPERTS=experts,
        GROUPS=groups,
        N=n,
        K=k,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["rows", "expert_stride", "row_stride", "group_stride"])
def _fp8_gemm_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    output: tl.tensor,
    counts: tl.tensor,  # or None
    rows: tl.tensor,  # with `counts`, an expert's capacity
    expert_stride: tl.tensor,  # the three strides are those of `x_scales`
    row_stride: tl.tensor,
    group_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,  # also the side of the weights' square scale blocks
) -> None:
    pdl_wait()
    N_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    K_BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    tile, offs_e = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    if counts is None:
        tiles = tl.cdiv(rows, BLOCK_M) * N_TILES
    else:
        counts = tl.load(counts + offs_e, offs_e < EXPERTS, 0)
        tiles = count_tiles(counts, N_TILES, BLOCK_M)
    if tile >= tiles:
        return
    expert, first_row, end_row, n_tile = locate_tile(tile, counts, offs_e, rows, N_TILES, BLOCK_M)
    first_n, offs_m = n_tile * BLOCK_N, first_row.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
    offs_n, group = first_n + tl.arange(0, BLOCK_N), first_n // (N // GROUPS)
    # To save masks, rows and columns past the end repeat the last.
    x_rows = tl.minimum(offs_m, end_row - 1)
    x += (x_rows * GROUPS + group) * K
    x_scales += expert * expert_stride + x_rows * row_stride + group * K_BLOCKS * group_stride
    w += (expert * N + tl.minimum(offs_n, N - 1).to(tl.int64))[:, None] * K
    w_scales += (expert * ((N + BLOCK_K - 1) // BLOCK_K) + first_n // BLOCK_K) * K_BLOCKS

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    x_scale, w_scale = tl.load(x_scales), tl.load(w_scales)
    for k in range(K_BLOCKS):
        scale = x_scale * w_scale
        next_k = tl.minimum(k + 1, K_BLOCKS - 1)  # Triton does not prefetch the scales by itself
        x_scale, w_scale = tl.load(x_scales + next_k * group_stride), tl.load(w_scales + next_k)
        x_tile = load_tile(x, True, k * BLOCK_K, K, BLOCK_K)
        acc += tl.dot(x_tile, tl.trans(load_tile(w, True, k * BLOCK_K, K, BLOCK_K))) * scale
    tl.store(output + offs_m * N + offs_n[None, :], acc, (offs_m < end_row) & (offs_n[None, :] < N))
