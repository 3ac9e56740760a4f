"""Checks an all-to-all backend against its contract. The tests and `crossfeed doctor` run this same check."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.kernels.act_quant import from_fp8, unquantized
from crossfeed.models.parallel.all_to_all import (
    AllToAll,
    BatchedTokens,
    DispatchConfig,
    ReceivedTokens,
    RoutedTokens,
)

_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.02}  # of a token's whole output
_FP8_TOLERANCE = 0.06


class _Case(NamedTuple):
    name: str
    tokens_per_rank: tuple[int, ...]
    among: int  # tokens choose from this many of the first experts
    dropped: float = 0.0  # the fraction of choices that are -1


def check_contract(
    all_to_all: AllToAll, config: DispatchConfig, device: torch.device, max_graph_tokens: int = 0
) -> list[str]:
    """Every rank calls this together. Returns the cases in which this rank's tokens came back wrong."""
    trial, failed = _Trial(all_to_all, config, device), []
    cases = list(_cases(config, all_to_all.ranks))
    for seed, case in enumerate(cases):
        batches = [trial.draw(case, seed * config.at_once + batch) for batch in range(config.at_once)]
        if not all(map(trial.is_right, batches, trial.exchange(batches, case))):
            failed.append(case.name)
    captured = cases[0]._replace(
        tokens_per_rank=(min(max_graph_tokens, config.max_decodes),) * all_to_all.ranks
    )
    if max_graph_tokens and not trial.is_right_in_graph(captured):
        failed.append("replayed in a graph")
    return failed


def _cases(config: DispatchConfig, ranks: int) -> Iterator[_Case]:
    experts, small, large = ranks * config.slots, config.max_decodes, config.max_tokens
    uneven = tuple(1 + rank * 5 % small for rank in range(ranks))
    yield _Case("even routing", (small,) * ranks, experts)
    yield _Case("every token to the same experts", uneven, config.top_k)
    yield _Case("ids of -1", uneven, experts, dropped=0.5)
    yield _Case("no token to any expert", uneven, experts, dropped=1.0)
    yield _Case("one token in the whole group", (*(0,) * (ranks - 1), 1), experts)
    yield _Case("the largest step", (large,) * ranks, experts)
    yield _Case("a large step on one rank, to the same experts", (*(0,) * (ranks - 1), large), config.top_k)
    yield _Case("a small step after a large one", uneven, experts)


class _Trial(NamedTuple):
    """Fake experts that each multiply by a factor. No weight is near 1, so one applied twice or never shows."""

    all_to_all: AllToAll
    config: DispatchConfig
    device: torch.device

    def draw(self, case: _Case, seed: int) -> RoutedTokens:
        rank, config = self.all_to_all.rank, self.config
        random = torch.Generator().manual_seed(seed * self.all_to_all.ranks + rank)
        tokens = case.tokens_per_rank[rank]
        hidden = torch.randn(tokens, config.hidden, generator=random).to(config.dtype)
        expert_ids = torch.rand(tokens, case.among, generator=random).topk(config.top_k).indices.int()
        weights = 0.2 + 0.4 * torch.rand(expert_ids.shape, generator=random)
        expert_ids[torch.rand(expert_ids.shape, generator=random) < case.dropped] = -1
        return RoutedTokens(*(part.to(self.device) for part in (hidden, expert_ids, weights)))

    def exchange(self, batches: Sequence[RoutedTokens], case: _Case) -> list[Tensor]:
        """Dispatches and combines the batches, all of which are in flight before the first wait."""
        arrivals = [
            self.all_to_all.dispatch(batch, self.config.slots, case.tokens_per_rank) for batch in batches
        ]
        returns = []
        for arrival in arrivals:
            rows, handle = arrival()
            returns.append(self.all_to_all.combine(self._compute(rows).to(self.config.dtype), handle))
        return [wait() for wait in returns]

    def is_right(self, tokens: RoutedTokens, outputs: Tensor) -> bool:
        if outputs.shape != tokens.hidden.shape or outputs.dtype != tokens.hidden.dtype:
            return False
        expected = _weighted_sum(tokens, 0)
        tolerance = _FP8_TOLERANCE if self.config.fp8 else _TOLERANCES[self.config.dtype]
        return bool(((outputs - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all())

    def is_right_in_graph(self, case: _Case) -> bool:
        """Captures an exchange in a CUDA graph, and checks a replay with other tokens."""
        captured, replayed, graph = self.draw(case, 100), self.draw(case, 101), torch.cuda.CUDAGraph()
        self.exchange([captured], case)  # compiles
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            [outputs] = self.exchange([captured], case)
        for target, source in zip(captured, replayed, strict=True):
            target.copy_(source)
        graph.replay()
        return self.is_right(replayed, outputs)

    def _compute(self, rows: ReceivedTokens | BatchedTokens) -> Tensor:
        first = self.all_to_all.rank * self.config.slots
        if isinstance(rows, BatchedTokens):
            factors = _factor(first + torch.arange(len(rows.counts), device=self.device))
            hidden = rows.hidden
            if not isinstance(hidden, Tensor):
                values = hidden.values.view(len(factors), -1, self.config.hidden)
                hidden = from_fp8(values, hidden.scales, hidden.dtype, rows.counts)
            return hidden * factors[:, None, None]
        # Real experts would compute an unused row that has an id, or read outside their weights.
        ids = rows.expert_ids
        outputs = _weighted_sum(RoutedTokens(unquantized(rows.hidden), ids, rows.weights), first)
        is_sound = outputs.isfinite().all() & (ids >= -1).all() & (ids < self.config.slots).all()
        is_defined = (ids >= 0).any(1, keepdim=True) | (self.all_to_all.ranks == 1)
        return torch.where(is_sound & is_defined, outputs, torch.nan)


def _weighted_sum(tokens: RoutedTokens, first_expert: int) -> Tensor:
    hidden, expert_ids, weights = tokens
    has_expert = expert_ids >= 0
    factors = torch.where(has_expert, weights * _factor(first_expert + expert_ids), 0).sum(1, keepdim=True)
    return torch.where(has_expert.any(1, keepdim=True), hidden * factors, 0)  # an unused row may hold NaN


def _factor(expert_ids: Tensor) -> Tensor:
    """An expert's factor, which is far apart for experts that are near each other, or a rank apart."""
    return 0.25 + 4 * (expert_ids * 0.618034 % 1)
