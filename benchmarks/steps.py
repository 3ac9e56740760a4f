"""Builds and runs batches for a model, with no scheduler."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from crossfeed.core.kv_cache.state_layout import StateLayout, choose_page_size
from crossfeed.models.batch import Batch, Span
from crossfeed.models.kernels.paged_cache import E4M3, SCALE_BYTES, is_packed
from crossfeed.models.model import LoadedModel
from crossfeed.models.state_pool import StatePool


class Steps:
    """A KV cache for `sequences` of `context` tokens each, on scattered pages."""

    def __init__(self, model: LoadedModel, device: torch.device, sequences: int, context: int) -> None:
        self.model, self.device = model, device
        layout = StateLayout(model.states, choose_page_size(model.states, None))
        self.pool = StatePool(layout, sequences * -(-context // layout.page_size), device, rings=sequences)
        self._indices = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        self._page_table = self._indices(torch.randperm(self.pool.pages).tolist()).view(sequences, -1)

    def batch(self, sequences: Sequence[tuple[int, int]], token_ids: Sequence[int] | None = None) -> Batch:
        """sequences: each one's (position, length), decodes first. Tokens default to random ones."""
        spans, rows = [], []
        for slot, (position, length) in enumerate(sequences):
            spans.append(Span(len(rows), length, slot, position))
            rows += [(at, slot) for at in range(position, position + length)]
        chunks = tuple(span for span in spans if span.length > 1)
        positions, slots = map(self._indices, zip(*rows, strict=True))
        return Batch(
            self._indices(token_ids or torch.randint(self.model.vocab_size, (len(rows),)).tolist()),
            positions,
            slots,
            decodes=len(spans) - len(chunks),
            chunks=chunks,
            chunk_table=self._indices(chunks).view(-1, 4),
            page_table=self._page_table,
            state=self.pool.views,
            num_tokens_across_dp=(len(rows),),
        )

    @torch.inference_mode()
    def logits(self, batch: Batch, rows: slice = slice(None)) -> Tensor:
        return self.model.logits(self.model.forward(batch)[rows])


def fill_randomly(pool: StatePool) -> None:
    """Fills every state with finite values."""
    for view in pool.views.values():
        for pages in view.split(4096):
            values = torch.randn(pages.shape, device=view.device)
            if is_packed(view):  # the bytes of small E4M3 values are small as bfloat16 too
                pages.copy_(values.clamp(-1.75, 1.75).to(E4M3).view(torch.uint8))
                pages[..., -SCALE_BYTES:] = torch.ones(SCALE_BYTES // 4, device=view.device).view(torch.uint8)
            else:
                pages.copy_(values)
