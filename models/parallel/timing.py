"""Times an all-to-all backend, for `crossfeed doctor`."""

import time

import torch

from crossfeed.models.parallel.all_to_all import AllToAll, BatchedTokens, DispatchConfig, RoutedTokens

_WARM_UP_ROUNDS, _ROUNDS = 3, 20


def time_round_trip(
    all_to_all: AllToAll, config: DispatchConfig, device: torch.device, tokens: int, in_graph: bool
) -> float:
    """Seconds for a dispatch and a combine of `tokens` from each rank, evenly routed. Every rank calls it together."""
    scores = torch.rand(
        tokens, all_to_all.ranks * config.slots, generator=torch.Generator().manual_seed(all_to_all.rank)
    )
    weights, expert_ids = scores.to(device).topk(config.top_k)
    sent = RoutedTokens(
        torch.ones(tokens, config.hidden, dtype=config.dtype, device=device), expert_ids.int(), weights
    )

    def round_trip() -> None:
        rows, handle = all_to_all.dispatch(sent, config.slots, (tokens,) * all_to_all.ranks)()
        outputs = rows.hidden
        if not isinstance(outputs, torch.Tensor):
            outputs = torch.empty_like(outputs.values, dtype=config.dtype)
            if isinstance(rows, BatchedTokens):
                outputs = outputs.view(config.slots, -1, config.hidden)
        all_to_all.combine(outputs, handle)()

    run = round_trip
    if in_graph:
        round_trip()  # compiles
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            round_trip()
        run = graph.replay

    def seconds_each(rounds: int) -> float:
        began = time.perf_counter()
        for _ in range(rounds):
            run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / rounds

    seconds_each(_WARM_UP_ROUNDS)
    return seconds_each(_ROUNDS)
