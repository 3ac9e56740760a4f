"""The cache write. A token's first program stores its entry, and the others rotate its queries."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.rope import Rotary
from crossfeed.models.kernels.triton.norm import normalised
from crossfeed.models.kernels.triton.paged_cache import TOKEN_PLACES, entry_offset, token_places
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait
from crossfeed.models.kernels.triton.rope import load_pairs, store_pairs, turn
from crossfeed.models.kernels.triton.tiles import ceil_div

_HEAD_BLOCK = 16


def store_mla_kv(
    queries: Tensor, compressed: Tensor, gain: Tensor, eps: float, rotary: Rotary, cache: Tensor, batch: Batch
) -> None:
    tokens, heads, _ = queries.shape
    if queries.stride(2) != 1 or compressed.stride(1) != 1:
        raise ValueError("a query's channels must lie side by side, and so must a latent's")
    _store_latent[tokens, 1 + ceil_div(heads, _HEAD_BLOCK)](
        queries[..., -rotary.channels :],
        compressed,
        gain,
        eps,
        rotary.frequencies,
        cache,
        *token_places(batch),
        queries.stride(0),
        queries.stride(1),
        compressed.stride(0),
        PAGE_STRIDE=cache.stride(0),
        PAGE_SIZE=cache.shape[2],
        LATENT=len(gain),
        MAGNITUDE=rotary.magnitude,
        ADJACENT=rotary.adjacent,
        PAIRS=rotary.channels // 2,
        HEADS=heads,
        HEAD_BLOCK=_HEAD_BLOCK,
        num_warps=1,
    )


@pdl_kernel
@triton.jit(do_not_specialize=TOKEN_PLACES)
def _store_latent(
    rotary_queries: tl.tensor,
    compressed: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    frequencies: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    query_stride: tl.tensor,
    head_stride: tl.tensor,
    compressed_stride: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    ADJACENT: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if tl.program_id(1) > 0:
        heads = (tl.program_id(1) - 1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        own = rotary_queries + token * query_stride + heads * head_stride
        first, second = load_pairs(own, heads < HEADS, PAIRS, ADJACENT)
        first, second = turn(first, second, position, frequencies, MAGNITUDE, PAIRS)
        store_pairs(own, heads < HEADS, first, second, PAIRS, ADJACENT)
        return

    pages = page_table + tl.load(slots + token) * table_stride
    entry = cache + entry_offset(pages, position, PAGE_STRIDE, PAGE_SIZE, LATENT + 2 * PAIRS)
    source, channels = compressed + token * compressed_stride, tl.arange(0, triton.next_power_of_2(LATENT))
    only_head = tl.zeros((1, 1), tl.int32)
    latent, gains = (
        tl.load(source + channels, channels < LATENT, 0.0),
        tl.load(gain + channels, channels < LATENT),
    )
    key_first, key_second = load_pairs(source + LATENT + only_head, only_head == 0, PAIRS, ADJACENT)
    key_first, key_second = turn(key_first, key_second, position, frequencies, MAGNITUDE, PAIRS)
    tl.store(entry + channels, normalised(latent, eps, LATENT) * gains, channels < LATENT)
    store_pairs(entry + LATENT + only_head, only_head == 0, key_first, key_second, PAIRS, ADJACENT)
