"""Batched matmul (BMM) with a weight matrix for each head. The result is contiguous, which saves a copy later."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, QuantizedInput
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.triton.act_quant import empty_quantized, quantize, quantize_groups
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait, prefetch_l2
from crossfeed.models.kernels.triton.tiles import Tile, cdiv, next_power_of_2
from crossfeed.models.quantization.quantized import ActQuant

_SMALL_M = 16
_MAX_WEIGHT_TILE = 8192
_MIN_BLOCK_N = 16


def bmm_per_head(x: Tensor, weights: Tensor) -> Tensor:
    tokens, (heads, n, k) = len(x), weights.shape
    output, block_k = x.new_empty(tokens, heads, n + x.shape[2] - k), max(16, next_power_of_2(k))
    is_deep = block_k > _MAX_WEIGHT_TILE // _MIN_BLOCK_N
    if (x.itemsize != 2 or is_deep) and not MODE.is_on:  # cuBLAS chooses its split-K by the tokens
        torch.bmm(x[..., :k].transpose(0, 1), weights.transpose(1, 2), out=output[..., :n].transpose(0, 1))
        output[..., n:] = x[..., k:]
    elif x.itemsize != 2:
        _launch(x, weights, Tile(_SMALL_M, 64, 32, 4, 2), output)
    elif tokens <= _SMALL_M and not is_deep:
        _launch(x, weights, Tile(_SMALL_M, min(64, _MAX_WEIGHT_TILE // block_k), block_k, 4, 1), output)
    else:
        _launch(x, weights, _large_tile(tokens), output)
    return output


def bmm_per_head_quantized(x: Tensor, weights: Tensor, quant: ActQuant) -> QuantizedInput:
    heads, n, _ = weights.shape
    if x.itemsize != 2 or n % QUANT_GROUP:
        return quantize(bmm_per_head(x, weights).flatten(1), quant)
    output = empty_quantized(len(x), heads * n, x.dtype, quant, x.device)
    tile = Tile(_SMALL_M, QUANT_GROUP, 128, 4, 3) if len(x) <= _SMALL_M else _large_tile(len(x))
    _launch(x, weights, tile, output.values, output.scales, quant.pow2_scales)
    return output


def _large_tile(tokens: int) -> Tile:
    return Tile(64, QUANT_GROUP, 64, 4, 3) if tokens <= 512 else Tile(128, QUANT_GROUP, 64, 8, 3)


def _launch(
    x: Tensor,
    weights: Tensor,
    tile: Tile,
    output: Tensor,
    scales: Tensor | None = None,
    pow2_scales: bool = False,
) -> None:
    heads, n, k = weights.shape
    _bmm_kernel[cdiv(n, tile.block_n), heads, cdiv(len(x), tile.block_m)](
        x,
        weights,
        output,
        scales,
        len(x),
        len(output),
        *x.stride(),
        *weights.stride(),
        ROUND_UP=pow2_scales,
        K=k,
        N=n,
        REST=x.shape[2] - k,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@pdl_kernel
@triton.jit(do_not_specialize=["tokens", "output_rows"])
def _bmm_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,  # None unless `output` is FP8
    tokens: tl.tensor,
    output_rows: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    channel_stride: tl.tensor,
    matrix_stride: tl.tensor,
    output_stride: tl.tensor,
    input_stride: tl.tensor,
    ROUND_UP: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    REST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    head, offs_k = tl.program_id(1), tl.arange(0, BLOCK_K)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    weights += head * matrix_stride
    if N % BLOCK_N == 0 and BLOCK_M == 16:
        first = weights + tl.program_id(0) * BLOCK_N * output_stride
        if input_stride == 1:
            prefetch_l2(first + tl.arange(0, BLOCK_N)[:, None] * output_stride, K)
        elif output_stride == 1:
            prefetch_l2(first + tl.minimum(offs_k, K - 1)[:, None] * input_stride, BLOCK_N)
    pdl_wait()
    rows = tl.program_id(2).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = rows[:, None] < tokens
    x += rows[:, None] * token_stride + head * head_stride
    output += (rows[:, None] * tl.num_programs(1) + head) * (N + REST)
    if REST > 0:
        rest = tl.arange(0, triton.next_power_of_2(REST))[None, :]
        copy_mask = row_mask & (rest < REST) & (tl.program_id(0) == 0)
        tl.store(output + N + rest, tl.load(x + (K + rest) * channel_stride, copy_mask), copy_mask)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        inputs = k + offs_k
        a = tl.load(x + inputs[None, :] * channel_stride, row_mask & (inputs[None, :] < K), 0.0)
        b_mask = (offs_n < N) & (inputs[:, None] < K)
        b = tl.load(weights + offs_n * output_stride + inputs[:, None] * input_stride, b_mask, 0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    result = acc.to(x.dtype.element_ty)
    if scales is not None:
        result, scale = quantize_groups(result, output.dtype.element_ty, ROUND_UP)
        tl.store(
            scales + (head * tl.num_programs(0) + tl.program_id(0)) * output_rows + rows, scale, rows < tokens
        )
    tl.store(output + offs_n, result, row_mask & (offs_n < N))
