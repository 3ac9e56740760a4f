"""The kernels that read a sequence's latest rows, from this step and from a ring."""

from crossfeed.models.kernels.triton.sliding_window.compression import compress
from crossfeed.models.kernels.triton.sliding_window.ring import push
from crossfeed.models.kernels.triton.sliding_window.window import sliding_window_attention

__all__ = ["compress", "push", "sliding_window_attention"]
