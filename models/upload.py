"""Brings weights from a mapped file to their device."""

import torch
from torch import Tensor

_PIECE_BYTES = 2**25  # bounds the pinned memory, which torch keeps for reuse


def fill(target: Tensor, stored: Tensor) -> Tensor:
    """As `target.copy_(stored)`, for a contiguous target.

    A GPU's driver would read the file on one thread. Into pinned memory, all the rank's threads do, while
    the piece before is on its way.
    """
    if target.is_cpu or not stored.is_cpu or not target.dim() or not target.numel():
        return target.copy_(stored)
    rows = max(1, _PIECE_BYTES // target[0].nbytes)
    for place, piece in zip(torch.split(target, rows), torch.split(stored, rows), strict=True):
        pinned = torch.empty(place.shape, dtype=place.dtype, pin_memory=True)
        place.copy_(pinned.copy_(piece), non_blocking=True)
    return target
