"""Reading and writing paged state. A cache is [pages, heads, entries in a page, width].

It may be in FP8, which has no scales here: a value is rounded as it is, and saturates.
"""

import torch
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.dispatch import triton_on_gpu


@triton_on_gpu
def store(entries: Tensor, cache: Tensor, batch: Batch) -> None:
    """entries: [tokens, width], one for each token, of a state that all heads share."""
    write_entries(entries[:, None], cache, batch, batch.slots, batch.positions)


def write_entries(entries: Tensor, cache: Tensor, batch: Batch, slots: Tensor, indices: Tensor) -> None:
    """entries: [count, heads, width]; slots and indices: [count]"""
    per_page, limits = cache.shape[2], torch.finfo(cache.dtype)
    if limits.bits == 8:
        entries = entries.clamp(limits.min, limits.max)
    cache[batch.page_table[slots, indices // per_page], :, indices % per_page] = entries.to(cache.dtype)


def read_entries(cache: Tensor, batch: Batch, slot: int, stop: int, start: int = 0) -> Tensor:
    """[heads, stop - start, width]: consecutive entries of one sequence."""
    per_page = cache.shape[2]
    pages = batch.page_table[slot, start // per_page : max(1, -(-stop // per_page))].tolist()
    return torch.cat([cache[page] for page in pages], dim=1)[:, start % per_page :][:, : stop - start]
