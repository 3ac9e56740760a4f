"""Checks an all-to-all against its contract. The tests and `crossfeed doctor` run this same check."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crossfeed.models.parallel.all_to_all import AllToAll, ByExpert, DispatchConfig, Routed

_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.02}  # of a token's whole output
_FP8_TOLERANCE = 0.06


class _Case(NamedTuple):
    name: str
    num_tokens_across_dp: tuple[int, ...]
    among: int  # tokens choose from this many of the first experts
    dropped: float = 0.0  # the share of choices that are -1


def check_contract(
    all_to_all: AllToAll, traffic: DispatchConfig, device: torch.device, in_graph: bool = False
) -> list[str]:
    """Every rank calls this together. Returns the cases in which this rank's tokens came back wrong."""
    trial, failed = _Trial(all_to_all, traffic, device), []
    cases = list(_cases(traffic, all_to_all.ranks))
    for seed, case in enumerate(cases):
        batches = [trial.draw(case, seed * traffic.at_once + batch) for batch in range(traffic.at_once)]
        if not all(map(trial.is_right, batches, trial.exchange(batches, case))):
            failed.append(case.name)
    if in_graph and not trial.is_right_in_graph(cases[0]):
        failed.append("replayed in a graph")
    return failed


def _cases(traffic: DispatchConfig, ranks: int) -> Iterator[_Case]:
    experts, small, large = ranks * traffic.slots, traffic.max_decodes, traffic.max_tokens
    uneven = tuple(1 + rank * 5 % small for rank in range(ranks))
    yield _Case("even routing", (small,) * ranks, experts)
    yield _Case("every token to the same experts", uneven, traffic.top_k)
    yield _Case("ids of -1", uneven, experts, dropped=0.5)
    yield _Case("no token to any expert", uneven, experts, dropped=1.0)
    yield _Case("one token in the whole group", (*(0,) * (ranks - 1), 1), experts)
    yield _Case("the largest step", (large,) * ranks, experts)
    yield _Case("a large step on one rank, to the same experts", (*(0,) * (ranks - 1), large), traffic.top_k)
    yield _Case("a small step after a large one", uneven, experts)


class _Trial(NamedTuple):
    """Made-up experts, each with its own gain. No weight is near 1, so one applied twice or never shows."""

    all_to_all: AllToAll
    traffic: DispatchConfig
    device: torch.device

    def draw(self, case: _Case, seed: int) -> Routed:
        rank, traffic = self.all_to_all.rank, self.traffic
        random = torch.Generator().manual_seed(seed * self.all_to_all.ranks + rank)
        tokens = case.num_tokens_across_dp[rank]
        hidden = torch.randn(tokens, traffic.hidden, generator=random).to(traffic.dtype)
        expert_ids = torch.rand(tokens, case.among, generator=random).topk(traffic.top_k).indices.int()
        weights = 0.2 + 0.4 * torch.rand(expert_ids.shape, generator=random)
        expert_ids[torch.rand(expert_ids.shape, generator=random) < case.dropped] = -1
        return Routed(*(part.to(self.device) for part in (hidden, expert_ids, weights)))

    def exchange(self, batches: Sequence[Routed], case: _Case) -> list[Tensor]:
        """Every batch is under way before the first is waited for."""
        arrivals = [
            self.all_to_all.dispatch(batch, self.traffic.slots, case.num_tokens_across_dp)
            for batch in batches
        ]
        returns = []
        for arrival in arrivals:
            rows, handle = arrival()
            returns.append(self.all_to_all.combine(self._compute(rows).to(self.traffic.dtype), handle))
        return [wait() for wait in returns]

    def is_right(self, tokens: Routed, outputs: Tensor) -> bool:
        if outputs.shape != tokens.hidden.shape or outputs.dtype != tokens.hidden.dtype:
            return False
        expected = _weighted_sum(tokens, 0)
        tolerance = _FP8_TOLERANCE if self.traffic.fp8 else _TOLERANCES[self.traffic.dtype]
        return bool(((outputs - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all())

    def is_right_in_graph(self, case: _Case) -> bool:
        """It is replayed with other tokens than it was captured with."""
        captured, replayed, graph = self.draw(case, 100), self.draw(case, 101), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            [outputs] = self.exchange([captured], case)
        for target, source in zip(captured, replayed, strict=True):
            target.copy_(source)
        graph.replay()
        return self.is_right(replayed, outputs)

    def _compute(self, rows: Routed | ByExpert) -> Tensor:
        first = self.all_to_all.rank * self.traffic.slots
        if isinstance(rows, ByExpert):
            return (
                rows.hidden * _gain(first + torch.arange(len(rows.counts), device=self.device))[:, None, None]
            )
        # Real experts would compute an unused row that has an id, or read outside their weights.
        outputs, ids = _weighted_sum(rows, first), rows.expert_ids
        is_sound = outputs.isfinite().all() & (ids >= -1).all() & (ids < self.traffic.slots).all()
        return torch.where(is_sound, outputs, torch.nan)


def _weighted_sum(tokens: Routed, first_expert: int) -> Tensor:
    hidden, expert_ids, weights = tokens
    has_expert = expert_ids >= 0
    gains = torch.where(has_expert, weights * _gain(first_expert + expert_ids), 0).sum(1, keepdim=True)
    return torch.where(has_expert.any(1, keepdim=True), hidden * gains, 0)  # an unused row may hold NaN


def _gain(expert_ids: Tensor) -> Tensor:
    """Far apart for experts that are near each other, or a rank apart."""
    return 0.25 + 4 * (expert_ids * 0.618034 % 1)
