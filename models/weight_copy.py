"""Copies weights from a checkpoint's mapped files to a rank's device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossfeed.models.split import Size, Split

_PIECE_BYTES = 2**25  # bounds the pinned memory, which torch keeps for reuse


def copy_shard(stored: Tensor, shape: Sequence[Size], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns this rank's shard of `stored`, as a copy, so that no file stays mapped."""
    held = [len(size) if isinstance(size, Split) else size for size in shape]
    tensor = torch.empty(held, dtype=dtype, device=device)
    if tensor.is_meta:
        return tensor
    for dim, size in enumerate(shape):
        if isinstance(size, Split):
            stored = size.take(stored, dim)
    return copy_weight(tensor, stored)


def to_device(stored: Tensor, device: torch.device) -> Tensor:
    """Like `Tensor.to`, but through pinned memory."""
    if device.type == "cpu" or not stored.is_cpu:
        return stored.to(device)
    return copy_shard(stored, stored.shape, stored.dtype, device)


def copy_weight(target: Tensor, stored: Tensor) -> Tensor:
    """Copies a weight from a mapped file into a contiguous `target`.

    The GPU driver would read the file on one thread. All the rank's threads copy a piece into pinned memory,
    overlapped with the previous piece's host-to-device copy.
    """
    if target.is_cpu or not stored.is_cpu or not target.dim() or not target.numel():
        return target.copy_(stored)
    rows = max(1, _PIECE_BYTES // target[0].nbytes)
    for rows_of_target, piece in zip(torch.split(target, rows), torch.split(stored, rows), strict=True):
        pinned = torch.empty(piece.shape, dtype=target.dtype, pin_memory=True)
        rows_of_target.copy_(pinned.copy_(piece), non_blocking=True)
    return target
