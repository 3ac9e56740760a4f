"""Hyper-connections. Reading is two kernels: the projection in parts, then all the rest. Writing is one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.hyper_connections import HyperConnectionWeights, Mix
from crossfeed.models.kernels.triton.dequantize import load_columns
from crossfeed.models.kernels.triton.norm import normalised
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import ceil_div, power_of_two

_FEW_TOKENS = 256
_WRITE_BLOCK = 1024


def hc_pre(streams: Tensor, mixer: HyperConnectionWeights, gain: Tensor) -> tuple[Tensor, Mix]:
    tokens, count, _ = streams.shape
    mix = Mix(mixer.base.new_empty(tokens, count), mixer.base.new_empty(tokens, count, count))
    return _launch_read(streams, mixer, gain, mix), mix


def hc_head(streams: Tensor, mixer: HyperConnectionWeights, gain: Tensor) -> Tensor:
    return _launch_read(streams, mixer, gain, None)


def hc_post(streams: Tensor, update: Tensor, mix: Mix) -> Tensor:
    streams = streams.contiguous()
    tokens, count, hidden = streams.shape
    _write[tokens, ceil_div(hidden, _WRITE_BLOCK)](
        streams,
        update.contiguous(),
        mix.write.contiguous(),
        mix.carry.contiguous(),
        count,
        hidden,
        _WRITE_BLOCK,
    )
    return streams


def _launch_read(streams: Tensor, mixer: HyperConnectionWeights, gain: Tensor, mix: Mix | None) -> Tensor:
    streams = streams.contiguous()
    tokens, count, hidden = streams.shape
    logits, width = mixer.projection.shape
    rows, length = (16, 256) if tokens <= _FEW_TOKENS else (64, 2048)
    parts = ceil_div(width, length)
    sums = streams.new_empty(tokens, parts, logits + 1, dtype=torch.float32)  # the last is the squares'
    _project[ceil_div(tokens, rows), parts](
        streams,
        mixer.projection,
        sums,
        tokens,
        LOGITS=logits,
        WIDTH=width,
        LENGTH=length,
        ROWS=rows,
        COLUMNS=max(16, power_of_two(logits)),
        DEPTH=32 if streams.itemsize == 4 else 128 if rows == 16 else 64,
    )
    output = streams.new_empty(tokens, hidden)
    _read[tokens, 2 if mix else 1](
        streams,
        sums,
        mixer.base,
        mixer.scale,
        gain,
        output,
        *(mix or (None, None)),
        mixer.norm_eps,
        mixer.eps,
        ITERATIONS=mixer.sinkhorn_iterations,
        PARTS=parts,
        LOGITS=logits,
        COUNT=count,
        HIDDEN=hidden,
        num_warps=4 if hidden <= 4096 else 8,
    )
    return output


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _project(
    streams: tl.tensor,
    projection: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    LOGITS: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The norm is one factor for each token, so it is applied after the product."""
    pdl_wait()
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    part, logits = tl.program_id(1), tl.arange(0, COLUMNS)
    products, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, DEPTH), tl.float32)
    for start in range(part * LENGTH, tl.minimum((part + 1) * LENGTH, WIDTH), DEPTH):
        x = load_columns(streams + rows * WIDTH, rows < tokens, start, WIDTH, DEPTH)
        weights = load_columns(
            projection + logits[:, None] * WIDTH, logits[:, None] < LOGITS, start, WIDTH, DEPTH
        )
        squares += x.to(tl.float32) * x.to(tl.float32)
        # Three bfloat16 terms add up to a float32 weight, and the matrix units can multiply those.
        for _ in tl.static_range(1 if x.dtype == tl.float32 else 3):
            term = weights.to(x.dtype)
            products = tl.dot(x, tl.trans(term), products, input_precision="ieee")
            weights -= term.to(tl.float32)
    own = sums + (rows * tl.num_programs(1) + part) * (LOGITS + 1)
    tl.store(own + logits[None, :], products, (rows < tokens) & (logits[None, :] < LOGITS))
    tl.store(own + LOGITS, tl.sum(squares, 1, keep_dims=True), rows < tokens)


