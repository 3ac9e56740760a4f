"""Moves a flat model from a serving rank to a new one: the buffers over NIXL, and the rest through the controller."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.kernels.cpu.gemm import reorder_for_onednn
from crossfeed.models.platform import Platform
from crossfeed.proto.handoff_pb2 import Source
from crossfeed.workers.native.weights.digest import buffer_digest
from crossfeed.workers.native.weights.flat_model import FlatModel
from crossfeed.workers.native.weights.pickling import as_bytes
from crossfeed.workers.transfer.agent import Agent
from crossfeed.workers.transfer.bulk_read import read_buffers


class OfferedBuffer(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_onednn: bool
    byte_count: int
    source: bytes = b""  # a `Source` without the agent's metadata. Empty if there is nothing to read
    digest: bytes = b""


class OfferedModel(NamedTuple):
    flat: FlatModel  # without its buffers
    buffers: list[OfferedBuffer]
    agent_metadata: bytes


class Lender:
    """Exposes a model's buffers. Peers read them one-sidedly, so the rank's steps go on."""

    def __init__(self, flat: FlatModel, platform: Platform) -> None:
        self._flat = flat
        self._memories = {index: as_bytes(buffer) for index, buffer in flat.weights.items()}
        self._agent = Agent(platform, *self._memories.values())

    def offer(self) -> OfferedModel:
        """Reads every weight once, for the digests."""
        buffers, metadata = [], b""
        for index, buffer in enumerate(self._flat.buffers):
            offered = OfferedBuffer(
                buffer.device, buffer.dtype, tuple(buffer.shape), buffer.is_mkldnn, len(as_bytes(buffer))
            )
            if index in self._memories:
                source = self._agent.describe(self._memories[index])
                metadata, source.agent_metadata = source.agent_metadata, b""
                offered = offered._replace(source=source.SerializeToString(), digest=buffer_digest(buffer))
            buffers.append(offered)
        return OfferedModel(replace(self._flat, buffers=[]), buffers, metadata)


def pull_model(
    offer: OfferedModel, platform: Platform, seconds: float, on_bytes: Callable[[int], None]
) -> FlatModel:
    """Raises OSError if a read fails, stalls for `seconds`, or brings other bytes than the lender's digests say."""
    buffers = [_allocate(offered) for offered in offer.buffers]
    to_read = [
        (offered, buffer) for offered, buffer in zip(offer.buffers, buffers, strict=True) if offered.source
    ]

    def pairs() -> Iterator[tuple[Source, Tensor]]:
        for offered, buffer in to_read:
            source = Source.FromString(offered.source)
            source.agent_metadata = offer.agent_metadata
            yield source, as_bytes(buffer)

    platform.attach_thread()  # no queued kernel may still use that memory
    read_buffers(platform, pairs(), seconds, on_bytes)
    if wrong := sum(buffer_digest(buffer) != offered.digest for offered, buffer in to_read):
        raise OSError(f"{wrong} of {len(to_read)} tensors do not match their digests")
    return replace(offer.flat, buffers=buffers)


def _allocate(offered: OfferedBuffer) -> Tensor:
    buffer = torch.empty(offered.shape, dtype=offered.dtype, device=offered.device)
    if offered.is_onednn:
        buffer = reorder_for_onednn(buffer)
    if len(as_bytes(buffer)) != offered.byte_count:
        raise OSError("oneDNN packs matrices differently on the lender's CPU")
    return buffer
