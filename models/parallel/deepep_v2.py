"""DeepEP 2's `ElasticBuffer`: one set of kernels for every size of step."""

import importlib
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossfeed.models.parallel.all_to_all import Arrival, DispatchConfig, Routed, Wait
from crossfeed.models.parallel.library import Lane, deepep_id_dtype, only_first_rows, outgoing, pack, unpack
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, ranks_per_node

_WIDTH_MULTIPLE = 256
_LARGEST_TOP_K = 32
_CHANNELS = 1280  # at most; each may round its share of the tokens up


def misfit(traffic: DispatchConfig, sites: Sequence[NodeCapabilities]) -> str | None:
    if not all("deepep 2" in site.libraries for site in sites):
        return "version 2 is not installed"
    if traffic.hidden % _WIDTH_MULTIPLE:
        return f"version 2 needs a hidden size that is a multiple of {_WIDTH_MULTIPLE}, not {traffic.hidden}"
    if traffic.top_k > _LARGEST_TOP_K:
        return f"version 2 takes up to {_LARGEST_TOP_K} experts for a token, not {traffic.top_k}"
    return None


def buffer_bytes(traffic: DispatchConfig, sites: Sequence[NodeCapabilities]) -> int:
    """At most what the library comes to: room for every rank's tokens, which between nodes wait twice more."""
    nodes, tokens = len({site.host for site in sites}), _largest_cap(traffic)
    rows = len(sites) * tokens + (nodes > 1) * 2 * nodes * (tokens + _CHANNELS)
    return rows * (2 * traffic.hidden + 12 * traffic.top_k + 32)  # with ids and weights, aligned


class DeepEPv2:
    def __init__(
        self,
        group: dist.ProcessGroup,
        traffic: DispatchConfig,
        sites: Sequence[NodeCapabilities],
        device: torch.device,
    ) -> None:
        if ranks_per_node(sites) == len(sites):  # otherwise it demands GPU-initiated networking even here
            os.environ.setdefault("EP_DISABLE_GIN", "1")
        deep_ep = importlib.import_module("deep_ep")
        self.rank, self.ranks = group.rank(), group.size()
        self._traffic = traffic
        self._id_dtype = deepep_id_dtype(deep_ep)
        self._largest_cap = _largest_cap(traffic)
        self._buffer = deep_ep.ElasticBuffer(
            group,
            num_max_tokens_per_rank=self._largest_cap,
            hidden=traffic.hidden,
            num_topk=traffic.top_k,
            use_fp8_dispatch=traffic.fp8,
            explicitly_destroy=True,  # so never: it waits for every rank, and one may be dead
        )
        self._lane = Lane(device)

    def dispatch(self, tokens: Routed, slots: int, num_tokens_across_dp: tuple[int, ...]) -> Wait[Arrival]:
        """A small step gets room for the worst case, so that it can be captured. A large one is counted."""
        sent, most = outgoing(tokens, self._id_dtype), max(1, *num_tokens_across_dp)
        payload, is_counted = pack(sent.hidden, self._traffic), most > self._traffic.max_decodes
        received = self._lane.run(
            lambda: self._buffer.dispatch(
                payload,
                topk_idx=sent.expert_ids,
                topk_weights=sent.weights,
                num_experts=self.ranks * slots,
                num_max_tokens_per_rank=self._largest_cap if is_counted else _power_of_two(most),
                do_cpu_sync=is_counted,
            )
        )

        def arrive() -> Arrival:
            rows, expert_ids, weights, theirs, _ = received()
            if not is_counted:
                expert_ids = only_first_rows(expert_ids, theirs.psum_num_recv_tokens_per_scaleup_rank[-1])
            return Routed(unpack(rows, self._traffic), expert_ids.int(), weights), (
                len(tokens.hidden),
                theirs,
            )

        return arrive

    def combine(self, outputs: Tensor, handle: tuple[int, Any]) -> Wait[Tensor]:
        tokens, theirs = handle
        return self._lane.run(lambda: self._buffer.combine(outputs, theirs)[0][:tokens])


def _largest_cap(traffic: DispatchConfig) -> int:
    return max(traffic.max_tokens, _power_of_two(traffic.max_decodes))


def _power_of_two(tokens: int) -> int:
    """Each cap on the tokens compiles its own kernels."""
    return 1 << (tokens - 1).bit_length()
