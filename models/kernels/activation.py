"""Gated activations."""

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.act_quant import QuantizedInput, to_fp8
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.quantization.quantized import ActQuant


class GatedActivation(NamedTuple):
    """g * sigmoid(alpha * g) * (u + up_offset), where g is capped at `limit` and u is clamped to ±limit."""

    limit: float = math.inf
    alpha: float = 1.0
    up_offset: float = 0.0


SILU = GatedActivation()


@dispatch_by_device
def swiglu(gate_up: Tensor, activation: GatedActivation = SILU) -> Tensor:
    """[tokens, gate | up] -> [tokens, width]"""
    gate, up = gate_up.chunk(2, dim=-1)
    if activation == SILU:
        return F.silu(gate) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * (activation.alpha * gate).sigmoid() * (up + activation.up_offset)


@dispatch_by_device
def swiglu_quantized(gate_up: Tensor, activation: GatedActivation, quant: ActQuant) -> QuantizedInput:
    """`swiglu`, fused with the quantization for the W8A8 GEMM that follows."""
    return QuantizedInput(*to_fp8(swiglu(gate_up, activation), *quant), len(gate_up), gate_up.dtype)
