"""Verifies draft tokens, with one program per sequence."""

import triton
import triton.language as tl
from torch import Tensor

from crossfeed.core.scheduler.sequence import REJECTED
from crossfeed.models.kernels.triton.pdl import pdl_kernel, pdl_wait

_MAX_ROWS = 32  # of a sequence


def rejection_sample(sampled: Tensor, token_ids: Tensor, sequences: Tensor, outcomes: Tensor) -> Tensor:
    verified = sampled.new_empty(sampled.shape)
    _rejection_sample_kernel[(len(sequences),)](
        sampled.contiguous(),
        token_ids.contiguous(),
        sequences.contiguous(),
        outcomes,
        verified,
        sampled.shape[1],
        outcomes.stride(0),
        REJECTED,
        _MAX_ROWS,
        num_warps=1,
    )
    return verified


@pdl_kernel
@triton.jit(do_not_specialize=["sampled", "token_ids", "sequences", "outcomes", "row_count", "slot_count"])
def _rejection_sample_kernel(
    sampled: tl.tensor,
    token_ids: tl.tensor,
    sequences: tl.tensor,
    outcomes: tl.tensor,
    verified: tl.tensor,
    row_count: tl.tensor,
    slot_count: tl.tensor,
    REJECTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    sequence = sequences + 4 * tl.program_id(0)
    first = tl.load(sequence)
    drafts = tl.load(sequence + 1)
    allowed = tl.load(sequence + 2)
    slot = tl.load(sequence + 3)
    offs = tl.arange(0, BLOCK)
    rows, row_mask = first + offs, offs <= drafts
    tokens = tl.load(sampled + rows, row_mask, 0)
    matches = (offs < allowed) & (tl.load(token_ids + rows + 1, offs < allowed, 0) == tokens)
    accepted = tl.min(tl.where(matches, BLOCK, offs))
    tl.store(verified + rows, tl.where(offs <= accepted, tokens, REJECTED), row_mask)
    tl.store(verified + row_count + rows, tl.load(sampled + row_count + rows, row_mask), row_mask)
    tl.store(outcomes + slot, drafts - accepted)
    tl.store(outcomes + slot_count + slot, tl.load(sampled + first + accepted))
