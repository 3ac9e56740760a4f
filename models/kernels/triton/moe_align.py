"""Which pairs of token and choice belong to which expert. -1 stands for no pair."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait

_FEW_TOKENS, _MANY_TOKENS = 256, 2048


def list_pairs(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns each expert's pairs, [experts, tokens], and how many of them there are, [experts]."""
    tokens, top_k = expert_ids.shape
    lists = expert_ids.new_empty(experts, tokens)
    counts = expert_ids.new_empty(experts)
    block = _FEW_TOKENS if tokens <= _FEW_TOKENS else _MANY_TOKENS
    _list_pairs[(experts,)](expert_ids, lists, counts, tokens, top_k, block, num_warps=8)
    return lists, counts


@pdl_kernel
@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(
    expert_ids: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    expert = tl.program_id(0)
    count = 0
    for start in range(0, tokens, BLOCK):
        pairs = find_pairs(expert_ids, expert, start + tl.arange(0, BLOCK), tokens, TOP_K)
        found = (pairs >= 0).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(found) - 1, pairs, pairs >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


@triton.jit
def find_pairs(
    expert_ids: tl.tensor, expert: tl.tensor, rows: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """For each token in `rows`, the pair in which it chose `expert`."""
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    pairs = rows[:, None] * TOP_K + choices
    chosen = tl.load(expert_ids + pairs, (rows[:, None] < tokens) & (choices < TOP_K), -1)
    return tl.max(tl.where(chosen == expert, pairs, -1), 1)


@triton.jit
def listed_pairs(
    lists: tl.tensor,
    counts: tl.tensor,
    tile: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Cuts each list into tiles, and returns one tile's expert and pairs. Past the end, that is EXPERTS."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), ROWS)
    is_earlier = (tl.cumsum(tiles) <= tile) & (experts < EXPERTS)
    expert = tl.sum(is_earlier.to(tl.int32))
    places = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    count = tl.load(counts + expert, expert < EXPERTS, 0)
    return expert, tl.load(lists + expert * tokens + places, places < count, -1)
