"""MLA prefill (MHA-style) and the MLA cache write. A cache entry is [latent | RoPE key]."""

import torch
from torch import Tensor

from crossfeed.models.batch import Batch, Span
from crossfeed.models.kernels.dispatch import dispatch_by_device
from crossfeed.models.kernels.norm import torch_rms_norm
from crossfeed.models.kernels.paged_cache import read_entries, rope_dim_of, unpack, write_entries
from crossfeed.models.kernels.partial_attention import attend, query_tiles
from crossfeed.models.kernels.rope import Rotary, rotate

_EXPANDED_AT_ONCE = 1024  # tokens of context


@dispatch_by_device
def store_mla_kv(
    queries: Tensor, kv: Tensor, norm_w: Tensor, eps: float, rotary: Rotary, cache: Tensor, batch: Batch
) -> None:
    """Applies RoPE to the queries in place. Normalises the latent, applies RoPE to the key, and stores both.

    queries: [tokens, heads, nope | rope]; kv: [tokens, latent | rope]; both may be strided views
    """
    entries = torch.cat([torch_rms_norm(kv[:, : len(norm_w)], norm_w, eps), kv[:, len(norm_w) :]], dim=-1)
    rotate(queries[..., -rotary.channels :], rotary, batch.positions)
    rotate(entries[:, None, len(norm_w) :], rotary, batch.positions)
    write_entries(entries[:, None], cache, batch, batch.slots, batch.positions)


@dispatch_by_device
def mla_prefill_attention(queries: Tensor, w_kv: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    """Causal attention for the prefill chunks, with the latents up-projected to each head's keys and values.

    queries: [all tokens, heads, nope | rope]; w_kv: [heads, nope key | value, latent]
    Returns [tokens of the chunks, heads, value].
    """
    return torch.cat([_attend_span(queries, w_kv, cache, batch, scale, span) for span in batch.chunk_spans()])


def _attend_span(
    queries: Tensor, w_kv: Tensor, cache: Tensor, batch: Batch, scale: float, span: Span
) -> Tensor:
    """Up-projects the context a segment at a time, and merges the segments' outputs by their LSEs."""
    heads, kv_lora_rank = len(w_kv), w_kv.shape[2]
    rope_dim = rope_dim_of(cache, kv_lora_rank)
    nope_dim = queries.shape[2] - rope_dim
    output = torch.zeros(heads, span.length, w_kv.shape[1] - nope_dim, device=queries.device)
    lse = torch.full((heads, span.length), -torch.inf, device=queries.device)
    context = batch.context(span)
    for start in range(0, context, _EXPANDED_AT_ONCE):
        stored = read_entries(cache, batch, span.slot, min(context, start + _EXPANDED_AT_ONCE), start)
        entries = unpack(stored, kv_lora_rank + rope_dim).to(w_kv.dtype)
        expanded = entries[0, :, :kv_lora_rank] @ w_kv.transpose(1, 2)  # [heads, segment, nope key | value]
        keys = torch.cat(
            [expanded[..., :nope_dim], entries[..., kv_lora_rank:].expand(heads, -1, -1)], dim=-1
        ).float()
        key_positions = torch.arange(start, start + keys.shape[1], device=queries.device)
        for rows in query_tiles(span, heads * keys.shape[1]):
            scores = queries[rows].transpose(0, 1).float() @ keys.transpose(1, 2) * scale
            partial = attend(scores, key_positions <= batch.positions[rows, None], expanded[..., nope_dim:])
            local = slice(rows.start - span.offset, rows.stop - span.offset)
            merged_lse = lse[:, local].logaddexp(partial.lse)
            output[:, local] = output[:, local].lerp(
                partial.output, (partial.lse - merged_lse).exp()[..., None]
            )
            lse[:, local] = merged_lse
    return output.transpose(0, 1).to(queries.dtype)
