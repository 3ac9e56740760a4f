"""Verifies draft tokens on the device.

Every row is sampled as if the drafts up to its own had been accepted. The noise depends only on the seed, the
position and the token, so a draft is accepted exactly when it equals what the row before it sampled.
"""

from collections.abc import Collection

import numpy as np
from torch import Tensor

from crossfeed.core.scheduler.sequence import ScheduledBatch, ScheduledSeq
from crossfeed.models.kernels.verify_drafts import rejection_sample
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.inputs import LastTokens


class RejectionSampler:
    """Verifies one step's drafts. Of the logits' rows, a decode has one for each token, and a chunk has one."""

    def __init__(
        self, batch: ScheduledBatch, packed: Tensor, disallowed: Collection[int], copier: Copier
    ) -> None:
        """packed: from `InputBuilder.pack`. The drafts of the `disallowed` rows are always rejected."""
        self._token_ids, self.positions, _ = packed[:, : len(batch.decodes) + batch.drafts]
        self._upload = copier.upload
        self.rows: list[ScheduledSeq] = []
        self._depths: list[int] = []  # each row's, after its sequence's first
        self._sequences = []  # as `rejection_sample` takes them
        for index, seq in enumerate(batch.work):
            first, drafts = len(self.rows), seq.length - 1 if index < len(batch.decodes) else 0
            allowed = next((count for count in range(drafts) if first + count + 1 in disallowed), drafts)
            self._sequences.append((first, drafts, allowed, seq.sequence.slot))
            self.rows += [seq] * (1 + drafts)
            self._depths += range(1 + drafts)

    def count_drafts(self, counts: Tensor, rows: list[int]) -> None:
        """Adds the drafts up to each row's own to `counts`: [len(rows), vocabulary]."""
        depths = np.array(self._depths)[rows]
        back = np.arange(max(depths.max(), 1))
        exists = back < depths[:, None]
        sources, is_draft = self._upload([(np.array(rows)[:, None] - back) * exists, exists])
        counts.scatter_add_(1, (self._token_ids[sources] * is_draft).long(), is_draft)

    def verify(self, drawn: Tensor, last_tokens: LastTokens) -> Tensor:
        """Returns `drawn`, [token | finite, rows], with REJECTED from each sequence's first wrong draft on."""
        return rejection_sample(drawn, self._token_ids, self._upload(self._sequences), last_tokens.table[:2])
