"""Choosing experts: the router's product, the top k and their softmax in one kernel."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.product import multiply_rows
from crossfeed.models.kernels.triton.ranking import UNRANKED, index_of, rank, score_of
from crossfeed.models.kernels.triton.tiles import Tile, ceil_div, power_of_two


def route(hidden: Tensor, router: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    tokens, width = hidden.shape
    experts = router.shape[0]
    expert_ids = hidden.new_empty(tokens, top_k, dtype=torch.int32)
    weights = hidden.new_empty(tokens, top_k, dtype=torch.float32)
    tile = _tile(experts, hidden.itemsize)
    _route[(ceil_div(tokens, tile.rows),)](
        hidden.contiguous(),
        router,
        expert_ids,
        weights,
        tokens,
        WIDTH=width,
        EXPERTS=experts,
        TOP_K=top_k,
        CHOICES=power_of_two(top_k),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return expert_ids, weights


@functools.cache
def _tile(experts: int, itemsize: int) -> Tile:
    """A program holds every expert's logit, so more experts leave room for less depth."""
    columns = max(16, power_of_two(experts))
    if itemsize == 4:
        return Tile(16, columns, 16, warps=4, stages=2)
    return Tile(64 if columns <= 64 else 16, columns, min(128, max(16, 8192 // columns)), warps=4, stages=4)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    hidden: tl.tensor,
    router: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.arange(0, COLUMNS)[None, :]
    logits = multiply_rows(
        hidden + rows * WIDTH, rows < tokens, router + experts * WIDTH, experts < EXPERTS, WIDTH, DEPTH
    )

    ranks = tl.where(experts < EXPERTS, rank(logits, experts), UNRANKED)
    choices = tl.arange(0, CHOICES)[None, :]
    chosen = tl.zeros((ROWS, CHOICES), tl.int64)
    for choice in tl.static_range(TOP_K):
        best = tl.max(ranks, 1, keep_dims=True)
        chosen = tl.where(choices == choice, best, chosen)
        ranks = tl.where(ranks == best, UNRANKED, ranks)

    top = tl.where(choices < TOP_K, score_of(chosen), -float("inf"))
    shares = tl.exp(top - tl.max(top, 1, keep_dims=True))
    inside = (rows < tokens) & (choices < TOP_K)
    tl.store(expert_ids + rows * TOP_K + choices, index_of(chosen), inside)
    tl.store(weights + rows * TOP_K + choices, shares / tl.sum(shares, 1, keep_dims=True), inside)
