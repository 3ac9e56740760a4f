"""Hyper-connections (mHC). `hc_pre` is two kernels, a split-K projection and the rest. `hc_post` is one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.hyper_connections import HyperConnectionWeights, ResidualMix
from crossfeed.models.kernels.triton.dequantize import load_tile
from crossfeed.models.kernels.triton.norm import rms_normalize
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2

_SMALL_M = 256
_POST_BLOCK = 1024


def hc_pre(streams: Tensor, hc: HyperConnectionWeights, norm_weight: Tensor) -> tuple[Tensor, ResidualMix]:
    tokens, hc_mult, _ = streams.shape
    mix = ResidualMix(hc.base.new_empty(tokens, hc_mult), hc.base.new_empty(tokens, hc_mult, hc_mult))
    return _launch_pre(streams, hc, norm_weight, mix), mix


def hc_head(streams: Tensor, hc: HyperConnectionWeights, norm_weight: Tensor) -> Tensor:
    return _launch_pre(streams, hc, norm_weight, None)


def hc_post(streams: Tensor, update: Tensor, mix: ResidualMix) -> Tensor:
    streams = streams.contiguous()
    tokens, hc_mult, hidden = streams.shape
    _hc_post_kernel[tokens, cdiv(hidden, _POST_BLOCK)](
        streams,
        update.contiguous(),
        mix.post.contiguous(),
        mix.comb.contiguous(),
        hc_mult,
        hidden,
        _POST_BLOCK,
    )
    return streams


def _launch_pre(
    streams: Tensor, hc: HyperConnectionWeights, norm_weight: Tensor, mix: ResidualMix | None
) -> Tensor:
    streams = streams.contiguous()
    tokens, hc_mult, hidden = streams.shape
    logits, width = hc.projection.shape
    block_m, k_per_split = (16, 256) if tokens <= _SMALL_M else (64, 2048)
    split_k = cdiv(width, k_per_split)
    partials = streams.new_empty(tokens, split_k, logits + 1, dtype=torch.float32)  # the last: sum of squares
    _hc_project_kernel[cdiv(tokens, block_m), split_k](
        streams,
        hc.projection,
        partials,
        tokens,
        LOGITS=logits,
        WIDTH=width,
        K_PER_SPLIT=k_per_split,
        BLOCK_M=block_m,
        BLOCK_N=max(16, next_power_of_2(logits)),
        BLOCK_K=32 if streams.itemsize == 4 else 128 if block_m == 16 else 64,
    )
    output = streams.new_empty(tokens, hidden)
    _hc_pre_kernel[tokens, 2 if mix else 1](
        streams,
        partials,
        hc.base,
        hc.scale,
        norm_weight,
        output,
        *(mix or (None, None)),
        hc.norm_eps,
        hc.eps,
        ITERATIONS=hc.sinkhorn_iterations,
        SPLIT_K=split_k,
        LOGITS=logits,
        HC_MULT=hc_mult,
        HIDDEN=hidden,
        num_warps=4 if hidden <= 4096 else 8,
    )
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _hc_project_kernel(
    streams: tl.tensor,
    projection: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    LOGITS: tl.constexpr,
    WIDTH: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes partial logits and sums of squares. The norm is one factor per token, so it is applied later."""
    pdl_wait()
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    split, logits = tl.program_id(1), tl.arange(0, BLOCK_N)
    acc, squares = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in range(split * K_PER_SPLIT, tl.minimum((split + 1) * K_PER_SPLIT, WIDTH), BLOCK_K):
        x = load_tile(streams + offs_m * WIDTH, offs_m < tokens, start, WIDTH, BLOCK_K)
        weights = load_tile(
            projection + logits[:, None] * WIDTH, logits[:, None] < LOGITS, start, WIDTH, BLOCK_K
        )
        squares += x.to(tl.float32) * x.to(tl.float32)
        # Three bfloat16 terms add up to a float32 weight, and the tensor cores can multiply those.
        for _ in tl.static_range(1 if x.dtype == tl.float32 else 3):
            term = weights.to(x.dtype)
            acc = tl.dot(x, tl.trans(term), acc, input_precision="ieee")
            weights -= term.to(tl.float32)
    out_ptrs = partials + (offs_m * tl.num_programs(1) + split) * (LOGITS + 1)
    tl.store(out_ptrs + logits[None, :], acc, (offs_m < tokens) & (logits[None, :] < LOGITS))
    tl.store(out_ptrs + LOGITS, tl.sum(squares, 1, keep_dims=True), offs_m < tokens)


