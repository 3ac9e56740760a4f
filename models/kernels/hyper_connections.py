"""Hyper-connections: a residual of several streams, [tokens, streams, hidden], mixed by each token's own weights."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.kernels.dispatch import triton_on_gpu
from crossfeed.models.kernels.norm import normalise


class HyperConnectionWeights(NamedTuple):
    """All float32. Its rows are [read | write | carry], or only the first for the final collapse."""

    projection: Tensor  # [rows, streams * hidden]
    base: Tensor  # [rows]
    scale: Tensor  # one for each kind of row
    norm_eps: float
    eps: float
    sinkhorn_iterations: int


class Mix(NamedTuple):
    """How a sublayer's output goes back into the streams. Both are float32."""

    write: Tensor  # [tokens, streams]
    carry: Tensor  # [tokens, from stream, to stream], doubly stochastic


@triton_on_gpu
def hc_pre(streams: Tensor, mixer: HyperConnectionWeights, gain: Tensor) -> tuple[Tensor, Mix]:
    """A sublayer's normalised input, [tokens, hidden], and the mix for its output."""
    count, logits = streams.shape[1], _project(streams, mixer)
    write = logits[:, count : 2 * count] * mixer.scale[1] + mixer.base[count : 2 * count]
    carry = (logits[:, 2 * count :] * mixer.scale[2] + mixer.base[2 * count :]).view(-1, count, count)
    carry = carry.softmax(-1) + mixer.eps
    carry = carry / (carry.sum(1, keepdim=True) + mixer.eps)
    for _ in range(mixer.sinkhorn_iterations - 1):
        carry = carry / (carry.sum(2, keepdim=True) + mixer.eps)
        carry = carry / (carry.sum(1, keepdim=True) + mixer.eps)
    return _read(streams, logits, mixer, gain), Mix(2 * write.sigmoid(), carry)


@triton_on_gpu
def hc_post(streams: Tensor, update: Tensor, mix: Mix) -> Tensor:
    """update: [tokens, hidden]. `streams` may be overwritten."""
    return (mix.write[:, :, None] * update[:, None] + mix.carry.transpose(1, 2) @ streams.float()).to(
        streams.dtype
    )


@triton_on_gpu
def hc_head(streams: Tensor, mixer: HyperConnectionWeights, gain: Tensor) -> Tensor:
    """The head's normalised input, [tokens, hidden]."""
    return _read(streams, _project(streams, mixer), mixer, gain)


def _project(streams: Tensor, mixer: HyperConnectionWeights) -> Tensor:
    return F.linear(normalise(streams.flatten(1).float(), None, mixer.norm_eps), mixer.projection)


def _read(streams: Tensor, logits: Tensor, mixer: HyperConnectionWeights, gain: Tensor) -> Tensor:
    count = streams.shape[1]
    shares = (logits[:, :count] * mixer.scale[0] + mixer.base[:count]).sigmoid() + mixer.eps
    return normalise((shares[:, :, None] * streams).sum(1), gain, mixer.norm_eps).to(streams.dtype)
