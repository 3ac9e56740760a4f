"""Adds up attention over parts of the keys."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.partial import Partial
from crossfeed.models.kernels.triton.tiles import ceil_div, power_of_two

_ROWS = 4


def merge(sinks: Tensor, *parts: Partial) -> Tensor:
    tokens, heads, width = parts[0].output.shape
    merged = parts[0].output.new_empty(tokens, heads, width)
    _merge[tokens, ceil_div(heads, _ROWS)](
        sinks.contiguous(),
        tuple(part.output.contiguous() for part in parts),
        tuple(part.log_mass.contiguous() for part in parts),
        merged,
        PARTS=len(parts),
        HEADS=heads,
        WIDTH=width,
        ROWS=_ROWS,
        CHANNELS=power_of_two(width),
    )
    return merged


@triton.jit
def _merge(
    sinks: tl.tensor,
    outputs: tl.tuple,
    log_masses: tl.tuple,
    merged: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    heads, channels = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, CHANNELS)[None, :]
    rows, inside = tl.program_id(0).to(tl.int64) * HEADS + heads, (heads < HEADS) & (channels < WIDTH)
    peak = tl.load(sinks + heads, heads < HEADS, 0.0).to(tl.float32)
    total, weighted = tl.full((ROWS, 1), 1.0, tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for part in tl.static_range(PARTS):
        log_mass = tl.load(log_masses[part] + rows, heads < HEADS, 0.0)
        new_peak = tl.maximum(peak, log_mass)
        mass, fade = tl.exp(log_mass - new_peak), tl.exp(peak - new_peak)
        weighted = weighted * fade + mass * tl.load(outputs[part] + rows * WIDTH + channels, inside, 0.0)
        total, peak = total * fade + mass, new_peak
    tl.store(merged + rows * WIDTH + channels, weighted * (1 / total), inside)
