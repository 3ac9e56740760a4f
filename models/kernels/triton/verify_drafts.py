"""Accepting drafts, with a program for each sequence."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.scheduler.sequence import REJECTED
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait

_MAX_ROWS = 32  # of a sequence


def rejection_sample(drawn: Tensor, token_ids: Tensor, sequences: Tensor, outcomes: Tensor) -> Tensor:
    judged = drawn.new_empty(drawn.shape)
    _judge[(len(sequences),)](
        drawn.contiguous(),
        token_ids.contiguous(),
        sequences.contiguous(),
        outcomes,
        judged,
        drawn.shape[1],
        outcomes.stride(0),
        REJECTED,
        _MAX_ROWS,
        num_warps=1,
    )
    return judged


@pdl_kernel
@triton.jit(do_not_specialize=["drawn", "token_ids", "sequences", "outcomes", "row_count", "slot_count"])
def _judge(
    drawn: tl.tensor,
    token_ids: tl.tensor,
    sequences: tl.tensor,
    outcomes: tl.tensor,
    judged: tl.tensor,
    row_count: tl.tensor,
    slot_count: tl.tensor,
    REJECTED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    pdl_wait()
    own = sequences + 4 * tl.program_id(0)
    first, drafts, allowed, slot = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    depths = tl.arange(0, ROWS)
    rows, is_own = first + depths, depths <= drafts
    tokens = tl.load(drawn + rows, is_own, 0)
    goes_on = (depths < allowed) & (tl.load(token_ids + rows + 1, depths < allowed, 0) == tokens)
    accepted = tl.min(tl.where(goes_on, ROWS, depths))
    tl.store(judged + rows, tl.where(depths <= accepted, tokens, REJECTED), is_own)
    tl.store(judged + row_count + rows, tl.load(drawn + row_count + rows, is_own), is_own)
    tl.store(outcomes + slot, drafts - accepted)
    tl.store(outcomes + slot_count + slot, tl.load(drawn + first + accepted))
