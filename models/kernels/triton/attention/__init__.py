"""Causal GQA attention over a paged KV cache: one kernel for decodes, another for prefill chunks."""

import math

from torch import Tensor

from crossfeed.core.errors import SetupError
from crossfeed.models.batch import Batch
from crossfeed.models.kernels.batch_invariance import MODE
from crossfeed.models.kernels.triton.attention import sparse_decode
from crossfeed.models.kernels.triton.attention.decode import decode_attention
from crossfeed.models.kernels.triton.attention.prefill import prefill_attention

_HEAD_SIZES = (16, 32, 64, 128)


def paged_attention(queries: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    head_size = queries.shape[2]
    if head_size not in _HEAD_SIZES:
        raise SetupError(f"attention on a GPU supports the head sizes {_HEAD_SIZES}, not {head_size}")
    if MODE.is_on:  # one kernel must then serve both
        kv = sparse_decode.PagedKV(cache, head_size, head_size)
        return sparse_decode.sparse_decode(queries, kv, batch, scale).output
    if queries.stride()[1:] != (head_size, 1):
        queries = queries.contiguous()
    output = queries.new_empty(queries.shape)
    scale *= math.log2(math.e)  # the kernels use exp2, which the hardware has
    if batch.decodes:
        decode_attention(queries, cache, batch, scale, output)
    if batch.chunks:
        prefill_attention(queries, cache, batch, scale, output)
    return output
