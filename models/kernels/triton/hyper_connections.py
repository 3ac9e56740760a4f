"""Hyper-connections (mHC). `hc_pre` is two kernels: a split-K projection, which can also do `hc_post`, and the rest."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from crossfeed.models.kernels.act_quant import QUANT_GROUP, LinearInput, QuantizedInput
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.hyper_connections import HyperConnectionWeights, ResidualMix
from crossfeed.models.kernels.triton.act_quant import empty_quantized, store_quantized
from crossfeed.models.kernels.triton.norm import rms_normalize
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait, prefetch_l2
from crossfeed.models.kernels.triton.tiles import Tile, cdiv, next_power_of_2
from crossfeed.models.quantization.quantized import ActQuant

_TINY_M, _SMALL_M, _MEDIUM_M = 64, 256, 1024
_POST_BLOCK = 1024
_QUANT_GROUP = tl.constexpr(QUANT_GROUP)
_HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret and cuda_capability_geq(8))


def hc_pre(
    streams: Tensor, hc: HyperConnectionWeights, norm_weight: Tensor, quant: ActQuant | None
) -> tuple[LinearInput, ResidualMix]:
    streams = streams.contiguous()
    return _pre_from_partials(streams, _project(streams, hc), hc, norm_weight, quant)


def hc_post_pre(
    streams: Tensor,
    update: Tensor,
    mix: ResidualMix,
    hc: HyperConnectionWeights,
    norm_weight: Tensor,
    quant: ActQuant | None,
) -> tuple[Tensor, LinearInput, ResidualMix]:
    # The fused kernel rounds differently, and a PP stage or an aux hidden state ends without it.
    if MODE.is_on:
        streams = hc_post(streams, update, mix)
        return streams, *hc_pre(streams, hc, norm_weight, quant)
    streams = streams.contiguous()
    partials = _project(streams, hc, update.contiguous(), mix.post.contiguous(), mix.comb.contiguous())
    return streams, *_pre_from_partials(streams, partials, hc, norm_weight, quant)


def hc_head(streams: Tensor, hc: HyperConnectionWeights, norm_weight: Tensor) -> Tensor:
    streams, output = streams.contiguous(), streams.new_empty(len(streams), streams.shape[2])
    _launch_pre(streams, _project(streams, hc), hc, norm_weight, output, None, None, False)
    return output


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


def _project_config(tokens: int, logits: int, itemsize: int) -> tuple[Tile, int]:
    """The projection's tile, and how many channels of each stream a program takes. Measured on an H200."""
    block_n, block_k = max(16, next_power_of_2(logits)), 64 if itemsize == 2 else 32
    if MODE.is_on:
        return Tile(16, block_n, block_k, warps=4, stages=2), 256
    if tokens <= _TINY_M:
        return Tile(16, block_n, block_k, warps=4, stages=1), 64
    if tokens <= _SMALL_M:
        return Tile(64, block_n, block_k, warps=8, stages=1), 64
    return Tile(16, block_n, block_k, warps=4, stages=3), 512


def _project(
    streams: Tensor,
    hc: HyperConnectionWeights,
    update: Tensor | None = None,
    post: Tensor | None = None,
    comb: Tensor | None = None,
) -> Tensor:
    """Returns partial sums, [tokens, splits, logits | sum of squares]. An `update` is first mixed in, in place."""
    (tokens, hc_mult, hidden), logits = streams.shape, len(hc.projection)
    tile, channels = _project_config(tokens, logits, streams.itemsize)
    partials = streams.new_empty(tokens, cdiv(hidden, channels), logits + 1, dtype=torch.float32)
    _hc_project_kernel[cdiv(tokens, tile.block_m), partials.shape[1]](
        streams,
        update,
        post,
        comb,
        hc.projection,
        partials,
        tokens,
        LOGITS=logits,
        HC_MULT=hc_mult,
        HIDDEN=hidden,
        K_PER_SPLIT=channels,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        STAGES=tile.stages,
        num_warps=tile.warps,
    )
    return partials


def _pre_from_partials(
    streams: Tensor, partials: Tensor, hc: HyperConnectionWeights, norm_weight: Tensor, quant: ActQuant | None
) -> tuple[LinearInput, ResidualMix]:
    tokens, hc_mult, hidden = streams.shape
    mix = ResidualMix(hc.base.new_empty(tokens, hc_mult), hc.base.new_empty(tokens, hc_mult, hc_mult))
    output = streams.new_empty(tokens, hidden)
    quantized = empty_quantized(tokens, hidden, output.dtype, quant, output.device, output) if quant else None
    _launch_pre(streams, partials, hc, norm_weight, output, mix, quantized, bool(quant and quant.pow2_scales))
    return output if quantized is None else quantized, mix


