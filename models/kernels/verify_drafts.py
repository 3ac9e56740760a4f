"""Accepting drafts."""

import torch
from torch import Tensor

from crossfeed.core.scheduler.sequence import REJECTED
from crossfeed.models.kernels.dispatch import triton_on_gpu


@triton_on_gpu
def rejection_sample(drawn: Tensor, token_ids: Tensor, sequences: Tensor, outcomes: Tensor) -> Tensor:
    """A sequence's rows have its latest token and then its drafts. A draft is right if the row before drew it.

    drawn: [token | sound, rows]; token_ids: [rows], up to the last draft's
    sequences: [sequences, first row | drafts | how many of them may be accepted | slot]
    outcomes: [drafts rejected | last token that stands, slots], which is updated
    Returns `drawn`, with REJECTED from each sequence's first wrong draft on. All are int32.
    """
    judged, tokens, inputs = drawn.clone(), drawn[0].tolist(), token_ids.tolist()
    for first, drafts, allowed, slot in sequences.tolist():
        last = first
        while last < first + allowed and inputs[last + 1] == tokens[last]:
            last += 1
        judged[0, last + 1 : first + drafts + 1] = REJECTED
        outcomes[:, slot] = torch.tensor([first + drafts - last, tokens[last]])
    return judged
