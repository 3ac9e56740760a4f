"""Multi-head latent attention's cache write, and its form for prompts. A cache entry is [latent | rotary key]."""

import torch
from torch import Tensor

from crossfeed.models.batch import Batch, Span
from crossfeed.models.kernels.dispatch import triton_on_gpu
from crossfeed.models.kernels.norm import normalise
from crossfeed.models.kernels.paged_cache import read_entries, store
from crossfeed.models.kernels.partial_attention import attend, query_tiles
from crossfeed.models.kernels.rope import Rotary, rotate

_EXPANDED_AT_ONCE = 1024  # tokens of context


@triton_on_gpu
def store_mla_kv(
    queries: Tensor, compressed: Tensor, gain: Tensor, eps: float, rotary: Rotary, cache: Tensor, batch: Batch
) -> None:
    """Rotates the queries' last channels in place. Normalises the latent, rotates the key, and stores both.

    queries: [tokens, heads, plain | rotary]; compressed: [tokens, latent | rotary]; both may be strided views
    """
    entries = torch.cat(
        [normalise(compressed[:, : len(gain)], gain, eps), compressed[:, len(gain) :]], dim=-1
    )
    rotate(queries[..., -rotary.channels :], rotary, batch.positions)
    rotate(entries[:, None, len(gain) :], rotary, batch.positions)
    store(entries, cache, batch)


@triton_on_gpu
def mla_prefill_attention(queries: Tensor, up: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    """Causal attention for the batch's chunks, with the latents expanded into each head's keys and values.

    queries: [all tokens, heads, plain | rotary]; up: [heads, plain key | value, latent]
    Returns [tokens of the chunks, heads, value].
    """
    return torch.cat([_attend_span(queries, up, cache, batch, scale, span) for span in batch.chunks])


def _attend_span(
    queries: Tensor, up: Tensor, cache: Tensor, batch: Batch, scale: float, span: Span
) -> Tensor:
    """The context is expanded a piece at a time, and the pieces' results are merged."""
    heads, latent = len(up), up.shape[2]
    plain = queries.shape[2] - (cache.shape[3] - latent)
    output = torch.zeros(heads, span.length, up.shape[1] - plain, device=queries.device)
    log_mass = torch.full((heads, span.length), -torch.inf, device=queries.device)
    context = batch.context(span)
    for start in range(0, context, _EXPANDED_AT_ONCE):
        entries = read_entries(cache, batch, span.slot, min(context, start + _EXPANDED_AT_ONCE), start).to(
            up.dtype
        )
        expanded = entries[0, :, :latent] @ up.transpose(1, 2)  # [heads, piece, plain key | value]
        keys = torch.cat([expanded[..., :plain], entries[..., latent:].expand(heads, -1, -1)], dim=-1).float()
        key_positions = torch.arange(start, start + keys.shape[1], device=queries.device)
        for rows in query_tiles(span, heads * keys.shape[1]):
            scores = queries[rows].transpose(0, 1).float() @ keys.transpose(1, 2) * scale
            piece = attend(scores, key_positions <= batch.positions[rows, None], expanded[..., plain:])
            own = slice(rows.start - span.offset, rows.stop - span.offset)
            total = log_mass[:, own].logaddexp(piece.log_mass)
            output[:, own] = output[:, own].lerp(piece.output, (piece.log_mass - total).exp()[..., None])
            log_mass[:, own] = total
    return output.transpose(0, 1).to(queries.dtype)
