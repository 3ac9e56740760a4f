"""RoPE, fused with QK norm and the KV cache write."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.cpu.library import call, takes
from crossfeed.models.kernels.cpu.paged_cache import cache_arguments
from crossfeed.models.kernels.rope import HeadNorm, Rotary


def rotate_and_store(
    qkv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch, norm: HeadNorm | None = None
) -> Tensor | None:
    if not takes(qkv, cache):
        return None
    tokens, all_heads, head_size = qkv.shape
    heads, frequencies = all_heads - 2 * cache.shape[1], rotary.frequencies
    queries = qkv.new_empty(tokens, heads, head_size)
    call(
        "rotate_and_store",
        *(qkv.contiguous(), queries, tokens, heads),
        *(frequencies.contiguous(), frequencies.shape[0], rotary.adjacent, float(rotary.magnitude)),
        *((norm.weights.contiguous(), float(norm.eps)) if norm else (None, 0.0)),
        *cache_arguments(cache, batch),
    )
    return queries
