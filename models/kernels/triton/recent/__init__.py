"""The kernels that read a sequence's latest rows, from this step and from a ring."""

from crossfeed.models.kernels.triton.recent.compression import compress
from crossfeed.models.kernels.triton.recent.ring import push
from crossfeed.models.kernels.triton.recent.window import attend_to_window

__all__ = ["attend_to_window", "compress", "push"]