def _launch_pre(
    streams: Tensor,
    partials: Tensor,
    hc: HyperConnectionWeights,
    norm_weight: Tensor,
    output: Tensor,
    mix: ResidualMix | None,
    quantized: QuantizedInput | None,
    pow2_scales: bool,
) -> None:
    tokens, hc_mult, hidden = streams.shape
    arguments = (
        streams,
        partials,
        hc.base,
        hc.scale,
        norm_weight,
        output,
        *(
            (None, None, 0)
            if quantized is None
            else (quantized.values, quantized.scales, len(quantized.values))
        ),
        *(mix or (None, None)),
        hc.norm_eps,
        hc.eps,
    )

    def launch(parts: int, part: int | None, warps: int) -> None:
        _hc_pre_kernel[tokens, parts](
            *arguments,
            PART=part,
            ROUND_UP=pow2_scales,
            ITERATIONS=hc.sinkhorn_iterations,
            SPLIT_K=partials.shape[1],
            LOGITS=len(hc.projection),
            HC_MULT=hc_mult,
            HIDDEN=hidden,
            num_warps=warps,
        )

    warps = 4 if hidden <= 4096 else 8
    # Many mixes fit an SM at once if they need not have the other part's registers. The warps order the sums.
    if mix and tokens > _MEDIUM_M and not MODE.is_on:
        launch(1, 1, warps=1)
        launch(1, 0, warps)
    else:
        launch(2 if mix else 1, None, warps)


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _hc_project_kernel(
    streams: tl.tensor,
    update: tl.tensor,  # or None, with the next two
    post: tl.tensor,
    comb: tl.tensor,
    projection: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    LOGITS: tl.constexpr,
    HC_MULT: tl.constexpr,
    HIDDEN: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes partial logits and sums of squares. The norm is one factor per token, so it is applied later."""
    split, logits = tl.program_id(1), tl.arange(0, BLOCK_N)
    if K_PER_SPLIT == BLOCK_K and HIDDEN % K_PER_SPLIT == 0:
        pieces = tl.minimum(tl.arange(0, triton.next_power_of_2(LOGITS * HC_MULT)), LOGITS * HC_MULT - 1)
        prefetch_l2(projection + pieces[:, None] * HIDDEN + split * K_PER_SPLIT, K_PER_SPLIT)
    pdl_wait()
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    is_token, is_logit = offs_m < tokens, logits[:, None] < LOGITS
    streams += offs_m * HC_MULT * HIDDEN
    projection += logits[:, None] * HC_MULT * HIDDEN
    if update is not None:
        post_weights = _load_each(post + offs_m * HC_MULT, is_token, HC_MULT, 1)
        comb_weights = _load_each(comb + offs_m * HC_MULT * HC_MULT, is_token, HC_MULT * HC_MULT, 1)
    acc, squares = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for offset in tl.range(0, K_PER_SPLIT, BLOCK_K, num_stages=STAGES):
        offs_k = tl.multiple_of(split * K_PER_SPLIT + offset, BLOCK_K) + tl.arange(0, BLOCK_K)[None, :]
        old = _load_each(streams + offs_k, is_token & (offs_k < HIDDEN), HC_MULT, HIDDEN)
        weights = _load_each(projection + offs_k, is_logit & (offs_k < HIDDEN), HC_MULT, HIDDEN)
        if update is not None:
            added = tl.load(update + offs_m * HIDDEN + offs_k, is_token & (offs_k < HIDDEN), 0.0)
        for stream in tl.static_range(HC_MULT):
            x, rest = old[stream], weights[stream]
            if update is not None:
                mixed = post_weights[stream] * added
                for source in tl.static_range(HC_MULT):
                    mixed += comb_weights[source * HC_MULT + stream] * old[source]
                x = _keep_layout(mixed.to(x.dtype))
                tl.store(streams + stream * HIDDEN + offs_k, x, is_token & (offs_k < HIDDEN))
            squares += x.to(tl.float32) * x.to(tl.float32)
            # Two bfloat16 terms hold 16 bits of a float32 weight, and the tensor cores can multiply those.
            for _ in tl.static_range(1 if x.dtype == tl.float32 else 2):
                term = rest.to(x.dtype)
                acc = tl.dot(x, tl.trans(term), acc, input_precision="ieee")
                rest -= term.to(tl.float32)
    out_ptrs = partials + (offs_m * tl.num_programs(1) + split) * (LOGITS + 1)
    tl.store(out_ptrs + logits[None, :], acc, is_token & (logits[None, :] < LOGITS))
    tl.store(out_ptrs + LOGITS, tl.sum(squares, 1, keep_dims=True), is_token)


@triton.jit
def _keep_layout(x: tl.tensor) -> tl.tensor:
    """Returns `x`, opaquely. Triton would compute a dot's operand again in the dot's layout, and spill registers."""
    if _HAS_PTX and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)
    return x


@triton.jit
def _load_each(first: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tuple:
    """Loads COUNT tiles that lie STRIDE apart."""
    tiles = ()
    for index in tl.static_range(COUNT):
        tiles += (tl.load(first + index * STRIDE, mask, 0.0),)  # type: ignore[assignment]
    return tiles


@pdl_kernel
@triton.jit(do_not_specialize=["group_stride"])
def _hc_pre_kernel(
    streams: tl.tensor,
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    norm_weight: tl.tensor,
    output: tl.tensor,
    fp8_output: tl.tensor,  # or None, with its scales
    fp8_scales: tl.tensor,
    group_stride: tl.tensor,
    post: tl.tensor,  # or None
    comb: tl.tensor,  # or None
    norm_eps: tl.tensor,
    eps: tl.tensor,
    PART: tl.constexpr,  # if None, it is the grid's second axis
    ROUND_UP: tl.constexpr,
    ITERATIONS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    LOGITS: tl.constexpr,
    HC_MULT: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """Part 0 makes a token's input to the sublayer, and part 1 its mix."""
    BLOCK: tl.constexpr = triton.next_power_of_2(HC_MULT)
    GROUPS: tl.constexpr = triton.next_power_of_2((HIDDEN + _QUANT_GROUP - 1) // _QUANT_GROUP)
    token, offs, one_row = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.zeros((1, 1), tl.int32)
    if token == 0:
        prefetch_l2(norm_weight + one_row, HIDDEN)
        prefetch_l2(base + one_row, LOGITS)
        prefetch_l2(scale + one_row, 1)
    pdl_wait()
    partials += token * SPLIT_K * (LOGITS + 1)

    if (tl.program_id(1) if PART is None else PART) == 0:
        group = tl.arange(0, GROUPS)
        offs_d = group[:, None] * _QUANT_GROUP + tl.arange(0, _QUANT_GROUP)[None, :]
        weight = tl.load(norm_weight + offs_d, offs_d < HIDDEN, 0.0)
        old = _load_each(streams + token * HC_MULT * HIDDEN + offs_d, offs_d < HIDDEN, HC_MULT, HIDDEN)
        logits = _logits(partials, base, scale, norm_eps, SPLIT_K, LOGITS, HC_MULT, HIDDEN)
        mixed = tl.zeros(offs_d.shape, tl.float32)
        for stream in tl.static_range(HC_MULT):
            mixed += (tl.sigmoid(_pick(logits, stream)) + eps) * old[stream]
        result = (rms_normalize(mixed, norm_eps, HIDDEN) * weight).to(output.dtype.element_ty)
        tl.store(output + token * HIDDEN + offs_d, result, offs_d < HIDDEN)
        if fp8_output is not None:
            store_quantized(
                result, fp8_output + token * HIDDEN, fp8_scales + token, group, group_stride, ROUND_UP, HIDDEN
            )
    elif post is not None:
        logits = _logits(partials, base, scale, norm_eps, SPLIT_K, LOGITS, HC_MULT, HIDDEN)
        place = tl.arange(0, logits.shape[0])
        is_post = (place >= HC_MULT) & (place < 2 * HC_MULT)
        tl.store(post + token * HC_MULT + place - HC_MULT, 2 * tl.sigmoid(logits), is_post)

        cells = offs[:, None] * HC_MULT + offs[None, :]
        mask = (offs[:, None] < HC_MULT) & (offs[None, :] < HC_MULT)
        is_cell = 2 * HC_MULT + cells[:, :, None] == place[None, None, :]
        comb_matrix = _sinkhorn(
            tl.sum(tl.where(is_cell, logits[None, None, :], 0.0), 2), mask, eps, ITERATIONS
        )
        tl.store(comb + token * HC_MULT * HC_MULT + cells, comb_matrix, mask)


@triton.jit
def _logits(
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    norm_eps: tl.tensor,
    SPLIT_K: tl.constexpr,
    LOGITS: tl.constexpr,
    HC_MULT: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> tl.tensor:
    """All of a token's logits, from their partial sums."""
    split_k = tl.arange(0, triton.next_power_of_2(SPLIT_K))[:, None]
    offs = tl.arange(0, triton.next_power_of_2(LOGITS + 1))
    factors = tl.load(scale + tl.minimum(offs // HC_MULT, 2), offs < LOGITS, 0.0)
    biases = tl.load(base + offs, offs < LOGITS, 0.0)
    mask = (split_k < SPLIT_K) & (offs[None, :] <= LOGITS)
    sums = tl.sum(tl.load(partials + split_k * (LOGITS + 1) + offs[None, :], mask, 0.0), 0)
    return sums * tl.rsqrt(_pick(sums, LOGITS) / (HC_MULT * HIDDEN) + norm_eps) * factors + biases


@triton.jit
def _pick(vector: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == INDEX, vector, 0.0))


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
