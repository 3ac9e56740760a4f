"""DeepSeek V4's fused RoPE kernels. A program takes some of one token's heads, whole."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.act_quant import QUANT_GROUP, LinearInput
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.rope import Rotary
from crossfeed.models.kernels.triton.act_quant import empty_quantized, quantize, store_quantized
from crossfeed.models.kernels.triton.attention.sparse_decode import contiguous_rows
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.rope import rotate
from crossfeed.models.kernels.triton.tiles import cdiv, next_power_of_2
from crossfeed.models.quantization.quantized import ActQuant

_QUANT_GROUP = tl.constexpr(QUANT_GROUP)
_SMALL_M = 16


def _heads_and_warps(tokens: int, heads: int) -> tuple[int, int]:
    """Few tokens need many programs. With more, a program's heads share their sines."""
    # The choice orders the norm's sum.
    block, warps = (2, 4) if tokens <= _SMALL_M and not MODE.is_on else (8, 2)
    return min(next_power_of_2(heads), block), warps


def norm_and_rotate(
    queries: Tensor, kv: Tensor, kv_weight: Tensor, eps: float, rotary: Rotary, positions: Tensor
) -> tuple[Tensor, Tensor]:
    assert rotary.adjacent
    queries, kv, rotated_kv = queries.contiguous(), contiguous_rows(kv), kv.new_empty(kv.shape)
    tokens, heads, width = queries.shape
    block, warps = _heads_and_warps(tokens, heads)
    _norm_rope_kernel[(tokens * (cdiv(heads, block) + 1),)](
        queries,
        kv,
        kv_weight,
        rotated_kv,
        rotary.frequencies,
        positions,
        kv.stride(0),
        eps,
        MSCALE=rotary.magnitude,
        PAIRS=len(rotary.frequencies),
        HEADS=heads,
        WIDTH=width,
        HEAD_BLOCK=block,
        num_warps=warps,
    )
    return queries, rotated_kv


def rotate_back(heads: Tensor, rotary: Rotary, positions: Tensor, quant: ActQuant | None) -> LinearInput:
    assert rotary.adjacent
    tokens, count, width = heads.shape
    if not quant or width != max(QUANT_GROUP, next_power_of_2(width)):
        rotate(heads[..., -rotary.channels :], rotary, positions, backwards=True)
        return quantize(heads.flatten(1), quant) if quant else heads.flatten(1)
    output = empty_quantized(tokens, count * width, heads.dtype, quant, heads.device)
    block, warps = _heads_and_warps(tokens, count)
    _inverse_rope_quant_kernel[(tokens * cdiv(count, block),)](
        heads.contiguous(),
        output.values,
        output.scales,
        rotary.frequencies,
        positions,
        len(output.values),
        ROUND_UP=quant.pow2_scales,
        MSCALE=rotary.magnitude,
        PAIRS=len(rotary.frequencies),
        HEADS=count,
        WIDTH=width,
        HEAD_BLOCK=block,
        num_warps=warps,
    )
    return output


@triton.jit
def _cos_and_sin(
    position: tl.tensor, inv_freq: tl.tensor, MSCALE: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """For each pair of a head's channels, [1, pairs]. Those before the rotary channels get 1 and 0."""
    pairs = tl.arange(0, triton.next_power_of_2(WIDTH) // 2)[None, :] - (WIDTH // 2 - PAIRS)
    is_rotary = (pairs >= 0) & (pairs < PAIRS)
    angles = position.to(tl.float32) * tl.load(inv_freq + pairs, is_rotary, 0.0)
    return tl.where(is_rotary, tl.cos(angles) * MSCALE, 1.0), tl.sin(angles) * MSCALE


@triton.jit
def _rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    x1, x2 = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.interleave(x1 * cos - x2 * sin, x2 * cos + x1 * sin)


@triton.jit
def _normalize_heads(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    x32 = x.to(tl.float32)
    return x32 * tl.rsqrt(tl.sum(x32 * x32, 1, keep_dims=True) / WIDTH + eps)


@pdl_kernel
@triton.jit(do_not_specialize=["positions"])
def _norm_rope_kernel(
    queries: tl.tensor,
    kv: tl.tensor,
    kv_weight: tl.tensor,
    rotated_kv: tl.tensor,
    inv_freq: tl.tensor,
    positions: tl.tensor,
    kv_stride: tl.tensor,
    eps: tl.tensor,
    MSCALE: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    """A token's last program takes the KV."""
    pdl_wait()
    BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    token, block = (tl.program_id(0) // (BLOCKS + 1)).to(tl.int64), tl.program_id(0) % (BLOCKS + 1)
    position, offs_d = tl.load(positions + token), tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    if block < BLOCKS:
        heads = block * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        ptrs, mask = queries + (token * HEADS + heads) * WIDTH + offs_d, (heads < HEADS) & (offs_d < WIDTH)
        q = tl.load(ptrs, mask, 0.0)
        cos, sin = _cos_and_sin(position, inv_freq, MSCALE, PAIRS, WIDTH)
        tl.store(ptrs, _rotate(_normalize_heads(q, eps, WIDTH), cos, sin), mask)
    else:
        row = tl.load(kv + token * kv_stride + offs_d, offs_d < WIDTH, 0.0)
        weight = tl.load(kv_weight + offs_d, offs_d < WIDTH, 0.0)
        cos, sin = _cos_and_sin(position, inv_freq, MSCALE, PAIRS, WIDTH)
        rotated = _rotate(_normalize_heads(row, eps, WIDTH) * weight, cos, sin)
        tl.store(rotated_kv + token * WIDTH + offs_d, rotated, offs_d < WIDTH)


@pdl_kernel
@triton.jit(do_not_specialize=["positions", "group_stride"])
def _inverse_rope_quant_kernel(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    inv_freq: tl.tensor,
    positions: tl.tensor,
    group_stride: tl.tensor,
    ROUND_UP: tl.constexpr,
    MSCALE: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    GROUPS: tl.constexpr = HEAD_BLOCK * WIDTH // _QUANT_GROUP
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    heads = block * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    loaded = tl.load(x + (token * HEADS + heads) * WIDTH + tl.arange(0, WIDTH)[None, :], heads < HEADS, 0.0)
    cos, sin = _cos_and_sin(-tl.load(positions + token), inv_freq, MSCALE, PAIRS, WIDTH)
    rotated = tl.reshape(_rotate(loaded.to(tl.float32), cos, sin).to(loaded.dtype), (GROUPS, _QUANT_GROUP))
    group = block * GROUPS + tl.arange(0, GROUPS)
    store_quantized(
        rotated, values + token * HEADS * WIDTH, scales + token, group, group_stride, ROUND_UP, HEADS * WIDTH
    )
