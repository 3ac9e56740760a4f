"""Causal attention over paged keys and values: one kernel for one-token sequences, another for chunks."""

import math

from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.triton.attention.decode import attend_decodes
from crossfeed.models.kernels.triton.attention.prefill import attend_chunks

_HEAD_SIZES = (16, 32, 64, 128)


def paged_attention(queries: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    head_size = queries.shape[2]
    if head_size not in _HEAD_SIZES:
        raise SetupError(f"attention on a GPU supports the head sizes {_HEAD_SIZES}, not {head_size}")
    if queries.stride()[1:] != (head_size, 1):
        queries = queries.contiguous()
    output = queries.new_empty(queries.shape)
    scale *= math.log2(math.e)  # the kernels take powers of two, which the hardware has
    if batch.decodes:
        attend_decodes(queries, cache, batch, scale, output)
    if batch.chunks:
        attend_chunks(queries, cache, batch, scale, output)
    return output