@pdl_kernel
@triton.jit
def _read(
    streams: tl.tensor,
    sums: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    output: tl.tensor,
    write: tl.tensor,  # or None
    carry: tl.tensor,  # or None
    norm_eps: tl.tensor,
    eps: tl.tensor,
    ITERATIONS: tl.constexpr,
    PARTS: tl.constexpr,
    LOGITS: tl.constexpr,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """A token's first program makes the sublayer's input. Meanwhile its second makes the mix."""
    pdl_wait()
    BLOCK: tl.constexpr = triton.next_power_of_2(COUNT)
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    sums += token * PARTS * (LOGITS + 1)
    squares = tl.sum(_sum_parts(sums, LOGITS, 1, PARTS, LOGITS))
    unit = tl.rsqrt(squares / (COUNT * HIDDEN) + norm_eps)

    if tl.program_id(1) == 0:
        shares = tl.sigmoid(_logits(sums, unit * tl.load(scale), base, 0, COUNT, PARTS, LOGITS)) + eps
        channels = tl.arange(0, triton.next_power_of_2(HIDDEN))
        mixed = tl.zeros(channels.shape, tl.float32)
        for stream in tl.static_range(COUNT):
            x = tl.load(streams + (token * COUNT + stream) * HIDDEN + channels, channels < HIDDEN, 0.0)
            mixed += tl.sum(tl.where(each == stream, shares, 0.0)) * x
        result = normalised(mixed, norm_eps, HIDDEN) * tl.load(gain + channels, channels < HIDDEN)
        tl.store(output + token * HIDDEN + channels, result, channels < HIDDEN)
    elif write is not None:
        strengths = 2 * tl.sigmoid(
            _logits(sums, unit * tl.load(scale + 1), base, COUNT, COUNT, PARTS, LOGITS)
        )
        tl.store(write + token * COUNT + each, strengths, each < COUNT)

        flat = _logits(sums, unit * tl.load(scale + 2), base, 2 * COUNT, COUNT * COUNT, PARTS, LOGITS)
        cells, inside = (
            each[:, None] * COUNT + each[None, :],
            (each[:, None] < COUNT) & (each[None, :] < COUNT),
        )
        is_cell = cells[:, :, None] == tl.arange(0, flat.shape[0])[None, None, :]
        square = _sinkhorn(tl.sum(tl.where(is_cell, flat[None, None, :], 0.0), 2), inside, eps, ITERATIONS)
        tl.store(carry + token * COUNT * COUNT + cells, square, inside)


@triton.jit
def _sum_parts(
    sums: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, PARTS: tl.constexpr, LOGITS: tl.constexpr
) -> tl.tensor:
    parts = tl.arange(0, triton.next_power_of_2(PARTS))[:, None]
    each = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    return tl.sum(
        tl.load(sums + parts * (LOGITS + 1) + FIRST + each, (parts < PARTS) & (each < COUNT), 0.0), 0
    )


@triton.jit
def _logits(
    sums: tl.tensor,
    factor: tl.tensor,
    base: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    PARTS: tl.constexpr,
    LOGITS: tl.constexpr,
) -> tl.tensor:
    each = tl.arange(0, triton.next_power_of_2(COUNT))
    return _sum_parts(sums, FIRST, COUNT, PARTS, LOGITS) * factor + tl.load(
        base + FIRST + each, each < COUNT, 0.0
    )


@triton.jit
def _sinkhorn(logits: tl.tensor, inside: tl.tensor, eps: tl.tensor, ITERATIONS: tl.constexpr) -> tl.tensor:
    """Rows and columns take turns to sum to one."""
    logits = tl.where(inside, logits, -1e30)
    shares = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    shares = tl.where(inside, shares / tl.sum(shares, 1, keep_dims=True) + eps, 0.0)
    shares /= tl.sum(shares, 0, keep_dims=True) + eps
    for _ in range(ITERATIONS - 1):
        shares /= tl.sum(shares, 1, keep_dims=True) + eps
        shares /= tl.sum(shares, 0, keep_dims=True) + eps
    return shares


@pdl_kernel
@triton.jit
def _write(
    streams: tl.tensor,
    update: tl.tensor,
    write: tl.tensor,
    carry: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = tl.arange(0, triton.next_power_of_2(COUNT))
    inside, is_source = channels < HIDDEN, sources < COUNT
    streams += token * COUNT * HIDDEN
    old = tl.load(
        streams + sources[:, None] * HIDDEN + channels[None, :], is_source[:, None] & inside[None, :], 0.0
    )
    added = tl.load(update + token * HIDDEN + channels, inside)
    for target in tl.static_range(COUNT):
        shares = tl.load(carry + (token * COUNT + sources) * COUNT + target, is_source, 0.0)
        mixed = tl.sum(shares[:, None] * old, 0) + tl.load(write + token * COUNT + target) * added
        tl.store(streams + target * HIDDEN + channels, mixed, inside)
