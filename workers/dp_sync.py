"""DP synchronisation: keeps a group's DP ranks in lockstep, since each needs the others' experts."""

from collections.abc import Sequence
from typing import Any

import grpc
import torch
import torch.distributed as dist

from crossfeed.core.protocol.channels import INTERNAL_GRPC_OPTIONS, token_metadata
from crossfeed.core.scheduler.step_shape import DPMetadata, StepShape, shape_step
from crossfeed.models.parallel.peer_wait import PEER_WAIT
from crossfeed.proto.replica_pb2 import WakeRequest
from crossfeed.proto.replica_pb2_grpc import ReplicaServiceStub


class DPSync:
    """Exchanges `DPMetadata` among the DP ranks before each step, in numbered rounds.

    After a round in which all were idle, they sleep outside any collective. The first to get a request wakes the
    others for the next round, over gRPC.
    """

    def __init__(self, group: dist.ProcessGroup | None, buckets: Sequence[int]) -> None:
        """`group` is over gloo. It is None for a replica that steps alone."""
        self._group = group
        self._buckets = buckets
        self._peers: list[ReplicaServiceStub] = []
        self._calls: list[Any] = []  # gRPC cancels a call whose future is dropped
        self._rounds_done = 0
        self._wake_round = 0
        self._asleep = True

    def connect(self, peer_addresses: Sequence[str]) -> None:
        channels = [grpc.insecure_channel(address, INTERNAL_GRPC_OPTIONS) for address in peer_addresses]
        self._peers = [ReplicaServiceStub(channel) for channel in channels]

    def call_to(self, round_number: int) -> None:
        """Notes that a peer is waiting in `round_number`."""
        self._wake_round = max(self._wake_round, round_number)

    def agree(self, metadata: DPMetadata, unfinished: bool = False) -> StepShape | None:
        """Returns the group's next step shape, or None if all are idle.

        The group stays awake while a step is `unfinished`, on which all DP ranks must agree.
        """
        if self._group is None:
            return shape_step([metadata], self._buckets)
        if self._asleep and self._wake_round <= self._rounds_done:
            if not metadata.tokens:
                return None
            request = WakeRequest(round=self._rounds_done + 1)
            self._calls = [
                peer.Wake.future(request, wait_for_ready=True, metadata=token_metadata())
                for peer in self._peers
            ]
        shape = shape_step(self._exchange(self._group, metadata), self._buckets)
        self._rounds_done += 1
        self._asleep = shape is None and not unfinished
        return shape

    @staticmethod
    def _exchange(group: dist.ProcessGroup, metadata: DPMetadata) -> list[DPMetadata]:
        # An all-to-all is one hop, where gloo's all-gather goes round a ring.
        own = torch.tensor([metadata] * group.size())
        gathered = torch.empty_like(own)
        with PEER_WAIT:
            dist.all_to_all_single(gathered, own, group=group)
        return [DPMetadata(*row) for row in gathered.tolist()]
