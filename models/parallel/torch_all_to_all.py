"""The all-to-all that runs everywhere: torch.distributed, over gloo or NCCL."""

import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.models.parallel.all_to_all import Routed


class TorchAllToAll:
    """Every rank is sent every token, and skips those that chose none of its experts.

    Sending only the rows that a rank needs would make the sizes depend on the routing, which costs a
    second exchange and a wait for the device in every layer. Here they depend only on the token counts
    that the group agreed before the step.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank = group.rank()
        self.ranks = group.size()

    def dispatch(
        self, tokens: Routed, local_experts: range, group_tokens: tuple[int, ...]
    ) -> tuple[Routed, tuple[int, ...]]:
        # One call carries all three tensors: on gloo, calls cost far more than bytes.
        packed = torch.cat([part.contiguous().view(torch.uint8) for part in tokens], dim=1)
        received = self._exchange(
            packed.repeat(self.ranks, 1), [len(packed)] * self.ranks, list(group_tokens)
        )
        pieces = torch.split(received, [part.shape[1] * part.itemsize for part in tokens], dim=1)
        hidden, expert_ids, weights = (
            piece.clone(memory_format=torch.contiguous_format).view(part.dtype)
            for piece, part in zip(pieces, tokens, strict=True)
        )
        is_local = (expert_ids >= local_experts.start) & (expert_ids < local_experts.stop)
        return Routed(
            hidden, torch.where(is_local, expert_ids - local_experts.start, -1), weights
        ), group_tokens

    def combine(self, outputs: Tensor, handle: tuple[int, ...]) -> Tensor:
        own = handle[self.rank]
        partial_sums = self._exchange(outputs, list(handle), [own] * self.ranks)
        return partial_sums.view(self.ranks, own, outputs.shape[1]).sum(0)

    def _exchange(self, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        received = rows.new_empty(sum(receive), rows.shape[1])
        dist.all_to_all_single(received, rows, receive, send, group=self._group)
        return received
