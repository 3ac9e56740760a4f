"""The DeepEP 2 all-to-all backend: one set of kernels for every size of step."""

import importlib
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.models.parallel.all_to_all import Arrival, DispatchConfig, ReceivedTokens, RoutedTokens, Wait
from crossfeed.models.parallel.backend_utils import (
    CommStream,
    deepep_id_dtype,
    only_first_rows,
    outgoing,
    pack,
    unpack,
)
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, spans_nodes

_WIDTH_MULTIPLE = 256
_LARGEST_TOP_K = 32
_MAX_NODES = 32
_NOTIFY_THREADS = 128  # between nodes, each local rank and each local expert needs one
_CHANNELS = 1280  # at most; each may round its number of tokens up
_SMALLEST_CAP = 32
_NVLINK_GBS = 430.0  # Hopper's. Between nodes RDMA is the bottleneck, so faster links change nothing
_DEFAULT_RDMA_GBS = 50.0


class GinUnavailableError(Exception):
    """NCCL has no GPU-initiated networking (GIN) between the ranks. All of them raise it, or none."""


def unsupported_reason(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> str | None:
    if not all("deepep 2" in node.libraries for node in nodes):
        return "version 2 is not installed"
    if config.hidden % _WIDTH_MULTIPLE:
        return f"version 2 needs a hidden size that is a multiple of {_WIDTH_MULTIPLE}, not {config.hidden}"
    if config.top_k > _LARGEST_TOP_K:
        return f"version 2 takes up to {_LARGEST_TOP_K} experts for a token, not {config.top_k}"
    if not spans_nodes(nodes):
        return None
    local = math.gcd(*Counter(node.host for node in nodes).values())  # NCCL makes the NVLink domains equal
    if len(nodes) // local > _MAX_NODES:
        return f"version 2 takes up to {_MAX_NODES} equal nodes, not {len(nodes) // local}"
    if local + config.slots > _NOTIFY_THREADS:
        return f"between nodes, version 2 takes up to {_NOTIFY_THREADS - local} experts for a rank, not {config.slots}"
    if not all(node.has_gin for node in nodes):
        return "between nodes, version 2 needs NCCL GIN, which NCCL reports as unavailable"
    return None


def buffer_bytes(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> int:
    """An upper bound on DeepEP's memory: every rank's tokens, which between nodes are buffered twice more."""
    hosts, tokens = len({node.host for node in nodes}), _largest_cap(config)
    rows = len(nodes) * tokens + (hosts > 1) * 2 * hosts * (tokens + _CHANNELS)
    return rows * (2 * config.hidden + 12 * config.top_k + 32)  # with ids and weights, aligned


class DeepEPv2AllToAll:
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
        self._id_dtype = deepep_id_dtype(deep_ep)
        self._comm_stream = CommStream(device)
        self._num_sms = 0  # DeepEP chooses
        if not spans_nodes(nodes):  # otherwise it demands GIN even here
            os.environ.setdefault("EP_DISABLE_GIN", "1")
        self._buffer = self._open(getattr(deep_ep, "EPBuffer", None) or deep_ep.ElasticBuffer, group)
        if spans_nodes(nodes):
            # DeepEP would ask ibstat and nvidia-smi on each rank, and divide by zero if either does not answer.
            rdma_gbs = min(node.rdma_gbs for node in nodes) or _DEFAULT_RDMA_GBS
            self._num_sms = self._buffer.get_theoretical_num_sms(
                self.ranks * config.slots, config.top_k, rdma_gbs=rdma_gbs, nvlink_gbs=_NVLINK_GBS
            )

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        """Receives into worst-case room. A small step keeps all of it, so that a CUDA graph can capture the step."""
        sent, max_tokens = outgoing(tokens, self._id_dtype), max(tokens_per_rank)
        payload, is_large = pack(sent.hidden, self._quant), max_tokens > self._config.max_in_graph
        received = self._comm_stream.run(
            lambda: self._buffer.dispatch(
                payload,
                topk_idx=sent.expert_ids,
                topk_weights=sent.weights,
                num_experts=self.ranks * slots,
                num_max_tokens_per_rank=_largest_cap(self._config) if is_large else _cap(max_tokens),
                num_sms=self._num_sms,
                do_cpu_sync=False,  # it would hold the GIL until the last rank arrives, and so stop heartbeats
            )
        )

        def arrive() -> Arrival:
            payload, expert_ids, weights, handle, _ = received()
            count, rows = handle.psum_num_recv_tokens_per_scaleup_rank[-1], None
            if is_large:
                rows = int(count)
                handle.recv_src_metadata = handle.recv_src_metadata[:rows]  # as after DeepEP's own sync
            else:
                expert_ids = only_first_rows(expert_ids, count)
            hidden = unpack(payload, self._config.dtype, rows)
            return ReceivedTokens(hidden, expert_ids[:rows].int(), weights[:rows]), (
                len(tokens.hidden),
                handle,
            )

        return arrive

    def combine(self, outputs: Tensor, handle: tuple[int, Any]) -> Wait[Tensor]:
        tokens, deepep_handle = handle
        return self._comm_stream.run(lambda: self._buffer.combine(outputs, deepep_handle)[0][:tokens])

    def _open(self, buffer: Any, group: dist.ProcessGroup) -> Any:
        try:
            return buffer(
                group,
                num_max_tokens_per_rank=_largest_cap(self._config),
                hidden=self._config.hidden,
                num_topk=self._config.top_k,
                use_fp8_dispatch=self._config.fp8,
                explicitly_destroy=True,  # so never: it waits for every rank, and one may be dead
            )
        except RuntimeError as error:
            if "NCCL GIN is unavailable" in str(error):
                raise GinUnavailableError from error
            raise


def _largest_cap(config: DispatchConfig) -> int:
    return max(config.max_tokens, _cap(config.max_in_graph))


def _cap(tokens: int) -> int:
    """Rounds up to one of few caps on a rank's tokens, since nvcc compiles kernels for each."""
    return max(_SMALLEST_CAP, 1 << (tokens - 1).bit_length())
