"""Keeps the replicas of a group on the same step, since each needs the others' experts."""

from collections.abc import Sequence
from typing import Any

import grpc
import torch
import torch.distributed as dist

from crossfeed.core.protocol.channels import INTERNAL_GRPC_OPTIONS, token_metadata
from crossfeed.core.scheduler.step_shape import DPMetadata, StepShape, shape_step
from crossfeed.proto.replica_pb2 import WakeRequest
from crossfeed.proto.replica_pb2_grpc import ReplicaServiceStub


class DPSync:
    """Before each step the replicas exchange votes, in numbered rounds.

    After a round in which none had work, all sleep outside any collective. Whoever gets work next
    calls the others to the following round.
    """

    def __init__(self, group: dist.ProcessGroup | None, buckets: Sequence[int]) -> None:
        """`group` is over gloo. It is None for a replica that steps alone."""
        self._group = group
        self._buckets = buckets
        self._peers: list[ReplicaServiceStub] = []
        self._calls: list[Any] = []  # gRPC cancels a call whose future is dropped
        self._rounds_done = 0
        self._called_to = 0
        self._asleep = True

    def connect(self, peer_addresses: Sequence[str]) -> None:
        channels = [grpc.insecure_channel(address, INTERNAL_GRPC_OPTIONS) for address in peer_addresses]
        self._peers = [ReplicaServiceStub(channel) for channel in channels]

    def call_to(self, round_number: int) -> None:
        self._called_to = max(self._called_to, round_number)

    def agree(self, vote: DPMetadata, unfinished: bool = False) -> StepShape | None:
        """The group's next step, if it has one. It stays awake while a step is `unfinished`, which all say alike."""
        if self._group is None:
            return shape_step([vote], self._buckets)
        if self._asleep and self._called_to <= self._rounds_done:
            if not vote.tokens:
                return None
            request = WakeRequest(round=self._rounds_done + 1)
            self._calls = [
                peer.Wake.future(request, wait_for_ready=True, metadata=token_metadata())
                for peer in self._peers
            ]
        shape = shape_step(self._exchange(self._group, vote), self._buckets)
        self._rounds_done += 1
        self._asleep = shape is None and not unfinished
        return shape

    @staticmethod
    def _exchange(group: dist.ProcessGroup, vote: DPMetadata) -> list[DPMetadata]:
        # An all-to-all is one hop, where gloo's all-gather goes round a ring.
        own = torch.tensor([vote] * group.size())
        votes = torch.empty_like(own)
        dist.all_to_all_single(votes, own, group=group)
        return [DPMetadata(*row) for row in votes.tolist()]
