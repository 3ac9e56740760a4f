"""Reads whole buffers of another rank over NIXL, apart from the KV transfers."""

import queue
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from crossfeed.core.kv_cache.transfer_plan import ByteRange
from crossfeed.models.platform import Platform
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.transfer.agent import Agent
from crossfeed.workers.transfer.reader import RangeRead, Reader
from crossfeed.workers.transfer.reads import ReadResult

_PIECE_BYTES = 128 * 2**20  # each piece that ends renews the timeout


def read_buffers(
    platform: Platform,
    pairs: Iterable[tuple[Source, Tensor]],
    seconds: float,
    on_bytes: Callable[[int], None],
) -> None:
    """Fills each flat uint8 tensor from its source. Raises OSError if a read fails, or stalls for `seconds`.

    The tensors must then be dropped: a read cannot be cancelled, and keeps its target until it ends.
    """
    reader = Reader(Agent(platform))
    ended: queue.Queue[ReadResult] = queue.Queue()
    try:
        for source, target in pairs:
            for index, piece in enumerate(torch.split(target, _PIECE_BYTES)):
                ranges = [ByteRange(source=index * _PIECE_BYTES, target=0, length=len(piece))]
                reader.submit(RangeRead(source, ranges, piece, ended.put))
                if (result := ended.get(timeout=seconds)).error:
                    raise ConnectionError(f"a read over NIXL failed: {result.error}")
                on_bytes(result.byte_count)
    except queue.Empty:
        raise TimeoutError(f"a read over NIXL made no progress for {seconds:g} s") from None
    finally:
        reader.disconnect()
