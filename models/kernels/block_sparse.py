"""Block-sparse attention: top-k selection of KV blocks, and attention within them."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.attention import masked_attention
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.kernels.paged_cache import read_entries
from crossfeed.models.kernels.partial_attention import query_tiles


class BlockSparseConfig(NamedTuple):
    size: int  # tokens; blocks are aligned to the start of the sequence
    top_k: int  # including the initial and local blocks
    initial: int  # this many first blocks are always selected
    local: int  # and so are this many latest blocks, counting the token's own
    pooling: Literal["max", "lse"]  # of a block's visible scores


@dispatch_by_device
def select_blocks(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, config: BlockSparseConfig
) -> Tensor:
    """Selects each indexer head's top-k blocks, in any order, padded with -1.

    queries: [tokens, index heads, width]; cache: [pages, 1, page_size, key | anything]
    Returns [tokens, index heads, top_k], int32.
    """
    tokens, heads, width = queries.shape
    selected = torch.full((tokens, heads, config.top_k), -1, dtype=torch.int32, device=queries.device)
    for span in batch.spans():
        keys = read_entries(cache, batch, span.slot, span.position + span.length)[0, :, :width].float()
        keys = F.pad(keys, (0, 0, 0, -len(keys) % config.size))
        key_positions = torch.arange(len(keys), device=keys.device)
        blocks = key_positions[: len(keys) // config.size]
        for rows in query_tiles(span, heads * len(keys)):
            positions = batch.positions[rows, None, None]
            scores = (ops.linear(queries[rows].float(), keys) * scale).masked_fill(
                key_positions > positions, -torch.inf
            )
            scores = scores.view(*scores.shape[:2], -1, config.size)
            pooled = scores.amax(-1) if config.pooling == "max" else ops.logsumexp(scores)
            own_block = positions // config.size
            forced = (blocks <= own_block) & ((blocks < config.initial) | (blocks > own_block - config.local))
            _, topk = ops.topk(pooled.masked_fill(forced, torch.inf), min(config.top_k, len(blocks)))
            selected[rows, :, : topk.shape[2]] = topk.masked_fill(topk > own_block, -1)
    return selected


def unite_blocks(selected: Tensor, kv_heads: int) -> Tensor:
    """The union of each GQA group's blocks: [tokens, index heads, top_k] -> [tokens, kv heads, count]."""
    if selected.shape[1] == kv_heads:
        return selected
    blocks = selected.view(len(selected), kv_heads, -1).sort().values
    return blocks.masked_fill(blocks == F.pad(blocks[..., :-1], (1, 0), value=-1), -1)


@dispatch_by_device
def block_sparse_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, blocks: Tensor, block_size: int
) -> Tensor:
    """`paged_attention` within each KV head's `blocks`: [tokens, kv heads, count], distinct or -1."""

    def is_selected(rows: slice, key_positions: Tensor) -> Tensor:
        topk = blocks[rows].transpose(0, 1).long()
        # The extra last column takes the -1s.
        by_block = topk.new_zeros(*topk.shape[:2], len(key_positions) // block_size + 2, dtype=torch.bool)
        return by_block.scatter_(2, topk % by_block.shape[2], True)[..., key_positions // block_size]

    return masked_attention(queries, cache, batch, scale, is_selected)
