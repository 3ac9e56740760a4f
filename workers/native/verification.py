"""Accepts drafts, without leaving the device.

Every row is sampled as if the drafts up to its own were the answer. Noise depends only on the seed, the position
and the token, so a draft is right exactly when it is what the row before it drew.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from crossfeed.core.sequence import REJECTED, Plan
from crossfeed.workers.native.copies import Copier
from crossfeed.workers.native.inputs import Outcomes


class Verification:
    """One step's. A row is a row of its logits: a decode has one for each of its tokens, and a chunk has one."""

    def __init__(self, plan: Plan, packed: Tensor, barred: Collection[int], copier: Copier) -> None:
        """packed: as `Inputs.pack` gave it. The drafts of the `barred` rows are rejected whatever they are."""
        counts = np.array([work.length for work in plan.decodes] + [1] * len(plan.chunks))
        self.rows = [work for work, count in zip(plan.work, counts, strict=True) for _ in range(count)]
        self._token_ids, self.positions, _ = packed[:, : len(plan.decodes) + plan.drafts]
        self._upload, self._barred = copier.upload, barred
        self._lasts = counts.cumsum() - 1  # each sequence's last row
        self._firsts = (self._lasts + 1 - counts).repeat(counts)  # each row's sequence's first

    def count_drafts(self, counts: Tensor, rows: list[int]) -> None:
        """Adds the drafts up to each row's own to `counts`: [len(rows), vocabulary]."""
        sources, is_draft = self._upload(self._drafts_up_to(np.array(rows)))
        counts.scatter_add_(1, (self._token_ids[sources] * is_draft).long(), is_draft)

    def judge(self, drawn: Tensor, slots: Tensor, outcomes: Outcomes) -> Tensor:
        """Returns `drawn`, [token | sound, rows], with REJECTED from each sequence's first wrong draft on."""
        rows, tokens = np.arange(len(self.rows)), drawn[0]
        sources, is_draft = self._upload(self._drafts_up_to(rows))
        is_wrong = self._token_ids[sources] != tokens[sources - 1]
        if self._barred:
            is_wrong |= self._upload(np.isin(rows, list(self._barred)), np.bool_)[sources]
        is_rejected = (is_wrong * is_draft).any(1)

        lasts = self._upload(self._lasts)
        rejected = (is_rejected[sources[lasts]] * is_draft[lasts]).sum(1, dtype=torch.int32)
        outcomes.table[:2, slots[lasts]] = torch.stack([rejected, tokens[lasts - rejected]])
        return torch.stack([tokens.masked_fill(is_rejected, REJECTED), drawn[1]])

    def _drafts_up_to(self, rows: np.ndarray) -> np.ndarray:
        """[the draft's row, or 0 | whether there is one, len(rows), most drafts]"""
        depths = rows - self._firsts[rows]
        back = np.arange(max(depths.max(), 1))
        is_draft = back < depths[:, None]
        return np.stack([(rows[:, None] - back) * is_draft, is_draft])
