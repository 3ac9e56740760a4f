"""GQA attention that sums a token's context in one order, in prefill and in decode."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.attention import masked_attention
from crossfeed.models.kernels.cpu.attention import decode_attention
from crossfeed.models.kernels.paged_cache import is_packed


def paged_attention(queries: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    if is_packed(cache):
        return masked_attention(queries, cache, batch, scale)
    return decode_attention(queries, cache, batch, scale)
