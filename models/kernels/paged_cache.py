"""Reads and writes the paged KV cache: [pages, heads, entries in a page, width].

An FP8 cache has no scales here: a value is cast as it is, and saturates.
"""

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.dispatch import triton_on_gpu


@triton_on_gpu
def store(entries: Tensor, cache: Tensor, batch: Batch) -> None:
    """Writes one entry for each token, [tokens, width], into a cache that all heads share."""
    write_entries(entries[:, None], cache, batch, batch.slots, batch.positions)


def write_entries(entries: Tensor, cache: Tensor, batch: Batch, slots: Tensor, indices: Tensor) -> None:
    """entries: [count, heads, width]; slots and indices: [count]"""
    page_size, limits = cache.shape[2], torch.finfo(cache.dtype)
    if limits.bits == 8:
        entries = entries.clamp(limits.min, limits.max)
    cache[batch.page_table[slots, indices // page_size], :, indices % page_size] = entries.to(cache.dtype)


def read_entries(cache: Tensor, batch: Batch, slot: int, stop: int, start: int = 0) -> Tensor:
    """Gathers consecutive entries of one sequence: [heads, stop - start, width]."""
    page_size = cache.shape[2]
    pages = batch.page_table[slot, start // page_size : max(1, -(-stop // page_size))].tolist()
    return torch.cat([cache[page] for page in pages], dim=1)[:, start % page_size :][:, : stop - start]
