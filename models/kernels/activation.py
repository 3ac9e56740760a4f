"""Gated activations."""

import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.twin import triton_on_gpu


@triton_on_gpu
def swiglu(gate_up: Tensor) -> Tensor:
    """[tokens, gate | up] -> [tokens, width]"""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up
