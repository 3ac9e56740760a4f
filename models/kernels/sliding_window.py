"""DeepSeek V4's sliding-window attention and KV compressor.

A ring buffer is [slots, length, width], and holds the rows of earlier steps. A chunk may be longer than a ring,
so the kernels take this step's rows separately, and `push` adds them afterwards.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.batch import Batch, Span
from crossfeed.models.kernels import ops
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.kernels.mla_decode import LatentCache
from crossfeed.models.kernels.norm import torch_rms_norm
from crossfeed.models.kernels.paged_cache import write_entries
from crossfeed.models.kernels.partial_attention import attend, empty_partial, merge_attn_states, query_tiles
from crossfeed.models.kernels.rope import Rotary, rotate


class Compression(NamedTuple):
    ratio: int  # tokens per entry
    overlaps: bool  # an entry also pools the group before its own
    gate_bias: Tensor  # [ratio, row], float32, by position within the group
    weight: Tensor  # [width]
    eps: float
    rotary: Rotary


@dispatch_by_device
def push(rows: Tensor, ring: Tensor, batch: Batch) -> None:
    """Writes `rows`, [tokens, width], into their sequences' ring buffers."""
    for span in batch.spans():
        end = span.offset + span.length
        last = slice(max(span.offset, end - ring.shape[1]), end)
        ring[span.slot, batch.positions[last] % ring.shape[1]] = rows[last]


@dispatch_by_device
def sliding_window_attention(
    queries: Tensor,
    rows: Tensor,
    ring: Tensor,
    batch: Batch,
    scale: float,
    window: int,
    sinks: Tensor,
    latents: LatentCache | None,
) -> Tensor:
    """One softmax over the last `window` rows, a token's own included, and the compressed entries.

    queries and the result: [tokens, heads, width]; rows: [tokens, width], each both key and value
    sinks: [heads], float32: attention sinks, which are scores without a value
    """
    result = empty_partial(queries, queries.shape[2])
    for span in batch.spans():
        history = _with_history(rows, ring, span, window - 1).float()
        windows = history.unfold(0, window, 1).mT  # [span, window, width]
        for tile in query_tiles(span, window * max(queries.shape[1:])):
            keys = windows[tile.start - span.offset : tile.stop - span.offset]
            mask = torch.arange(1 - window, 1, device=rows.device) >= -batch.positions[tile, None, None]
            scores = ops.linear(queries[tile].float(), keys) * scale
            result.output[tile], result.lse[tile] = attend(scores, mask, keys)
    partials = [result, latents.attend(queries, batch, scale)] if latents else [result]
    return merge_attn_states(sinks, *partials)


@dispatch_by_device
def compress(rows: Tensor, ring: Tensor, cache: Tensor, batch: Batch, config: Compression) -> None:
    """Stores an entry for each group that a token completes: per channel, a softmax-weighted mean of the group.

    rows: [tokens, content | gate]. With overlap, each is [for the next entry | for this one].
    """
    ratio, width = config.ratio, len(config.weight)
    pooled_tokens = 2 * ratio if config.overlaps else ratio
    for span in batch.spans():
        groups = torch.arange(
            span.position // ratio, (span.position + span.length) // ratio, device=rows.device
        )
        if not len(groups):
            continue
        # [groups, pooled tokens]
        positions = (groups[:, None] + 1) * ratio + torch.arange(-pooled_tokens, 0, device=rows.device)
        history = _with_history(rows, ring, span, pooled_tokens - 1).float()
        content, gate = history[positions - span.position + pooled_tokens - 1].chunk(2, dim=-1)
        gate = (gate + config.gate_bias[positions % ratio]).masked_fill(positions[..., None] < 0, -torch.inf)
        if config.overlaps:
            content, gate = (
                torch.cat([x[:, :ratio, :width], x[:, ratio:, width:]], dim=1) for x in (content, gate)
            )
        pooled = ops.sum(ops.softmax(gate, 1) * content, 1, keepdim=True)
        entries = torch_rms_norm(pooled, config.weight, config.eps)
        rotate(entries[..., -config.rotary.channels :], config.rotary, (groups * ratio).int())
        write_entries(entries, cache, batch, torch.full_like(groups, span.slot), groups)


def _with_history(rows: Tensor, ring: Tensor, span: Span, count: int) -> Tensor:
    """The span's rows, after the `count` before them. Rows before the sequence's start are zero."""
    positions = torch.arange(span.position - count, span.position, device=rows.device)
    earlier = ring[span.slot, positions % ring.shape[1]].masked_fill(positions[:, None] < 0, 0)
    return torch.cat([earlier, rows[span.offset : span.offset + span.length]])
