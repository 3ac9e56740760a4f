"""A stand-in all-to-all for timing one rank of a wide EP group: it hands over made-up rows, and sends nothing."""

import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from crossfeed.models.config import ExpertsConfig
from crossfeed.models.kernels.act_quant import QuantizedInput, to_fp8
from crossfeed.models.parallel.all_to_all import (
    Arrival,
    BatchedTokens,
    ReceivedTokens,
    RoutedTokens,
    Wait,
    local_ids,
)

# How each back end lays out what a rank receives:
#   every-row: one row for each token of the group, in order (torch)
#   packed: the rows that chose a local expert, then unused ones, as many as the group has tokens (DeepEP 1, MoRI)
#   padded: the same, with room for every rank's largest step (DeepEP 2)
#   batched: a row for each token and expert, batched by expert (DeepEP 1's low-latency mode)
RowLayout = Literal["every-row", "packed", "padded", "batched"]
Routing = Literal["even", "skewed"]
_MAX_DECODES = 256  # the default `max_running`, which sizes the back ends' buffers
_SKEW = 1.6  # the ids that this rank gets, over the mean


class PeerTraffic(NamedTuple):
    layout: RowLayout
    routing: Routing
    fp8: bool  # `fp8_dispatch`


class MadeUpPeers:
    """Rank 0 of `ranks`. With skewed routing it is the busiest, and its experts' loads fall off as 1/n."""

    rank = 0

    def __init__(self, ranks: int, config: ExpertsConfig, device: torch.device, traffic: PeerTraffic) -> None:
        self.ranks, self.traffic = ranks, traffic
        self._config, self._device = config, device
        self._slots = config.experts // ranks
        ids = torch.empty(0, config.num_experts_per_tok, dtype=torch.int32, device=device)
        self.no_tokens = RoutedTokens(
            ids.new_empty(0, config.hidden_size, dtype=torch.bfloat16), ids, ids.float()
        )
        self._rows = functools.lru_cache(maxsize=4)(self._make_rows)

    def dispatch(self, tokens: RoutedTokens, slots: int, tokens_per_rank: tuple[int, ...]) -> Wait[Arrival]:
        return lambda: (self._rows(self.traffic, sum(tokens_per_rank)), tokens.hidden)

    def combine(self, outputs: Tensor, handle: Any) -> Wait[Tensor]:
        return lambda: handle

    def counts(self, tokens: int) -> Tensor:
        """Each local expert's rows, when the group has so many tokens."""
        ids = self._ids(self.traffic.routing, tokens)
        return ids[ids >= 0].bincount(minlength=self._slots).int()

    def _ids(self, routing: Routing, tokens: int) -> Tensor:
        popularity = torch.ones(self._config.experts, device=self._device)
        if routing == "skewed":
            falling = 1 / torch.arange(1, self._slots + 1, device=self._device)
            popularity[: self._slots] = _SKEW * falling / falling.mean()
        random = torch.Generator(self._device).manual_seed(0)
        chosen = popularity.expand(tokens, -1).multinomial(self._config.num_experts_per_tok, generator=random)
        return local_ids(chosen.int(), 0, self._slots)

    def _make_rows(self, traffic: PeerTraffic, tokens: int) -> ReceivedTokens | BatchedTokens:
        ids, room = self._ids(traffic.routing, tokens), max(tokens, self.ranks * _MAX_DECODES)
        if traffic.layout == "batched":
            return BatchedTokens(self._hidden(self._slots, room), self.counts(tokens))
        if traffic.layout != "every-row":
            used = ids[(ids >= 0).any(1)]
            ids = ids.new_full((room if traffic.layout == "padded" else tokens, ids.shape[1]), -1)
            ids[: len(used)] = used
        return ReceivedTokens(self._hidden(len(ids)), ids, torch.rand(ids.shape, device=self._device))

    def _hidden(self, *rows: int) -> Any:
        hidden = torch.randn(*rows, self._config.hidden_size, dtype=torch.bfloat16, device=self._device)
        if not self.traffic.fp8:
            return hidden
        values, scales = to_fp8(hidden.flatten(0, -2), torch.float8_e4m3fn)
        scales = scales.view(*rows, -1).mT.contiguous().mT if len(rows) == 2 else scales
        return QuantizedInput(values, scales, len(values), hidden.dtype)
