"""DeepEP's `Buffer`: low-latency kernels for small steps, and high-throughput ones for the rest.

The mode follows from the group's token counts and not from its role, so a group can switch roles.
"""

import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.models.parallel.all_to_all import Arrival, ByExpert, DispatchConfig, Routed, Wait
from crossfeed.models.parallel.library import Lane, deepep_id_dtype, outgoing, pack, unpack
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, ranks_per_node

_NODE = 8  # DeepEP takes each eight ranks to be a node
_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
_LOW_LATENCY_WIDTHS = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
_LOW_LATENCY_TOP_K = 9  # later versions take 11
_NEWER_RANKS, _NEWER_WIDTH = (24, 48, 96), 3072  # whose kernels the release 1.2.1 lacks
_MAX_SLOTS, _WIDEST = 128, 8064  # on one node, by a kernel's threads and its shared memory
_LARGEST_SHARED_BUFFER = 2**31 - 2  # the kernels for high throughput between nodes index it with an int
# For high throughput, each channel has a queue from each peer. The lengths are upper bounds, in tokens.
_CHANNELS, _SHORT_QUEUE, _LONG_QUEUE, _RDMA_QUEUE = 10, 288, 720, 140
_QUEUED_METADATA = 2072  # bytes for a token


def misfit(traffic: DispatchConfig, sites: Sequence[NodeCapabilities]) -> str | None:
    ranks = len(sites)
    if ranks not in _RANKS:
        return f"version 1 takes {', '.join(map(str, _RANKS))} ranks, not {ranks}"
    if ranks in _NEWER_RANKS and _is_old(sites):
        return f"version 1 takes {ranks} ranks only in builds after 1.2.1"
    if ranks_per_node(sites) != min(ranks, _NODE):
        return f"version 1 needs the ranks on one node, or {_NODE} on each"
    if ranks <= _NODE and traffic.slots > _MAX_SLOTS:
        return f"on one node, version 1 takes up to {_MAX_SLOTS} experts for a rank, not {traffic.slots}"
    if ranks <= _NODE and traffic.hidden > _WIDEST:
        return f"on one node, version 1 takes a hidden size of up to {_WIDEST}, not {traffic.hidden}"
    if ranks > _NODE and has_low_latency(traffic, sites):
        fitting = _LARGEST_SHARED_BUFFER // _bytes_per_token(traffic, ranks) // 4 * 4
        if _token_cap(traffic) > fitting:
            return (
                f"between nodes, version 1 has room for {fitting} decodes from each rank at once, "
                f"not {traffic.max_decodes}: lower limits.max_running"
            )
    return None


def has_low_latency(traffic: DispatchConfig, sites: Sequence[NodeCapabilities]) -> bool:
    """DeepEP asks for RDMA for those kernels even within a node."""
    if traffic.hidden == _NEWER_WIDTH and _is_old(sites):
        return False
    fits = traffic.hidden in _LOW_LATENCY_WIDTHS and traffic.top_k <= _LOW_LATENCY_TOP_K
    return fits and all(site.has_rdma for site in sites)


def allows_graphs(traffic: DispatchConfig, sites: Sequence[NodeCapabilities]) -> bool:
    """Between nodes, the high-throughput kernels make the host wait for a count."""
    return len(sites) <= _NODE or has_low_latency(traffic, sites)


def buffer_bytes(traffic: DispatchConfig, sites: Sequence[NodeCapabilities]) -> int:
    """About what `_open` comes to. The two modes share the memory for RDMA."""
    ranks = len(sites)
    channels = _CHANNELS * (2 * traffic.hidden + _QUEUED_METADATA)
    nvlink = channels * min(ranks, _NODE) * (_SHORT_QUEUE if ranks <= 64 else _LONG_QUEUE)
    rdma = channels * ranks // _NODE * 2 * _RDMA_QUEUE if ranks > _NODE else 0
    low_latency = has_low_latency(traffic, sites) * _token_cap(traffic) * _bytes_per_token(traffic, ranks)
    return nvlink + max(rdma, low_latency)


def _is_old(sites: Sequence[NodeCapabilities]) -> bool:
    return any("deepep 1.2.1" in site.libraries for site in sites)


