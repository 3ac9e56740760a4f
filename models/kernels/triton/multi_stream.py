"""Multi-stream overlap: in a CUDA graph, a side branch has its own stream and fills gaps between small kernels."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.dispatch import OnDevice
from crossfeed.models.kernels.multi_stream import Branch, R
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.tiles import cdiv

_BLOCK = 1024


def add_on_side_stream(x: Tensor, main: Branch, side: Branch) -> Tensor:
    # Outside a graph, switching streams would cost the host more than it gains.
    if not torch.cuda.is_current_stream_capturing():
        return _add(main(x), side(x))
    # The two waits also keep either stream from reusing memory that the other still reads.
    main_stream, side_stream = torch.cuda.current_stream(), _side_stream(0)
    side_stream.wait_stream(main_stream)
    from_main = main(x)  # captured first, so that it also starts first
    with torch.cuda.stream(side_stream):
        from_side = side(x)
    main_stream.wait_stream(side_stream)
    return _add(from_main, from_side)


def start_on_side_stream(x: OnDevice, stream: int, branch: Callable[[], R]) -> Callable[[], R]:
    if not torch.cuda.is_current_stream_capturing():
        result = branch()
        return lambda: result
    side_stream = _side_stream(stream)
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        result = branch()

    def wait(_inputs: object = branch) -> R:  # holding the branch keeps its inputs' memory from being reused
        torch.cuda.current_stream().wait_stream(side_stream)
        return result

    return wait


def _add(a: Tensor, b: Tensor) -> Tensor:
    """Adds with PDL, which torch's add would interrupt. Eager steps compile the kernel before the capture."""
    output = a.new_empty(a.shape)
    tokens, width = output.shape
    _add_kernel[tokens, cdiv(width, _BLOCK)](a.contiguous(), b.contiguous(), output, width, _BLOCK)
    return output


@pdl_kernel
@triton.jit
def _add_kernel(
    a: tl.tensor, b: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    pdl_wait()
    offs_d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offs, mask = tl.program_id(0).to(tl.int64) * WIDTH + offs_d, offs_d < WIDTH
    tl.store(output + offs, tl.load(a + offs, mask) + tl.load(b + offs, mask), mask)


@functools.cache
def _side_stream(number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]
