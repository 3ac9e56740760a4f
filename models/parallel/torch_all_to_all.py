"""The all-to-all backend that runs everywhere: torch.distributed, over gloo or NCCL."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from crossfeed.models.parallel.all_to_all import (
    Arrival,
    DispatchConfig,
    ReceivedTokens,
    RoutedTokens,
    Wait,
    local_ids,
)
from crossfeed.models.parallel.backend_utils import pack, unpack
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, spans_nodes
from crossfeed.models.parallel.peer_wait import PEER_WAIT
from crossfeed.models.quantization.quantized import ActQuant

# Rough figures, which place the break-even between the two modes.
_NVLINK_SPEED, _RDMA_SPEED, _TCP_SPEED = 300e9, 40e9, 2e9  # bytes a second, for each rank
_COUNT_SECONDS = 3e-4  # exchanging the counts, and waiting for the device
_EAGER_SECONDS = 1.5e-3  # the same, and launching a layer without a CUDA graph


def max_broadcast_tokens(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> int:
    """The most tokens from a rank at which sending each to every rank is cheaper than counting them."""
    ranks, on_gpus = len(nodes), nodes[0].vendor != "cpu"
    speed = _NVLINK_SPEED if on_gpus else _TCP_SPEED
    if spans_nodes(nodes):
        speed = _RDMA_SPEED if on_gpus and all(node.has_rdma for node in nodes) else _TCP_SPEED
    unchosen_ranks = ranks * (1 - 1 / ranks) ** config.top_k  # for each token, with even routing
    round_trip = config.hidden * (config.dtype.itemsize + (1 if config.fp8 else config.dtype.itemsize))
    wasted_seconds = unchosen_ranks * round_trip / speed
    in_graphs = min(config.max_in_graph, _EAGER_SECONDS / wasted_seconds) if on_gpus else 0
    return int(max(_COUNT_SECONDS / wasted_seconds, in_graphs))


class _Exchange(NamedTuple):
    send: list[int]  # rows of the dispatch, by rank
    receive: list[int]
    add_up: Callable[[Tensor], Tensor]  # from the rows that combine returns to [tokens, hidden]


class TorchAllToAll:
    """Broadcasts a small step's tokens to every rank, and sends a large step's only to their experts' ranks.

    A broadcast's sizes follow from the DP sync, so a CUDA graph can capture it. The other sizes depend on the routing,
    which costs an exchange of counts and a wait for the device in every layer.
    """

    def __init__(
        self, group: dist.ProcessGroup, quant: ActQuant | None = None, max_broadcast_tokens: int = sys.maxsize
    ) -> None:
        self._group = group
        self._quant = quant
        self._max_broadcast_tokens = max_broadcast_tokens
        self.rank = group.rank()
        self.ranks = group.size()

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        payload = pack(tokens.hidden, self._quant)
        parts = (tokens.expert_ids, tokens.weights, *(payload if isinstance(payload, tuple) else (payload,)))
        # One call carries all the tensors: on gloo, calls cost far more than bytes.
        packed = torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=1)
        ranks = torch.arange(self.ranks, device=packed.device)
        is_for_rank = (tokens.expert_ids // slots == ranks[:, None, None]).any(2)  # [ranks, tokens]
        if max(tokens_per_rank) <= self._max_broadcast_tokens:
            sent, exchange = self._to_every_rank(packed, is_for_rank, tokens_per_rank)
        else:
            sent, exchange = self._to_chosen_ranks(packed, is_for_rank)
        received = self._all_to_all(sent, exchange.send, exchange.receive)

        def arrive() -> Arrival:
            pieces = torch.split(received(), [part.shape[1] * part.itemsize for part in parts], dim=1)
            expert_ids, weights, rows, *scales = (
                piece.clone(memory_format=torch.contiguous_format).view(part.dtype)
                for piece, part in zip(pieces, parts, strict=True)
            )
            hidden = unpack((rows, scales[0]) if scales else rows, tokens.hidden.dtype)
            return ReceivedTokens(hidden, local_ids(expert_ids, self.rank, slots), weights), exchange

        return arrive

    def combine(self, outputs: Tensor, handle: _Exchange) -> Wait[Tensor]:
        partial_sums = self._all_to_all(outputs, handle.receive, handle.send)
        return lambda: handle.add_up(partial_sums())

    def _to_every_rank(
        self, packed: Tensor, is_for_rank: Tensor, tokens_per_rank: tuple[int, ...]
    ) -> tuple[Tensor, _Exchange]:
        def add_up(rows: Tensor) -> Tensor:
            return rows.view(*is_for_rank.shape, rows.shape[1]).where(is_for_rank[:, :, None], 0).sum(0)

        return packed.repeat(self.ranks, 1), _Exchange(
            [len(packed)] * self.ranks, list(tokens_per_rank), add_up
        )

    def _to_chosen_ranks(self, packed: Tensor, is_for_rank: Tensor) -> tuple[Tensor, _Exchange]:
        counts, one_each = is_for_rank.sum(1), [1] * self.ranks
        peer_counts = self._all_to_all(counts[:, None], one_each, one_each)()
        with PEER_WAIT:
            send, receive = torch.stack([counts, peer_counts[:, 0]]).tolist()
        row_tokens = is_for_rank.nonzero()[:, 1]
        by_token, copies = row_tokens.argsort(stable=True), is_for_rank.sum(0)

        def add_up(rows: Tensor) -> Tensor:
            if not len(rows):
                return rows.new_zeros(len(copies), rows.shape[1])
            # Unlike `index_add`, this sums in a fixed order.
            return F.embedding_bag(by_token, rows, copies.cumsum(0) - copies, mode="sum")

        return packed[row_tokens], _Exchange(send, receive, add_up)

    def _all_to_all(self, rows: Tensor, send: list[int], receive: list[int]) -> Wait[Tensor]:
        received = rows.new_empty(sum(receive), rows.shape[1])
        work = dist.all_to_all_single(received, rows, receive, send, group=self._group, async_op=True)

        def finish() -> Tensor:
            with PEER_WAIT:
                work.wait()  # on a GPU it is the stream that waits, not the host
            return received

        return finish
