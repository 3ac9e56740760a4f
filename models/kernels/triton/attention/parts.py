"""Shares out tokens' keys among a fixed number of programs, and adds their results up again.

A token gets parts in proportion to its keys. That is worked out on the device, so a CUDA graph can replay
it for any contexts. A token with several parts keeps their results in consecutive rows of a scratch Partial.
"""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.partial import Partial

MOST_TOKENS = tl.constexpr(1024)  # a larger batch is not split
_SHORTEST_PART = tl.constexpr(32)


@triton.jit
def find_part(program: tl.tensor, key_counts: tl.tensor, tokens: tl.tensor, shares: tl.tensor) -> tl.tuple:
    """A program's token, its part, the token's number of parts, and the token's first scratch row.

    key_counts: [MOST_TOKENS], zero after `tokens`. There are at most `tokens + shares` parts, of which at
    most `shares` need a scratch row. Programs that are left over get a token past the last.
    """
    share = tl.maximum(tl.cdiv(tl.sum(key_counts), shares), _SHORTEST_PART)
    each = tl.arange(0, MOST_TOKENS)
    parts = tl.maximum(key_counts // share, 1)
    is_earlier = tl.cumsum(parts) <= program
    token = tl.sum(is_earlier.to(tl.int32))
    first_program = tl.sum(tl.where(is_earlier, parts, 0))
    first_row = tl.sum(tl.where(is_earlier & (parts > 1), parts, 0))
    return token, program - first_program, tl.sum(tl.where(each == token, parts, 0)), first_row


def merge_parts(scratch: Partial, places: Tensor, result: Partial) -> None:
    """places: [tokens, first scratch row | parts]. A token with one part already has its result."""
    tokens, heads, width = result.output.shape
    # Few tokens have many parts each.
    parts, channels, warps = (64, min(width, 128), 4) if tokens <= 8 else (4, width, 1)
    _merge_parts[tokens, heads, width // channels](
        *scratch, places, *result, heads, width, parts, channels, num_warps=warps
    )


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
