"""Hyper-connections (mHC): a residual of several streams, [tokens, streams, hidden], mixed by per-token weights."""

from typing import NamedTuple

from torch import Tensor

from crossfeed.models.kernels import ops
from crossfeed.models.kernels.act_quant import LinearInput, quantize
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.kernels.norm import torch_rms_norm
from crossfeed.models.quantization.quantized import ActQuant


class HyperConnectionWeights(NamedTuple):
    """The projection to the mixing logits, in float32. Its rows are [pre | post | comb], or only pre for `hc_head`."""

    projection: Tensor  # [rows, streams * hidden]
    base: Tensor  # [rows]
    scale: Tensor  # one for each kind of row
    norm_eps: float
    eps: float
    sinkhorn_iterations: int


class ResidualMix(NamedTuple):
    """How a sublayer's output goes back into the streams. Both are float32."""

    post: Tensor  # [tokens, streams]
    comb: Tensor  # [tokens, from stream, to stream], doubly stochastic


@dispatch_by_device
def hc_pre(
    streams: Tensor, hc: HyperConnectionWeights, norm_weight: Tensor, quant: ActQuant | None
) -> tuple[LinearInput, ResidualMix]:
    """A sublayer's normalised input, [tokens, hidden], also quantized with `quant`, and the mix for its output."""
    hc_mult, logits = streams.shape[1], _project(streams, hc)
    post = logits[:, hc_mult : 2 * hc_mult] * hc.scale[1] + hc.base[hc_mult : 2 * hc_mult]
    comb = (logits[:, 2 * hc_mult :] * hc.scale[2] + hc.base[2 * hc_mult :]).view(-1, hc_mult, hc_mult)
    comb = ops.softmax(comb, -1) + hc.eps
    comb = comb / (ops.sum(comb, 1, keepdim=True) + hc.eps)
    for _ in range(hc.sinkhorn_iterations - 1):
        comb = comb / (ops.sum(comb, 2, keepdim=True) + hc.eps)
        comb = comb / (ops.sum(comb, 1, keepdim=True) + hc.eps)
    hidden = _pre_mix(streams, logits, hc, norm_weight)
    return quantize(hidden, quant) if quant else hidden, ResidualMix(2 * ops.sigmoid(post), comb)


@dispatch_by_device
def hc_post(streams: Tensor, update: Tensor, mix: ResidualMix) -> Tensor:
    """Mixes a sublayer's `update`, [tokens, hidden], into the streams, which may be overwritten."""
    mixed = ops.matmul(mix.comb.transpose(1, 2), streams.float())
    return (mix.post[:, :, None] * update[:, None] + mixed).to(streams.dtype)


@dispatch_by_device
def hc_post_pre(
    streams: Tensor,
    update: Tensor,
    mix: ResidualMix,
    hc: HyperConnectionWeights,
    norm_weight: Tensor,
    quant: ActQuant | None,
) -> tuple[Tensor, LinearInput, ResidualMix]:
    """One sublayer's `hc_post`, fused with the next one's `hc_pre`. Returns the results of both."""
    streams = hc_post(streams, update, mix)
    return streams, *hc_pre(streams, hc, norm_weight, quant)


@dispatch_by_device
def hc_head(streams: Tensor, hc: HyperConnectionWeights, norm_weight: Tensor) -> Tensor:
    """The head's normalised input, [tokens, hidden]."""
    return _pre_mix(streams, _project(streams, hc), hc, norm_weight)


def _project(streams: Tensor, hc: HyperConnectionWeights) -> Tensor:
    return ops.linear(torch_rms_norm(streams.flatten(1).float(), None, hc.norm_eps), hc.projection)


def _pre_mix(streams: Tensor, logits: Tensor, hc: HyperConnectionWeights, norm_weight: Tensor) -> Tensor:
    hc_mult = streams.shape[1]
    pre = ops.sigmoid(logits[:, :hc_mult] * hc.scale[0] + hc.base[:hc_mult]) + hc.eps
    return torch_rms_norm(ops.sum(pre[:, :, None] * streams, 1), norm_weight, hc.norm_eps).to(streams.dtype)
