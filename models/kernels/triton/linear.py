"""Linear layers' GEMMs and GEMV. cuBLAS is faster, except for few tokens and a small or quantized matrix.

Batch-invariant mode has no cuBLAS, GEMV or split-K. Its tiles still follow the tokens: in any tile, the tensor cores
add 16 products at a time to an output's one accumulator, in the order of K.
"""

import functools
import math
from dataclasses import replace

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import LinearInput, unquantized
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.fp8_gemm import is_w8a8
from crossfeed.models.kernels.linear import grouped_act_quant
from crossfeed.models.kernels.triton.act_quant import quantize
from crossfeed.models.kernels.triton.bmm import bmm_per_head
from crossfeed.models.kernels.triton.dequantize import (
    dequantize,
    weight_arguments,
    weight_keywords,
    weight_shape,
)
from crossfeed.models.kernels.triton.fp8_gemm import fp8_linear
from crossfeed.models.kernels.triton.gemm import gemm_mainloop, quantized_tile
from crossfeed.models.kernels.triton.hopper import w4a16_gemm as hopper
from crossfeed.models.kernels.triton.mx_gemm import mx_pack_factor, to_unpacking_order
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait, prefetch_l2
from crossfeed.models.kernels.triton.tiles import Tile, cdiv, has_hopper_smem, next_power_of_2
from crossfeed.models.quantization.quantized import Weight

_TILE = Tile(16, 16, 256, warps=2, stages=5)
_FLOAT32_TILE = Tile(16, 64, 32, warps=4, stages=2)
_SMALL_MATRIX = 2**21  # values
_MAX_PREFETCH = tl.constexpr(2**22)  # values. More would evict each other from the L2 cache
# Block M, N and K, and warps, from the most efficient to the one with the most programs.
_DENSE_TILES = (
    (128, 256, 64, 8),
    (128, 128, 64, 8),
    (64, 128, 64, 4),
    (64, 64, 128, 4),
    (64, 32, 128, 4),
    (32, 64, 128, 4),
    (32, 32, 128, 4),
    (16, 64, 128, 4),
    (16, 32, 256, 4),
)
_MIN_PROGRAMS = 96
_MAX_FUSED_DEQUANT_M = 128  # above this many tokens, the matrix is dequantized for the call and cuBLAS runs
_HOPPER_W4A16_M = range(17, 129)  # tokens
_MAX_BLOCK_N = 128  # for a quantized matrix; a tile's columns must all be of one group
_SUM_BLOCK = 512
# A GEMV program's rows must fit its registers. The other two bounds gave the best steps on an H200.
_GEMV_MAX_VALUES, _GEMV_MAX_K, _GEMV_MAX_PREFETCH = 2**24, 4096, 2**21
_GEMV_BLOCK_N = 4


def linear(x: LinearInput, weight: Weight) -> Tensor:
    if is_w8a8(weight) and weight.act_quant:
        return fp8_linear(quantize(x, weight.act_quant) if isinstance(x, Tensor) else x, weight)
    x, tokens = unquantized(x), len(x)
    if MODE.is_on and isinstance(weight, Tensor):
        return split_k_gemm(
            x, weight, dense_tile(next_power_of_2(tokens), len(weight), x.itemsize), 1, x.dtype
        )[0]
    if isinstance(weight, Tensor):
        is_small, is_deep = weight.numel() <= _SMALL_MATRIX, x.shape[1] > _GEMV_MAX_K
        fits_gemv = (
            is_small and x.shape[1] <= 2 * _GEMV_MAX_K if is_deep else weight.numel() <= _GEMV_MAX_VALUES
        )
        if tokens == 1 and x.itemsize == 2 and fits_gemv:
            return _gemv(x, weight, 1 if is_deep else _GEMV_BLOCK_N)
        if tokens > _TILE.block_m or not is_small or is_deep or x.itemsize == 4:
            return F.linear(x, weight)
        return split_k_gemm(x, weight, _TILE, 1, x.dtype)[0]
    if tokens in _HOPPER_W4A16_M and not MODE.is_on and hopper.is_supported(x, weight):
        x = to_unpacking_order(x.contiguous(), mx_pack_factor(weight))
        return hopper.w4a16_gemm(x, weight, next_power_of_2(tokens))
    if not _fuses_dequant(tokens):
        return F.linear(x, dequantize(weight, x.dtype))
    return _quantized_gemm(x, weight)


def grouped_linear(x: LinearInput, weight: Weight, groups: int) -> Tensor:
    if is_w8a8(weight) and (quant := grouped_act_quant(weight, groups)):
        return fp8_linear(quantize(x, quant) if isinstance(x, Tensor) else x, weight, groups)
    x = unquantized(x).reshape(len(x), groups, -1)
    tokens, _, k = x.shape
    use_dense = isinstance(weight, Tensor) or not _fuses_dequant(tokens)
    if use_dense or len(weight) // groups % _MAX_BLOCK_N:
        return bmm_per_head(x, dense(weight, x.dtype).view(groups, -1, k)).flatten(1)
    return _quantized_gemm(x, weight)


@functools.cache
def dense_tile(tokens: int, n: int, itemsize: int) -> Tile:
    """For a GEMM without split-K, the largest tile that nearly fills the GPU. `tokens` is a power of two."""
    if itemsize == 4:
        return _FLOAT32_TILE
    for block_m, block_n, block_k, warps in _DENSE_TILES:
        if block_m <= max(16, tokens) and cdiv(tokens, block_m) * cdiv(n, block_n) >= _MIN_PROGRAMS:
            return Tile(block_m, block_n, block_k, warps, stages=4 if has_hopper_smem() else 3)
    return _TILE


