"""Prepares the lightning indexer's inputs: RoPE, FP8 quantization and the index keys' cache write."""

from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.kernels.paged_cache import is_packed, quantize_rows, write_entries
from crossfeed.models.kernels.rope import Rotary, rotate


class IndexKeys(NamedTuple):
    """A step's index keys, before their LayerNorm and RoPE."""

    projected: Tensor  # [tokens, width]
    norm_weight: Tensor
    norm_bias: Tensor
    eps: float


@dispatch_by_device
def prepare_indexer_inputs(
    queries: Tensor,
    weights: Tensor,
    cache: Tensor,
    batch: Batch,
    rotary: Rotary,
    rope_start: int,
    keys: IndexKeys | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the queries and weights for `indexer_topk`, and caches `keys`. RoPE starts at channel `rope_start`.

    For a packed cache, each head's query is quantized. Its scale is positive, so it moves into the head's weight.
    queries: [tokens, heads, width]; weights: [tokens, heads]
    """

    def rotated(x: Tensor) -> Tensor:
        x = x.to(torch.float32, copy=True)
        rotate(x[..., rope_start : rope_start + rotary.channels], rotary, batch.positions)
        return x

    if keys:
        norm = keys.norm_weight.float(), keys.norm_bias.float(), keys.eps
        normed = ops.layer_norm(keys.projected.float(), *norm)
        write_entries(rotated(normed[:, None]), cache, batch, batch.slots, batch.positions)
    if not is_packed(cache):
        return rotated(queries).to(queries.dtype), weights
    values, scales = quantize_rows(rotated(queries))
    return values, weights * scales[..., 0]
