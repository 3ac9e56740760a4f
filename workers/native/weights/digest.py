"""A digest of a buffer, computed on its device, so that weights need not cross to the host to be checked."""

import functools
import hashlib

import torch
import torch.nn.functional as F
from torch import Tensor

from crossfeed.workers.native.weights.pickling import as_bytes

_BLOCK_WORDS = 2**12
_BLOCK_BYTES = 8 * _BLOCK_WORDS
_GPU_PIECE_BYTES, _CPU_PIECE_BYTES = 2**25, 2**20  # bound the temporaries: few launches, or within the cache


def buffer_digest(buffer: Tensor) -> bytes:
    """SHA-256 over a 64-bit checksum of each block, in which every word has its own odd factor.

    A change to any one word changes its block's sum. It detects accidents, not forgery.
    """
    if buffer.is_mkldnn:  # its values too, since another CPU may read the same bytes in another layout
        return buffer_digest(as_bytes(buffer)) + buffer_digest(buffer.to_dense().flatten().view(torch.uint8))
    factors, sums = _factors(buffer.device), []
    for piece in torch.split(buffer, _CPU_PIECE_BYTES if buffer.is_cpu else _GPU_PIECE_BYTES):
        padding = -len(piece) % _BLOCK_BYTES
        words = (F.pad(piece, (0, padding)) if padding else piece).view(torch.int64).view(-1, _BLOCK_WORDS)
        # Folding the high half down keeps two flipped top bits from cancelling out.
        mixed = (words >> 32).bitwise_and_(2**32 - 1).bitwise_xor_(words)
        sums.append(mixed.mul_(factors).sum(1))
    return hashlib.sha256(torch.cat(sums).cpu().numpy().tobytes()).digest()


@functools.cache
def _factors(device: torch.device) -> Tensor:
    random_bytes = bytearray(hashlib.shake_256(b"crossfeed").digest(_BLOCK_BYTES))
    return (torch.frombuffer(random_bytes, dtype=torch.int64) | 1).to(device)
