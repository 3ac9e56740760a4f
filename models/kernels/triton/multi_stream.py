"""In a CUDA graph, a side branch runs on a stream of its own and fills the gaps between small kernels."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.multi_stream import Branch
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import ceil_div

_BLOCK = 1024


def add_on_side_stream(x: Tensor, main: Branch, side: Branch) -> Tensor:
    # Outside a graph, switching streams would cost the host more than it gains.
    if not torch.cuda.is_current_stream_capturing():
        return _add(main(x), side(x))
    # The two waits also keep either stream from reusing memory that the other still reads.
    main_stream, side_stream = torch.cuda.current_stream(), _side_stream(x.device)
    side_stream.wait_stream(main_stream)
    from_main = main(x)  # captured first, so that it also starts first
    with torch.cuda.stream(side_stream):
        from_side = side(x)
    main_stream.wait_stream(side_stream)
    return _add(from_main, from_side)


def _add(first: Tensor, second: Tensor) -> Tensor:
    """Unlike torch's, this keeps the chain of launches going. Steps outside a graph compile it for the capture."""
    output = first.new_empty(first.shape)
    tokens, width = output.shape
    _add_rows[tokens, ceil_div(width, _BLOCK)](first.contiguous(), second.contiguous(), output, width, _BLOCK)
    return output


@pdl_kernel
@triton.jit
def _add_rows(
    first: tl.tensor, second: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    pdl_wait()
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + channels, channels < WIDTH
    tl.store(output + places, tl.load(first + places, inside) + tl.load(second + places, inside), inside)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