@pdl_kernel
@triton.jit
def _hc_pre_kernel(
    streams: tl.tensor,
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    norm_weight: tl.tensor,
    output: tl.tensor,
    post: tl.tensor,  # or None
    comb: tl.tensor,  # or None
    norm_eps: tl.tensor,
    eps: tl.tensor,
    ITERATIONS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    LOGITS: tl.constexpr,
    HC_MULT: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """A token's first program makes the sublayer's input. Meanwhile its second makes the mix."""
    pdl_wait()
    BLOCK: tl.constexpr = triton.next_power_of_2(HC_MULT)
    token, offs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    partials += token * SPLIT_K * (LOGITS + 1)
    squares = tl.sum(_reduce_splits(partials, LOGITS, 1, SPLIT_K, LOGITS))
    inv_rms = tl.rsqrt(squares / (HC_MULT * HIDDEN) + norm_eps)

    if tl.program_id(1) == 0:
        pre = tl.sigmoid(_logits(partials, inv_rms * tl.load(scale), base, 0, HC_MULT, SPLIT_K, LOGITS)) + eps
        offs_d = tl.arange(0, triton.next_power_of_2(HIDDEN))
        mixed = tl.zeros(offs_d.shape, tl.float32)
        for stream in tl.static_range(HC_MULT):
            x = tl.load(streams + (token * HC_MULT + stream) * HIDDEN + offs_d, offs_d < HIDDEN, 0.0)
            mixed += tl.sum(tl.where(offs == stream, pre, 0.0)) * x
        result = rms_normalize(mixed, norm_eps, HIDDEN) * tl.load(norm_weight + offs_d, offs_d < HIDDEN)
        tl.store(output + token * HIDDEN + offs_d, result, offs_d < HIDDEN)
    elif post is not None:
        post_weights = 2 * tl.sigmoid(
            _logits(partials, inv_rms * tl.load(scale + 1), base, HC_MULT, HC_MULT, SPLIT_K, LOGITS)
        )
        tl.store(post + token * HC_MULT + offs, post_weights, offs < HC_MULT)

        flat = _logits(
            partials, inv_rms * tl.load(scale + 2), base, 2 * HC_MULT, HC_MULT * HC_MULT, SPLIT_K, LOGITS
        )
        cells = offs[:, None] * HC_MULT + offs[None, :]
        mask = (offs[:, None] < HC_MULT) & (offs[None, :] < HC_MULT)
        is_cell = cells[:, :, None] == tl.arange(0, flat.shape[0])[None, None, :]
        comb_matrix = _sinkhorn(tl.sum(tl.where(is_cell, flat[None, None, :], 0.0), 2), mask, eps, ITERATIONS)
        tl.store(comb + token * HC_MULT * HC_MULT + cells, comb_matrix, mask)


@triton.jit
def _reduce_splits(
    partials: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, SPLIT_K: tl.constexpr, LOGITS: tl.constexpr
) -> tl.tensor:
    split_k = tl.arange(0, triton.next_power_of_2(SPLIT_K))[:, None]
    offs = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    return tl.sum(
        tl.load(partials + split_k * (LOGITS + 1) + FIRST + offs, (split_k < SPLIT_K) & (offs < COUNT), 0.0),
        0,
    )


@triton.jit
def _logits(
    partials: tl.tensor,
    factor: tl.tensor,
    base: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    SPLIT_K: tl.constexpr,
    LOGITS: tl.constexpr,
) -> tl.tensor:
    offs = tl.arange(0, triton.next_power_of_2(COUNT))
    return _reduce_splits(partials, FIRST, COUNT, SPLIT_K, LOGITS) * factor + tl.load(
        base + FIRST + offs, offs < COUNT, 0.0
    )


@triton.jit
def _sinkhorn(logits: tl.tensor, mask: tl.tensor, eps: tl.tensor, ITERATIONS: tl.constexpr) -> tl.tensor:
    """Sinkhorn normalisation: rows and columns take turns to sum to one."""
    logits = tl.where(mask, logits, -1e30)
    matrix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    matrix = tl.where(mask, matrix / tl.sum(matrix, 1, keep_dims=True) + eps, 0.0)
    matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
    for _ in range(ITERATIONS - 1):
        matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
        matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
    return matrix


@pdl_kernel
@triton.jit
def _hc_post_kernel(
    streams: tl.tensor,
    update: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    HC_MULT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    offs_d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = tl.arange(0, triton.next_power_of_2(HC_MULT))
    mask, is_source = offs_d < HIDDEN, sources < HC_MULT
    streams += token * HC_MULT * HIDDEN
    old = tl.load(
        streams + sources[:, None] * HIDDEN + offs_d[None, :], is_source[:, None] & mask[None, :], 0.0
    )
    added = tl.load(update + token * HIDDEN + offs_d, mask)
    for target in tl.static_range(HC_MULT):
        comb_column = tl.load(comb + (token * HC_MULT + sources) * HC_MULT + target, is_source, 0.0)
        mixed = tl.sum(comb_column[:, None] * old, 0) + tl.load(post + token * HC_MULT + target) * added
        tl.store(streams + target * HIDDEN + offs_d, mixed, mask)
