"""In a CUDA graph, a side branch runs on a stream of its own and fills the gaps between small kernels."""

import functools

import torch
from torch import Tensor

from crossfeed.models.kernels.branches import Branch


def add_branches(x: Tensor, main: Branch, side: Branch) -> Tensor:
    if (
        not torch.cuda.is_current_stream_capturing()
    ):  # switching streams would cost the host more than it gains
        return main(x) + side(x)
    # The two waits also keep either stream from reusing memory that the other still reads.
    main_stream, side_stream = torch.cuda.current_stream(), _side_stream(x.device)
    side_stream.wait_stream(main_stream)
    from_main = main(x)  # captured first, so that it also starts first
    with torch.cuda.stream(side_stream):
        from_side = side(x)
    main_stream.wait_stream(side_stream)
    return from_main + from_side


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
