"""Expert weights for batch-invariant GEMMs."""

from torch import Tensor

from crossfeed.models.kernels.fused_moe import ExpertWeights
from crossfeed.models.kernels.invariant.linear import pack_bf16
from crossfeed.models.quantization.quantized import Weight


def prepare_experts(weights: Weight, movable: bool = False) -> ExpertWeights:
    return (pack_bf16(weights) or weights) if isinstance(weights, Tensor) else weights
