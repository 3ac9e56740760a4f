"""The DeepEP 2 all-to-all backend (`ElasticBuffer`): one set of kernels for every size of step."""

import importlib
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.models.parallel.all_to_all import Arrival, DispatchConfig, RoutedTokens, Wait
from crossfeed.models.parallel.backend_utils import (
    CommStream,
    deepep_id_dtype,
    only_first_rows,
    outgoing,
    pack,
    unpack,
)
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, ranks_per_node

_WIDTH_MULTIPLE = 256
_LARGEST_TOP_K = 32
_CHANNELS = 1280  # at most; each may round its number of tokens up


def unsupported_reason(config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> str | None:
    if not all("deepep 2" in node.libraries for node in nodes):
        return "version 2 is not installed"
    if config.hidden % _WIDTH_MULTIPLE:
        return f"version 2 needs a hidden size that is a multiple of {_WIDTH_MULTIPLE}, not {config.hidden}"
    if config.top_k > _LARGEST_TOP_K:
        return f"version 2 takes up to {_LARGEST_TOP_K} experts for a token, not {config.top_k}"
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
        if ranks_per_node(nodes) == len(nodes):  # otherwise it demands GPU-initiated networking even here
            os.environ.setdefault("EP_DISABLE_GIN", "1")
        deep_ep = importlib.import_module("deep_ep")
        self.rank, self.ranks = group.rank(), group.size()
        self._config = config
        self._id_dtype = deepep_id_dtype(deep_ep)
        self._largest_cap = _largest_cap(config)
        self._buffer = deep_ep.ElasticBuffer(
            group,
            num_max_tokens_per_rank=self._largest_cap,
            hidden=config.hidden,
            num_topk=config.top_k,
            use_fp8_dispatch=config.fp8,
            explicitly_destroy=True,  # so never: it waits for every rank, and one may be dead
        )
        self._comm_stream = CommStream(device)

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        """A small step gets worst-case room, so that a CUDA graph can capture it. A large one syncs for the count."""
        sent, max_tokens = outgoing(tokens, self._id_dtype), max(1, *tokens_per_rank)
        payload, is_counted = pack(sent.hidden, self._config), max_tokens > self._config.max_decodes
        received = self._comm_stream.run(
            lambda: self._buffer.dispatch(
                payload,
                topk_idx=sent.expert_ids,
                topk_weights=sent.weights,
                num_experts=self.ranks * slots,
                num_max_tokens_per_rank=self._largest_cap if is_counted else _power_of_two(max_tokens),
                do_cpu_sync=is_counted,
            )
        )

        def arrive() -> Arrival:
            rows, expert_ids, weights, deepep_handle, _ = received()
            if not is_counted:
                expert_ids = only_first_rows(
                    expert_ids, deepep_handle.psum_num_recv_tokens_per_scaleup_rank[-1]
                )
            handle = len(tokens.hidden), deepep_handle
            return RoutedTokens(unpack(rows, self._config), expert_ids.int(), weights), handle

        return arrive

    def combine(self, outputs: Tensor, handle: tuple[int, Any]) -> Wait[Tensor]:
        tokens, deepep_handle = handle
        return self._comm_stream.run(lambda: self._buffer.combine(outputs, deepep_handle)[0][:tokens])


def _largest_cap(config: DispatchConfig) -> int:
    return max(config.max_tokens, _power_of_two(config.max_decodes))


def _power_of_two(tokens: int) -> int:
    """Each cap on the tokens compiles its own kernels."""
    return 1 << (tokens - 1).bit_length()
