"""Overlaps two independent branches, such as shared and routed experts, on separate CUDA streams."""

from collections.abc import Callable

from torch import Tensor

from crossfeed.models.kernels.dispatch import triton_on_gpu

Branch = Callable[[Tensor], Tensor]


@triton_on_gpu
def add_on_side_stream(x: Tensor, main: Branch, side: Branch) -> Tensor:
    """main(x) + side(x). Neither may change `x`, and only `main` may talk to other ranks."""
    return main(x) + side(x)
