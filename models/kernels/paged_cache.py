"""Reads and writes the paged KV cache: [pages, heads, entries in a page, width].

A cache has the model's dtype, or is FP8. Then its dtype is uint8, and an entry is packed as

    E4M3 values | bfloat16 RoPE channels (MLA only) | float32 scales | padding

The scales are powers of two, and each applies to an equal group of the E4M3 values. A GQA entry has two groups,
the key and the value. Other entries have one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.act_quant import compute_scales
from crossfeed.models.kernels.dispatch import dispatch_by_device

E4M3 = torch.float8_e4m3fn  # on every device, so that a cache means the same on all
SCALE_BYTES = 16  # with the padding, which aligns entries for 16-byte loads


@dispatch_by_device
def store(entries: Tensor, cache: Tensor, batch: Batch) -> None:
    """Writes one entry for each token, [tokens, width], into a cache that all heads share."""
    write_entries(entries[:, None], cache, batch, batch.slots, batch.positions)


def write_entries(
    entries: Tensor, cache: Tensor, batch: Batch, slots: Tensor, indices: Tensor, groups: int = 1
) -> None:
    """entries: [count, heads, width]; slots and indices: [count]"""
    if is_packed(cache):
        entries = pack(entries, cache.shape[3] - packed_width(entries.shape[2]), groups)
    page_size = cache.shape[2]
    cache[batch.page_table[slots, indices // page_size], :, indices % page_size] = entries.to(cache.dtype)


def read_entries(cache: Tensor, batch: Batch, slot: int, stop: int, start: int = 0) -> Tensor:
    """Gathers consecutive entries of one sequence, as stored: [heads, stop - start, width]."""
    page_size = cache.shape[2]
    pages = batch.page_table[slot, start // page_size : max(1, -(-stop // page_size))].tolist()
    return torch.cat([cache[page] for page in pages], dim=1)[:, start % page_size :][:, : stop - start]


def is_packed(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8


def packed_width(width: int, rope_dim: int = 0) -> int:
    """The bytes of a packed entry of `width` channels, of which the last `rope_dim` take two."""
    return width + rope_dim + SCALE_BYTES


def rope_dim_of(cache: Tensor, kv_lora_rank: int) -> int:
    """The channels that follow the latent in an MLA cache's entries."""
    return (
        (cache.shape[3] - packed_width(kv_lora_rank)) // 2
        if is_packed(cache)
        else cache.shape[3] - kv_lora_rank
    )


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes [..., width] to E4M3 values and power-of-two scales, [..., 1]."""
    scales = compute_scales(x.float().abs().amax(-1, keepdim=True), E4M3, pow2_scales=True)
    return (x.float() / scales).to(E4M3), scales


def pack(entries: Tensor, rope_dim: int = 0, groups: int = 1) -> Tensor:
    """[..., width] -> [..., packed width], uint8"""
    quantized, rope = entries.tensor_split([entries.shape[-1] - rope_dim], dim=-1)
    values, scales = (x.flatten(-2) for x in quantize_rows(torch.unflatten(quantized, -1, (groups, -1))))
    parts = (values, rope.bfloat16(), scales) if rope_dim else (values, scales)
    packed = torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=-1)
    return F.pad(packed, (0, SCALE_BYTES - groups * scales.itemsize))


def unpack(stored: Tensor, width: int, groups: int = 1) -> Tensor:
    """Dequantizes packed entries to [..., width], float32. Other entries are returned as they are."""
    if not is_packed(stored):
        return stored
    rope_dim = stored.shape[-1] - packed_width(width)

    def read(start: int, count: int, dtype: torch.dtype) -> Tensor:
        part = stored[..., start : start + count * dtype.itemsize]
        return part.flatten().clone().view(dtype).view(*part.shape[:-1], count).float()

    scales = read(width + rope_dim, groups, torch.float32).repeat_interleave(
        (width - rope_dim) // groups, dim=-1
    )
    values = read(0, width - rope_dim, E4M3) * scales
    return (
        torch.cat([values, read(width - rope_dim, rope_dim, torch.bfloat16)], dim=-1) if rope_dim else values
    )


def read_kv(cache: Tensor, batch: Batch, slot: int, stop: int, head_size: int) -> Tensor:
    """A sequence's first entries in a GQA cache, dequantized: [kv heads, stop, key | value]."""
    return unpack(read_entries(cache, batch, slot, stop), 2 * head_size, groups=2)
