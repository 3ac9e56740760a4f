"""Sorts token ids (`token * top_k + k`) by expert, for the fused MoE's grouped GEMM. -1 is padding."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait

_SMALL_BLOCK, _LARGE_BLOCK = 256, 2048


def moe_align(topk_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns sorted_token_ids, [experts, tokens], and how many of them each expert has, [experts]."""
    tokens, top_k = topk_ids.shape
    sorted_token_ids = topk_ids.new_empty(experts, tokens)
    expert_counts = topk_ids.new_empty(experts)
    block = _SMALL_BLOCK if tokens <= _SMALL_BLOCK else _LARGE_BLOCK
    _moe_align_kernel[(experts,)](
        topk_ids, sorted_token_ids, expert_counts, tokens, top_k, block, num_warps=8
    )
    return sorted_token_ids, expert_counts


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _moe_align_kernel(
    topk_ids: tl.tensor,
    sorted_token_ids: tl.tensor,
    expert_counts: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    expert = tl.program_id(0)
    count = 0
    for start in range(0, tokens, BLOCK):
        token_ids = find_token_ids(topk_ids, expert, start + tl.arange(0, BLOCK), tokens, TOP_K)
        found = (token_ids >= 0).to(tl.int32)
        tl.store(sorted_token_ids + expert * tokens + count + tl.cumsum(found) - 1, token_ids, token_ids >= 0)
        count += tl.sum(found)
    tl.store(expert_counts + expert, count)


@triton.jit
def find_token_ids(
    topk_ids: tl.tensor, expert: tl.tensor, rows: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """For each token in `rows`, the token id with which it selected `expert`, or -1."""
    offs_k = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    token_ids = rows[:, None] * TOP_K + offs_k
    ids = tl.load(topk_ids + token_ids, (rows[:, None] < tokens) & (offs_k < TOP_K), -1)
    return tl.max(tl.where(ids == expert, token_ids, -1), 1)


@triton.jit
def load_token_tile(
    sorted_token_ids: tl.tensor,
    expert_counts: tl.tensor,
    pid_m: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """One M tile's expert and token ids. Past the last tile, the expert is EXPERTS."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tiles = tl.cdiv(tl.load(expert_counts + experts, experts < EXPERTS, 0), BLOCK_M)
    is_earlier = (tl.cumsum(tiles) <= pid_m) & (experts < EXPERTS)
    expert = tl.sum(is_earlier.to(tl.int32))
    offs_m = (pid_m - tl.sum(tl.where(is_earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    count = tl.load(expert_counts + expert, expert < EXPERTS, 0)
    return expert, tl.load(sorted_token_ids + expert * tokens + offs_m, offs_m < count, -1)
