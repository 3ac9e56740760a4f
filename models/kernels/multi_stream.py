"""Overlaps independent branches, such as shared and routed experts, on separate CUDA streams."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from crossfeed.models.kernels.dispatch import OnDevice, dispatch_by_device

Branch = Callable[[Tensor], Tensor]
R = TypeVar("R")


@dispatch_by_device
def add_on_side_stream(x: Tensor, main: Branch, side: Branch) -> Tensor:
    """main(x) + side(x). Neither may change `x`, and only `main` may talk to other ranks."""
    return main(x) + side(x)


@dispatch_by_device
def start_on_side_stream(x: OnDevice, stream: int, branch: Callable[[], R]) -> Callable[[], R]:
    """Starts `branch` on a numbered side stream of `x`'s device, after the work so far. Returns a wait for its result.

    The wait must be called. Until then, nothing may change what the branch reads. It may not talk to other ranks.
    """
    result = branch()
    return lambda: result
