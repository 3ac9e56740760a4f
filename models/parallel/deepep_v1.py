"""The DeepEP 1 all-to-all backend (`Buffer`): low-latency kernels for small steps, high-throughput for the rest.

The mode follows from the group's token counts and not from its role, so a group can switch roles.
"""

import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.models.parallel.all_to_all import (
    Arrival,
    BatchedTokens,
    DispatchConfig,
    ReceivedTokens,
    RoutedTokens,
    Wait,
)
from crossfeed.models.parallel.backend_utils import CommStream, deepep_id_dtype, outgoing, pack, unpack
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


def unsupported_reason(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> str | None:
    ranks = len(nodes)
    if not all("deepep 1" in node.libraries for node in nodes):
        return "version 1 is not installed"
    if ranks not in _RANKS:
        return f"version 1 takes {', '.join(map(str, _RANKS))} ranks, not {ranks}"
    if ranks in _NEWER_RANKS and _is_old(nodes):
        return f"version 1 takes {ranks} ranks only in builds after 1.2.1"
    if ranks_per_node(nodes) != min(ranks, _NODE):
        return f"version 1 needs the ranks on one node, or {_NODE} on each"
    if ranks <= _NODE and config.slots > _MAX_SLOTS:
        return f"on one node, version 1 takes up to {_MAX_SLOTS} experts for a rank, not {config.slots}"
    if ranks <= _NODE and config.hidden > _WIDEST:
        return f"on one node, version 1 takes a hidden size of up to {_WIDEST}, not {config.hidden}"
    if ranks > _NODE and (without := [node.host for node in nodes if not node.has_ibgda]):
        return (
            f"between nodes, version 1 needs IBGDA, and {without[0]} has neither the driver option "
            "PeerMappingOverride=1 nor GDRCopy"
        )
    return None


def low_latency_cap(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> int:
    """The most tokens from a rank for the low-latency kernels, or 0. DeepEP needs IBGDA for them even within a node."""
    fits = config.hidden in _LOW_LATENCY_WIDTHS and config.top_k <= _LOW_LATENCY_TOP_K
    if not fits or (config.hidden == _NEWER_WIDTH and _is_old(nodes)):
        return 0
    if not all(node.has_rdma and node.has_ibgda for node in nodes):
        return 0
    cap = -(-config.max_decodes // 4) * 4  # times the ranks, it must be a multiple of four
    fitting = _LARGEST_SHARED_BUFFER // _bytes_per_token(config, len(nodes)) // 4 * 4
    return min(cap, fitting) if len(nodes) > _NODE else cap


def max_graph_tokens(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> int:
    """Between nodes, the high-throughput kernels make the host wait for a count."""
    return config.max_tokens if len(nodes) <= _NODE else low_latency_cap(config, nodes)


def buffer_bytes(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> int:
    """Estimates the memory that `_open` allocates. The two modes share the memory for RDMA."""
    ranks = len(nodes)
    channels = _CHANNELS * (2 * config.hidden + _QUEUED_METADATA)
    nvlink = channels * min(ranks, _NODE) * (_SHORT_QUEUE if ranks <= 64 else _LONG_QUEUE)
    rdma = channels * ranks // _NODE * 2 * _RDMA_QUEUE if ranks > _NODE else 0
    low_latency = low_latency_cap(config, nodes) * _bytes_per_token(config, ranks)
    return nvlink + max(rdma, low_latency)


def _is_old(nodes: Sequence[NodeCapabilities]) -> bool:
    return any("deepep 1.2.1" in node.libraries for node in nodes)


def _bytes_per_token(config: DispatchConfig, ranks: int) -> int:
    """Low-latency buffer bytes: two send and two receive buffers with a message for every expert, and signals."""
    return 4 * ranks * config.slots * (2 * config.hidden + config.hidden // 32) + ranks * config.slots


_Handle = tuple[int, RoutedTokens, Any]  # this rank's token count, the tokens as sent, and DeepEP's handle


class DeepEPv1AllToAll:
    def __init__(
        self,
        group: dist.ProcessGroup,
        config: DispatchConfig,
        nodes: Sequence[NodeCapabilities],
        device: torch.device,
    ) -> None:
        deep_ep = importlib.import_module("deep_ep")
        self.rank, self.ranks = group.rank(), group.size()
        self._config, self._quant = config, config.act_quant(device)
        self._experts = self.ranks * config.slots
        self._cap = low_latency_cap(config, nodes)
        self._id_dtype = deepep_id_dtype(deep_ep)
        self._buffer = self._open(deep_ep.Buffer, group)
        self._comm_stream = CommStream(device)
        self._in_flight = 0
        self._low_latency = False  # the mode of the exchanges in flight
        self._receive: Callable[[], None] | None = None

    def is_low_latency(self, tokens_per_rank: tuple[int, ...]) -> bool:
        """The next exchange's mode. The modes share memory, so a second, smaller batch follows the first."""
        return self._low_latency if self._in_flight else self._cap > 0 and max(tokens_per_rank) <= self._cap

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        self._low_latency = self.is_low_latency(tokens_per_rank)
        self._in_flight += 1
        sent, count = outgoing(tokens, self._id_dtype), len(tokens.hidden)
        if self._low_latency:
            return self._dispatch_low_latency(sent, count)
        return self._dispatch_high_throughput(sent, count, tokens_per_rank)

    def combine(self, outputs: Tensor, handle: _Handle) -> Wait[Tensor]:
        count, (_, expert_ids, weights), deepep_handle = handle
        if self._low_latency:
            self._end_receiving()
            combined, _, hook = self._buffer.low_latency_combine(
                outputs, expert_ids, weights, deepep_handle, return_recv_hook=True
            )
            returned = self._receive_later(hook, combined, (outputs, handle))
        else:
            returned = self._comm_stream.run(lambda: self._buffer.combine(outputs, deepep_handle)[0])

        def finish() -> Tensor:
            rows: Tensor = returned()
            self._in_flight -= 1
            if not self._in_flight and not self._low_latency and self._cap and self.ranks > _NODE:
                # Now, since the next step may be a graph, in which no Python runs.
                self._buffer.clean_low_latency_buffer(self._cap, self._config.hidden, self._experts)
            return rows[:count]

        return finish

    def _open(self, buffer: Any, group: dist.ProcessGroup) -> Any:
        configs = buffer.get_dispatch_config(self.ranks), buffer.get_combine_config(self.ranks)
        sizes = self._config.hidden * self._config.dtype.itemsize, self.ranks
        nvlink_bytes = max(each.get_nvl_buffer_size_hint(*sizes) for each in configs)
        rdma_bytes = 0
        if self.ranks > _NODE:  # a build without NVSHMEM serves one node, but refuses this question
            rdma_bytes = max(each.get_rdma_buffer_size_hint(*sizes) for each in configs)
        if self._cap:
            needed = buffer.get_low_latency_rdma_size_hint(
                self._cap, self._config.hidden, self.ranks, self._experts
            )
            rdma_bytes = max(rdma_bytes, needed)
            os.environ.setdefault("NVSHMEM_QP_DEPTH", str(max(1024, 1 << (2 * self._cap + 1).bit_length())))
        return buffer(
            group,
            nvlink_bytes,
            rdma_bytes,
            low_latency_mode=self._cap > 0,
            num_qps_per_rank=max(self._config.slots, buffer.num_sms),  # what either mode needs
            explicitly_destroy=True,  # so never: it waits for every rank, and one may be dead
        )

    def _dispatch_high_throughput(
        self, sent: RoutedTokens, count: int, tokens_per_rank: tuple[int, ...]
    ) -> Wait[Arrival]:
        payload = pack(sent.hidden, self._quant)
        # Room for the worst case spares the host a wait, which a graph cannot have. Unused rows get ids of -1.
        # Large steps get it too: the host would take a count that an earlier, queued step writes for its own.
        worst = sum(max(1, tokens) for tokens in tokens_per_rank) if self.ranks <= _NODE else 0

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

        received = self._comm_stream.run(send)

        def arrive() -> Arrival:
            rows, expert_ids, weights, _, deepep_handle, _ = received()
            handle = count, sent, deepep_handle
            return ReceivedTokens(unpack(rows, self._config.dtype), expert_ids.int(), weights), handle

        return arrive

    def _dispatch_low_latency(self, sent: RoutedTokens, count: int) -> Wait[Arrival]:
        self._end_receiving()
        rows, counts, deepep_handle, _, hook = self._buffer.low_latency_dispatch(
            sent.hidden,
            sent.expert_ids,
            self._cap,
            self._experts,
            use_fp8=self._config.fp8,
            round_scale=self._config.pow2_scales,
            return_recv_hook=True,
        )
        received = self._receive_later(hook, rows, sent)
        return lambda: (
            BatchedTokens(unpack(received(), self._config.dtype), counts),
            (count, sent, deepep_handle),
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
        """Runs the pending receive hook. The next call clears the signals that the hook waits for."""
        if self._receive:
            self._receive()
            self._receive = None
