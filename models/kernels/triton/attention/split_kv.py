"""Shares out tokens' keys among a fixed number of programs, and adds their results up again.

A token gets parts in proportion to its keys. That is worked out on the device, so a CUDA graph can replay
it for any contexts. A token with several parts keeps their results in consecutive rows of a scratch Partial.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.partial_attention import PartialAttention
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import power_of_two

MAX_TOKENS = 512  # that can be shared out at once
PROCESSORS = 132  # of an H100 or H200


def room_for_parts(result: PartialAttention, shares: int) -> tuple[PartialAttention, Tensor]:
    """The scratch and the places that `merge_parts` takes."""
    tokens, heads, width = result.output.shape
    outputs = result.log_mass.new_empty(shares + 1, heads, width)
    return PartialAttention(outputs, outputs.new_empty(shares + 1, heads)), outputs.new_empty(
        tokens, 2, dtype=torch.int32
    )


@triton.jit
def find_part(
    program: tl.tensor, each: tl.tensor, key_counts: tl.tensor, shares: tl.tensor, SHORTEST: tl.constexpr
) -> tl.tuple:
    """A program's token, its part, the token's number of parts, and the token's first scratch row.

    each: 0, 1, 2 and so on; key_counts: each token's, and then zeros. There are at most `shares` more parts than
    tokens, and at most `shares` need a scratch row. Programs that are left over get a token past the last.
    """
    share = tl.maximum(tl.cdiv(tl.sum(key_counts), shares), SHORTEST)
    parts = tl.maximum(key_counts // share, 1)
    is_earlier = tl.cumsum(parts) <= program
    token = tl.sum(is_earlier.to(tl.int32))
    first_program = tl.sum(tl.where(is_earlier, parts, 0))
    first_row = tl.sum(tl.where(is_earlier & (parts > 1), parts, 0))
    return token, program - first_program, tl.sum(tl.where(each == token, parts, 0)), first_row


@triton.jit
def part_bounds(count: tl.tensor, part: tl.tensor, parts: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """Where a part of `count` keys starts and stops. It starts at a multiple of STEP, and may be empty."""
    steps = tl.cdiv(count, STEP)
    return steps * part // parts * STEP, tl.minimum(steps * (part + 1) // parts * STEP, count)


def merge_parts(scratch: PartialAttention, places: Tensor, result: PartialAttention, shares: int) -> None:
    """places: [tokens, first scratch row | parts]. A token with one part already has its result."""
    tokens, heads, width = result.output.shape
    usual_parts = shares // power_of_two(tokens)
    parts, channels, warps = (
        (64, 32, 2) if usual_parts > 16 else (16, 128, 1) if usual_parts > 4 else (4, width, 1)
    )
    channels = min(channels, width)
    _merge_parts[tokens, heads, width // channels](
        *scratch, places, *result, heads, width, parts, channels, num_warps=warps
    )


@pdl_kernel
@triton.jit
def _merge_parts(
    part_outputs: tl.tensor,
    part_log_masses: tl.tensor,
    places: tl.tensor,
    output: tl.tensor,
    log_mass: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    pdl_wait()
    token, head = tl.program_id(0), tl.program_id(1)
    first_row, parts = tl.load(places + 2 * token), tl.load(places + 2 * token + 1)
    if parts == 1:
        return

    channels = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    peak, total, weighted = -1e38, 0.0, tl.zeros((CHANNELS,), tl.float32)
    for start in range(0, parts, PARTS):
        some = start + tl.arange(0, PARTS)[:, None]
        rows = (first_row + some) * HEADS + head
        logs = tl.load(part_log_masses + rows, some < parts, -float("inf"))
        means = tl.load(part_outputs + rows * WIDTH + channels[None, :], some < parts, 0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        masses, fade = tl.exp(logs - new_peak), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(masses)
        weighted = weighted * fade + tl.sum(masses * means, 0)
        peak = new_peak
    row, divisor = token * HEADS + head, tl.where(total == 0, 1.0, total)
    tl.store(output + row * WIDTH + channels, weighted / divisor)
    tl.store(log_mass + row, tl.where(total == 0, -float("inf"), peak + tl.log(divisor)))
