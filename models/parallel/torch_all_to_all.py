"""The all-to-all backend that runs everywhere: torch.distributed, over gloo or NCCL."""

import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.models.kernels.act_quant import from_fp8, to_fp8
from crossfeed.models.parallel.all_to_all import Arrival, RoutedTokens, Wait, local_ids
from crossfeed.models.platform import fp8_dtype


class TorchAllToAll:
    """Every rank is sent every token, and skips those that chose none of its experts.

    Sending only the rows that a rank needs would make the sizes depend on the routing, which costs a
    second exchange and a wait for the device in every layer. Here they depend only on the token counts
    from the DP sync before the step.
    """

    def __init__(self, group: dist.ProcessGroup, fp8: bool = False) -> None:
        self._group = group
        self._fp8 = fp8
        self.rank = group.rank()
        self.ranks = group.size()

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        hidden = tokens.hidden
        payload = to_fp8(hidden, fp8_dtype(hidden.device)) if self._fp8 else (hidden,)
        parts = (tokens.expert_ids, tokens.weights, *payload)
        # One call carries all the tensors: on gloo, calls cost far more than bytes.
        packed = torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=1)
        received = self._exchange(
            packed.repeat(self.ranks, 1), [len(packed)] * self.ranks, list(tokens_per_rank)
        )

        handle = tokens_per_rank, tokens.expert_ids // slots

        def arrive() -> Arrival:
            pieces = torch.split(received(), [part.shape[1] * part.itemsize for part in parts], dim=1)
            expert_ids, weights, rows, *scales = (
                piece.clone(memory_format=torch.contiguous_format).view(part.dtype)
                for piece, part in zip(pieces, parts, strict=True)
            )
            rows = from_fp8(rows, scales[0], hidden.dtype) if scales else rows
            return RoutedTokens(rows, local_ids(expert_ids, self.rank, slots), weights), handle

        return arrive

    def combine(self, outputs: Tensor, handle: tuple[tuple[int, ...], Tensor]) -> Wait[Tensor]:
        tokens_per_rank, expert_ranks = handle
        own, width = tokens_per_rank[self.rank], outputs.shape[1]
        partial_sums = self._exchange(outputs, list(tokens_per_rank), [own] * self.ranks)
        ranks = torch.arange(self.ranks, device=outputs.device)
        is_defined = (expert_ranks == ranks[:, None, None]).any(2, keepdim=True)  # [ranks, own, 1]
        return lambda: partial_sums().view(self.ranks, own, width).where(is_defined, 0).sum(0)

    def _exchange(self, rows: Tensor, send: list[int], receive: list[int]) -> Wait[Tensor]:
        received = rows.new_empty(sum(receive), rows.shape[1])
        work = dist.all_to_all_single(received, rows, receive, send, group=self._group, async_op=True)

        def finish() -> Tensor:
            work.wait()  # on a GPU it is the stream that waits, not the host
            return received

        return finish