def _token_cap(traffic: DispatchConfig) -> int:
    """Times the ranks, this must be a multiple of four."""
    return -(-traffic.max_decodes // 4) * 4


def _bytes_per_token(traffic: DispatchConfig, ranks: int) -> int:
    """Of the low-latency buffer: two to send and two to receive, with a message for every expert, and signals."""
    return 4 * ranks * traffic.slots * (2 * traffic.hidden + traffic.hidden // 32) + ranks * traffic.slots


class _Handle(NamedTuple):
    tokens: int
    sent: Routed
    theirs: Any


class DeepEPv1:
    def __init__(
        self,
        group: dist.ProcessGroup,
        traffic: DispatchConfig,
        sites: Sequence[NodeCapabilities],
        device: torch.device,
    ) -> None:
        deep_ep = importlib.import_module("deep_ep")
        self.rank, self.ranks = group.rank(), group.size()
        self._traffic = traffic
        self._experts = self.ranks * traffic.slots
        self._cap = _token_cap(traffic) if has_low_latency(traffic, sites) else 0
        self._id_dtype = deepep_id_dtype(deep_ep)
        self._buffer = self._open(deep_ep.Buffer, group)
        self._lane = Lane(device)
        self._under_way = 0
        self._low_latency = False  # the mode of those under way
        self._receive: Callable[[], None] | None = None

    def dispatch(self, tokens: Routed, slots: int, num_tokens_across_dp: tuple[int, ...]) -> Wait[Arrival]:
        if not self._under_way:  # the modes share memory, so a second, smaller batch follows the first
            self._low_latency = self._cap > 0 and max(num_tokens_across_dp) <= self._cap
        self._under_way += 1
        sent, count = outgoing(tokens, self._id_dtype), len(tokens.hidden)
        if self._low_latency:
            return self._dispatch_low_latency(sent, count)
        return self._dispatch_high_throughput(sent, count, num_tokens_across_dp)

    def combine(self, outputs: Tensor, handle: _Handle) -> Wait[Tensor]:
        if self._low_latency:
            self._end_receiving()
            _, expert_ids, weights = handle.sent
            combined, _, hook = self._buffer.low_latency_combine(
                outputs, expert_ids, weights, handle.theirs, return_recv_hook=True
            )
            returned = self._receive_later(hook, combined, (outputs, handle))
        else:
            returned = self._lane.run(lambda: self._buffer.combine(outputs, handle.theirs)[0])

        def finish() -> Tensor:
            rows: Tensor = returned()
            self._under_way -= 1
            if not self._under_way and not self._low_latency and self._cap and self.ranks > _NODE:
                # Now, since the next step may be a graph, in which no Python runs.
                self._buffer.clean_low_latency_buffer(self._cap, self._traffic.hidden, self._experts)
            return rows[: handle.tokens]

        return finish

    def _open(self, buffer: Any, group: dist.ProcessGroup) -> Any:
        configs = buffer.get_dispatch_config(self.ranks), buffer.get_combine_config(self.ranks)
        sizes = self._traffic.hidden * self._traffic.dtype.itemsize, self.ranks
        nvlink_bytes = max(config.get_nvl_buffer_size_hint(*sizes) for config in configs)
        rdma_bytes = 0
        if self.ranks > _NODE:  # a build without NVSHMEM serves one node, but refuses this question
            rdma_bytes = max(config.get_rdma_buffer_size_hint(*sizes) for config in configs)
        if self._cap:
            needed = buffer.get_low_latency_rdma_size_hint(
                self._cap, self._traffic.hidden, self.ranks, self._experts
            )
            rdma_bytes = max(rdma_bytes, needed)
            os.environ.setdefault("NVSHMEM_QP_DEPTH", str(max(1024, 1 << (2 * self._cap + 1).bit_length())))
        return buffer(
            group,
            nvlink_bytes,
            rdma_bytes,
            low_latency_mode=self._cap > 0,
            num_qps_per_rank=max(self._traffic.slots, buffer.num_sms),  # what either mode needs
            explicitly_destroy=True,  # so never: it waits for every rank, and one may be dead
        )

    def _dispatch_high_throughput(
        self, sent: Routed, count: int, num_tokens_across_dp: tuple[int, ...]
    ) -> Wait[Arrival]:
        payload = pack(sent.hidden, self._traffic)
        # Room for the worst case spares the host a wait, which a graph cannot have. Unused rows get ids of -1.
        # Large steps get it too: the host would take a count that an earlier, queued step writes for its own.
        worst = sum(max(1, tokens) for tokens in num_tokens_across_dp) if self.ranks <= _NODE else 0

        def send() -> Any:
            per_rank, per_node, per_expert, is_for_rank, _ = self._buffer.get_dispatch_layout(
                sent.expert_ids, self._experts
            )
            return self._buffer.dispatch(
                payload,
                num_tokens_per_rank=per_rank,
                num_tokens_per_rdma_rank=per_node,
                is_token_in_rank=is_for_rank,
                num_tokens_per_expert=per_expert,
                topk_idx=sent.expert_ids,
                topk_weights=sent.weights,
                num_worst_tokens=worst,
            )

        received = self._lane.run(send)

        def arrive() -> Arrival:
            rows, expert_ids, weights, _, theirs, _ = received()
            return Routed(unpack(rows, self._traffic), expert_ids.int(), weights), _Handle(
                count, sent, theirs
            )

        return arrive

    def _dispatch_low_latency(self, sent: Routed, count: int) -> Wait[Arrival]:
        self._end_receiving()
        rows, counts, theirs, _, hook = self._buffer.low_latency_dispatch(
            sent.hidden,
            sent.expert_ids,
            self._cap,
            self._experts,
            use_fp8=self._traffic.fp8,
            return_recv_hook=True,
        )
        received = self._receive_later(hook, rows, sent)
        return lambda: (
            ByExpert(unpack(received(), self._traffic, counts), counts),
            _Handle(count, sent, theirs),
        )

    def _receive_later(self, hook: Callable[[], None], result: Any, inputs: object) -> Wait[Any]:
        """The hook launches the receiving half of a call, which may still read the call's `inputs`."""
        self._receive, holds_the_inputs = hook, [inputs]

        def finish() -> Any:
            if self._receive is hook:
                self._end_receiving()
            holds_the_inputs.clear()
            return result

        return finish

    def _end_receiving(self) -> None:
        """Each call clears the signals that the one before it waits for, so that one must have ended."""
        if self._receive:
            self._receive()
            self._receive = None
