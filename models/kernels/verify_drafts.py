"""Verifies draft tokens for speculative decoding."""

import torch
from torch import Tensor

from crossfeed.core.scheduler.sequence import REJECTED
from crossfeed.models.kernels.dispatch import dispatch_by_device


@dispatch_by_device
def rejection_sample(sampled: Tensor, token_ids: Tensor, sequences: Tensor, outcomes: Tensor) -> Tensor:
    """Accepts each draft that the row before it sampled. A sequence's rows are its latest token, then its drafts.

    sampled: [token | valid, rows]; token_ids: [rows], up to the last draft's
    sequences: [sequences, first row | drafts | how many of them may be accepted | slot]
    outcomes: [drafts rejected | last accepted token, slots], which is updated
    Returns `sampled`, with REJECTED from each sequence's first wrong draft on. All are int32.
    """
    verified, tokens, inputs = sampled.clone(), sampled[0].tolist(), token_ids.tolist()
    for first, drafts, allowed, slot in sequences.tolist():
        last = first
        while last < first + allowed and inputs[last + 1] == tokens[last]:
            last += 1
        verified[0, last + 1 : first + drafts + 1] = REJECTED
        outcomes[:, slot] = torch.tensor([first + drafts - last, tokens[last]])
    return verified
