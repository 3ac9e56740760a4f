"""Block-sparse attention: choosing blocks of the context, and attending within them."""

from torch import Tensor

from crossfeed.models.batch import Batch
from crossfeed.models.kernels.blocks import BlockChoice
from crossfeed.models.kernels.triton.attention.by_token import Keys, attend_by_token
from crossfeed.models.kernels.triton.selection import select
from crossfeed.models.kernels.triton.selection.scores import Scoring


def select_blocks(queries: Tensor, cache: Tensor, batch: Batch, scale: float, rule: BlockChoice) -> Tensor:
    return select(queries, cache, batch, Scoring(blocks=rule, scale=scale), rule.top_k)


def attend_to_blocks(
    queries: Tensor, cache: Tensor, batch: Batch, scale: float, blocks: Tensor, block_size: int
) -> Tensor:
    size = queries.shape[2]
    keys = Keys(cache, value_start=size, value_width=size, chosen=blocks, block_size=block_size)
    return attend_by_token(queries, keys, batch, scale).output
