"""Batched matmul (BMM) with a weight matrix for each head. The result is contiguous, which saves a copy later."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait, prefetch_l2
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2

_SMALL_M = 16
_MAX_WEIGHT_TILE = 8192
_MIN_BLOCK_N = 16


def bmm_per_head(x: Tensor, weights: Tensor) -> Tensor:
    tokens, (heads, n, k) = len(x), weights.shape
    rest, block_k = x.shape[2] - k, max(16, next_power_of_2(k))
    output, block_n = x.new_empty(tokens, heads, n + rest), min(64, _MAX_WEIGHT_TILE // block_k)
    if tokens <= _SMALL_M and block_n >= _MIN_BLOCK_N and x.itemsize == 2:
        _bmm_small_m_kernel[heads, cdiv(n, block_n)](
            x, weights, output, tokens, *x.stride(), *weights.stride(), k, n, rest, _SMALL_M, block_n, block_k
        )
        return output
    torch.bmm(x[..., :k].transpose(0, 1), weights.transpose(1, 2), out=output[..., :n].transpose(0, 1))
    output[..., n:] = x[..., k:]
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _bmm_small_m_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    channel_stride: tl.tensor,
    matrix_stride: tl.tensor,
    output_stride: tl.tensor,
    input_stride: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    REST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    head, offs_m, offs_k = tl.program_id(0), tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    weights += head * matrix_stride
    if N % BLOCK_N == 0:
        first = weights + tl.program_id(1) * BLOCK_N * output_stride
        if input_stride == 1:
            prefetch_l2(first + tl.arange(0, BLOCK_N)[:, None] * output_stride, K)
        elif output_stride == 1:
            prefetch_l2(first + tl.minimum(offs_k, K - 1)[:, None] * input_stride, BLOCK_N)
    pdl_wait()
    x += offs_m * token_stride + head * head_stride
    output += (offs_m * tl.num_programs(0) + head) * (N + REST)
    weights += offs_n * output_stride + offs_k[:, None] * input_stride
    a = tl.load(x + offs_k[None, :] * channel_stride, (offs_m < tokens) & (offs_k[None, :] < K), 0.0)
    b = tl.load(weights, (offs_n < N) & (offs_k[:, None] < K), 0.0)
    if REST > 0:
        rest = tl.arange(0, triton.next_power_of_2(REST))[None, :]
        copy_mask = (offs_m < tokens) & (rest < REST) & (tl.program_id(1) == 0)
        tl.store(output + N + rest, tl.load(x + (K + rest) * channel_stride, copy_mask), copy_mask)
    tl.store(output + offs_n, tl.dot(a, b), (offs_m < tokens) & (offs_n < N))