def _fuses_dequant(tokens: int) -> bool:
    return tokens <= _MAX_FUSED_DEQUANT_M or MODE.is_on


def _quantized_gemm(x: Tensor, weight: Weight) -> Tensor:
    tokens = len(x)
    tile, max_split_k = _quantized_config(min(256, next_power_of_2(tokens)), len(weight), x.itemsize)
    max_split_k = 1 if MODE.is_on else max_split_k
    partials = split_k_gemm(x, weight, tile, max_split_k, x.dtype if max_split_k == 1 else torch.float32)
    if max_split_k == 1:
        return partials[0]
    output = x.new_empty(partials.shape[1:])
    _split_k_reduce_kernel[tokens, cdiv(len(weight), _SUM_BLOCK)](
        partials, output, len(partials), len(weight), _SUM_BLOCK
    )
    return output


@functools.cache
def _quantized_config(tokens: int, n: int, itemsize: int) -> tuple[Tile, int]:
    """The tile and the largest split-K. A matrix with few outputs needs split-K to fill the GPU."""
    if itemsize == 4:
        return _FLOAT32_TILE, 1
    tile, min_programs = quantized_tile(tokens), 384
    if tokens == 64:  # each program reads all the inputs, so fewer and wider ones do better
        min_programs = 256
        if n >= min_programs * _MAX_BLOCK_N:
            tile = replace(tile, block_n=_MAX_BLOCK_N, warps=8)
    programs = cdiv(tokens, tile.block_m) * cdiv(n, tile.block_n)
    return tile, min(8, next_power_of_2(cdiv(min_programs, programs)))


def split_k_gemm(x: Tensor, weight: Weight, tile: Tile, max_split_k: int, dtype: torch.dtype) -> Tensor:
    """Split-K GEMM. Returns [splits, tokens, out]: the partial sums over equal slices of K.

    x: [tokens, in], or [tokens, groups, in] for `grouped_linear`
    """
    tokens, (n, k) = len(x), weight_shape(weight)
    split_k = 1 if k % tile.block_k else math.gcd(max_split_k, k // tile.block_k)
    output = x.new_empty(split_k, tokens, n, dtype=dtype)
    _gemm_kernel[cdiv(tokens, tile.block_m), cdiv(n, tile.block_n), split_k](
        x.contiguous(),
        output,
        tokens,
        *weight_arguments(weight),
        GROUPS=math.prod(x.shape[1:-1]),
        N=n,
        K=k,
        K_PER_SPLIT=k // split_k,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **weight_keywords(weight),
    )
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _gemm_kernel(
    x: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,  # or None
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    zero_points: tl.tensor = None,
    row_scales: tl.tensor = None,
    INT4: tl.constexpr = False,
) -> None:
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n, split = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(2)
    if scales is None and BLOCK_M == 16 and N * K <= _MAX_PREFETCH:
        prefetch_l2(values + tl.minimum(offs_n, N - 1)[:, None] * K + split * K_PER_SPLIT, K_PER_SPLIT)
    pdl_wait()
    if GROUPS > 1:
        x += tl.program_id(1) * BLOCK_N // (N // GROUPS) * K
    acc = gemm_mainloop(
        x + offs_m * (GROUPS * K),
        offs_m < tokens,
        values,
        scales,
        0,
        offs_n,
        offs_n < N,
        split * K_PER_SPLIT,
        GROUP_N,
        GROUP_K,
        N,
        K,
        K_PER_SPLIT,
        BLOCK_K,
        zero_points,
        row_scales,
        INT4,
    )
    mask = (offs_m < tokens) & (offs_n[None, :] < N)
    tl.store(output + (split * tokens + offs_m) * N + offs_n[None, :], acc, mask)


@triton.jit
def reduce_split_k(
    partials: tl.tensor, offs_n: tl.tensor, mask: tl.tensor, SPLIT_K: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Sums one token's `split_k_gemm` partial sums. The grid's first axis must be the tokens."""
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    acc = tl.zeros(offs_n.shape, tl.float32)
    for split in tl.static_range(SPLIT_K):
        acc += tl.load(partials + (split * tokens + token) * N + offs_n, mask, 0.0)
    return acc


@pdl_kernel
@triton.jit
def _split_k_reduce_kernel(
    partials: tl.tensor, output: tl.tensor, SPLIT_K: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    pdl_wait()
    offs_n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = reduce_split_k(partials, offs_n, offs_n < N, SPLIT_K, N)
    tl.store(output + tl.program_id(0) * N + offs_n, acc, offs_n < N)


def _gemv(x: Tensor, weight: Tensor, block_n: int) -> Tensor:
    """GEMV, [1, in] and [out, in] -> [1, out]. A program loads a few whole rows, and uses no tensor cores."""
    output, prefetch = x.new_empty(1, len(weight)), weight.numel() <= _GEMV_MAX_PREFETCH
    _gemv_kernel[(cdiv(len(weight), block_n),)](
        x.contiguous(), weight.contiguous(), output, *weight.shape, block_n, prefetch
    )
    return output


@pdl_kernel
@triton.jit
def _gemv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight += tl.minimum(offs_n, N - 1)[:, None] * K
    if PREFETCH:
        prefetch_l2(weight, K)
    pdl_wait()
    offs_k = tl.arange(0, triton.next_power_of_2(K))[None, :]
    w, a = tl.load(weight + offs_k, offs_k < K, 0.0), tl.load(x + offs_k, offs_k < K, 0.0)
    tl.store(output + offs_n, tl.sum(w.to(tl.float32) * a.to(tl.float32), 1), offs_n < N)
