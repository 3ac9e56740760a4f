"""Accepts drafts, without leaving the device.

Every row is sampled as if the drafts up to its own were the answer. Noise depends only on the seed, the position
and the token, so a draft is right exactly when it is what the row before it drew.
"""

from collections.abc import Collection

import numpy as np
from torch import Tensor

from crossfeed.core.scheduler.sequence import ScheduledBatch, ScheduledSeq
from crossfeed.models.kernels.verify_drafts import rejection_sample
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.inputs import LastTokens


class Verification:
    """One step's. A row is a row of its logits: a decode has one for each of its tokens, and a chunk has one."""

    def __init__(self, plan: ScheduledBatch, packed: Tensor, barred: Collection[int], copier: Copier) -> None:
        """packed: as `Inputs.pack` gave it. The drafts of the `barred` rows are rejected whatever they are."""
        self._token_ids, self.positions, _ = packed[:, : len(plan.decodes) + plan.drafts]
        self._upload = copier.upload
        self.rows: list[ScheduledSeq] = []
        self._depths: list[int] = []  # each row's, after its sequence's first
        self._sequences = []  # as `rejection_sample` takes them
        for index, work in enumerate(plan.work):
            first, drafts = len(self.rows), work.length - 1 if index < len(plan.decodes) else 0
            allowed = next((count for count in range(drafts) if first + count + 1 in barred), drafts)
            self._sequences.append((first, drafts, allowed, work.sequence.slot))
            self.rows += [work] * (1 + drafts)
            self._depths += range(1 + drafts)

    def count_drafts(self, counts: Tensor, rows: list[int]) -> None:
        """Adds the drafts up to each row's own to `counts`: [len(rows), vocabulary]."""
        depths = np.array(self._depths)[rows]
        back = np.arange(max(depths.max(), 1))
        exists = back < depths[:, None]
        sources, is_draft = self._upload([(np.array(rows)[:, None] - back) * exists, exists])
        counts.scatter_add_(1, (self._token_ids[sources] * is_draft).long(), is_draft)

    def judge(self, drawn: Tensor, outcomes: LastTokens) -> Tensor:
        """Returns `drawn`, [token | sound, rows], with REJECTED from each sequence's first wrong draft on."""
        return rejection_sample(drawn, self._token_ids, self._upload(self._sequences), outcomes.table[:2])
