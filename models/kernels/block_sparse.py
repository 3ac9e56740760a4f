"""Block-sparse attention: choosing blocks of the context, and attending within them."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.dispatch import triton_on_gpu
from crossfeed.models.kernels.paged_cache import read_entries
from crossfeed.models.kernels.partial_attention import attend, query_tiles


class BlockSparseConfig(NamedTuple):
    size: int  # tokens; blocks are aligned to the start of the sequence
    top_k: int  # which counts the next two
    initial: int  # the first blocks are always chosen
    local: int  # and so are the latest, from the token's own backwards
    pooling: Literal["max", "lse"]  # of a block's visible scores


@triton_on_gpu
def select_blocks(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, rule: BlockSparseConfig
) -> Tensor:
    """Each index head's best blocks, in any order, padded with -1.

    queries: [tokens, index heads, width]; cache: [pages, 1, page_size, key | anything]
    Returns [tokens, index heads, top_k], int32.
    """
    tokens, heads, width = queries.shape
    selected = torch.full((tokens, heads, rule.top_k), -1, dtype=torch.int32, device=queries.device)
    for span in batch.spans():
        keys = read_entries(cache, batch, span.slot, span.position + span.length)[0, :, :width].float()
        keys = F.pad(keys, (0, 0, 0, -len(keys) % rule.size))
        key_positions = torch.arange(len(keys), device=keys.device)
        blocks = key_positions[: len(keys) // rule.size]
        for rows in query_tiles(span, heads * len(keys)):
            positions = batch.positions[rows, None, None]
            scores = (queries[rows].float() @ keys.T * scale).masked_fill(
                key_positions > positions, -torch.inf
            )
            scores = scores.view(*scores.shape[:2], -1, rule.size)
            pooled = scores.amax(-1) if rule.pooling == "max" else scores.logsumexp(-1)
            own = positions // rule.size
            forced = (blocks <= own) & ((blocks < rule.initial) | (blocks > own - rule.local))
            best = pooled.masked_fill(forced, torch.inf).topk(min(rule.top_k, len(blocks))).indices
            selected[rows, :, : best.shape[2]] = best.masked_fill(best > own, -1)
    return selected


def unite_blocks(selected: Tensor, kv_heads: int) -> Tensor:
    """[tokens, index heads, top_k] -> [tokens, kv heads, count]: each block that any of a group's heads chose, once."""
    if selected.shape[1] == kv_heads:
        return selected
    blocks = selected.view(len(selected), kv_heads, -1).sort().values
    return blocks.masked_fill(blocks == F.pad(blocks[..., :-1], (1, 0), value=-1), -1)


@triton_on_gpu
def block_sparse_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, blocks: Tensor, block_size: int
) -> Tensor:
    """As `paged_attention`, within each KV head's `blocks`: [tokens, kv heads, count], distinct or -1."""
    (tokens, heads, size), kv_heads = queries.shape, cache.shape[1]
    grouped = queries.reshape(tokens, kv_heads, heads // kv_heads, size).transpose(0, 1)
    output = queries.new_empty(grouped.shape)  # [kv heads, tokens, group, size]
    for span in batch.spans():
        keys, values = (
            read_entries(cache, batch, span.slot, span.position + span.length).float().chunk(2, dim=-1)
        )
        key_positions = torch.arange(keys.shape[1], device=keys.device)
        for rows in query_tiles(span, heads * keys.shape[1]):
            chosen = blocks[rows].transpose(0, 1).long()
            # The extra last column takes the -1s.
            is_chosen = chosen.new_zeros(*chosen.shape[:2], keys.shape[1] // block_size + 2, dtype=torch.bool)
            is_chosen.scatter_(2, chosen % is_chosen.shape[2], True)
            visible = is_chosen[..., key_positions // block_size] & (
                key_positions <= batch.positions[rows, None]
            )
            scores = grouped[:, rows].flatten(1, 2).float() @ keys.transpose(1, 2) * scale
            attended = attend(scores, visible.repeat_interleave(heads // kv_heads, dim=1), values)
            output[:, rows] = attended.output.view(kv_heads, -1, heads // kv_heads, size)
    return output.transpose(0, 1).reshape(queries.shape)
