"""Speculative decoding in the scheduler: n-gram lookup, and how many drafts each sequence verifies in a step.

Drafts use only what a batch leaves over: no request waits or is preempted for their tokens or their pages, and
they give way to keep a step in its CUDA graph.
"""

from bisect import bisect_left
from collections import abc

import numpy as np

from crossfeed.core.kv_cache.page_pool import PagePool
from crossfeed.core.protocol.request import DisaggMode
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.sequence import ScheduledBatch, Sequence
from crossfeed.core.scheduler.speculation import DraftTokens

MIN_NGRAM, MAX_NGRAM = 2, 8  # tokens


def continuation(tokens: abc.Sequence[int], count: int) -> list[int]:
    """Proposes n-gram drafts: what followed the longest earlier match of the last tokens. Empty without a match."""
    text = np.asarray(tokens)
    ends = np.flatnonzero(text[:-1] == text[-1])  # where the earlier occurrences end
    matched, ending = 1, tokens[-MAX_NGRAM:]
    while len(ends):
        end = int(ends[-1]) + 1
        if tokens[max(end - MAX_NGRAM, 0) : end] == ending:  # the usual case while the output copies text
            matched = MAX_NGRAM
            break
        ends = ends[ends >= matched]
        if not len(ends := ends[text[ends - matched] == text[-1 - matched]]):
            break
        matched += 1
    if matched < MIN_NGRAM:
        return []
    return [tokens[end + index % (len(tokens) - end)] for index in range(count)]  # a short period repeats


class DraftScheduler:
    def __init__(self, limits: SchedulerLimits, pool: PagePool) -> None:
        self._limits = limits
        self._config = limits.speculation
        self._pool = pool
        self._page_size = limits.page_size
        self.verified = self.accepted = 0  # since the start

    def add_to(self, batch: ScheduledBatch, running: int) -> None:
        """Appends drafts to the batch's decodes, and asks a draft model for the next step's drafts."""
        spare_tokens = self._spare_tokens(batch)
        for index, seq in enumerate(batch.decodes):
            sequence = seq.sequence
            if sequence.unverified:
                batch.unverified_drafts[sequence] = sequence.unverified
            if running > self._config.max_batch or not self._is_decoding(sequence):
                continue
            if count := self._reserve(
                sequence, self._available_drafts(sequence, spare_tokens - batch.drafts), running
            ):
                batch.decodes[index] = seq._replace(length=1 + count)
                batch.tokens += count
                batch.drafts += count
                sequence.scheduled += count
                sequence.unverified += count
        if self._config.has_model:
            self._request_model_drafts(batch, running)

    def settle(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        """Records a step's verification, and frees the positions of the rejected drafts."""
        sequence.scheduled -= drafts - accepted
        sequence.unverified -= drafts
        sequence.acceptance.record(drafts, accepted)
        self.verified += drafts
        self.accepted += accepted

    def _spare_tokens(self, batch: ScheduledBatch) -> int:
        limits = self._limits
        spare = min(limits.max_step_tokens - batch.tokens, limits.max_decode_tokens - len(batch.decodes))

        def fits_graph(drafts: int) -> bool:
            padding = batch.padding_with(drafts, limits)
            return padding is not None and batch.tokens + drafts + padding <= limits.max_graph_tokens

        if not fits_graph(0) or fits_graph(spare):
            return spare
        return bisect_left(range(1, spare), True, key=lambda drafts: not fits_graph(drafts))

    @staticmethod
    def _is_decoding(sequence: Sequence) -> bool:
        """Whether the scheduled token is the sequence's latest, and past its prompt."""
        return sequence.scheduled >= max(len(sequence.tokens), len(sequence.request.tokens) + 1)

    def _available_drafts(self, sequence: Sequence, spare_tokens: int) -> int:
        """How many drafts the sequence can verify in this step. N-gram drafts are looked up here."""
        limit = min(spare_tokens, sequence.final_length - 1 - sequence.scheduled)
        if self._config.has_model:
            return min(sequence.num_model_drafts, limit)
        if not (count := min(sequence.acceptance.next_count(self._config), limit)):
            return 0
        # The drafts also span the step in flight, since the host does not know where that will end.
        known = len(sequence.tokens)
        sequence.draft_tokens = DraftTokens(
            known, continuation(sequence.tokens, sequence.scheduled + count - known)
        )
        return count if sequence.draft_tokens.tokens else 0

    def _request_model_drafts(self, batch: ScheduledBatch, running: int) -> None:
        """Sets how many drafts the draft model proposes."""
        for sequence, _, _, samples in batch.work:
            sequence.num_model_drafts, left = 0, sequence.final_length - 2 - sequence.scheduled
            continues = samples and left > 0 and sequence.request.disagg_mode is not DisaggMode.PREFILL
            if not continues or running > self._config.max_batch:
                continue
            if wanted := min(sequence.acceptance.next_count(self._config), left):
                sequence.num_model_drafts = self._reserve_draft_kv(batch, sequence, wanted, running)
            if sequence.num_model_drafts:
                batch.drafting.append(sequence)
        batch.draft_rows = self._config.draft_rows(len(batch.drafting))

    def _reserve_draft_kv(self, batch: ScheduledBatch, sequence: Sequence, wanted: int, running: int) -> int:
        """Returns for how many drafts the draft model's KV has room. A block is whole, however few are wanted."""
        if not (size := self._config.block_size):
            return 1 + self._reserve(sequence, wanted - 1, running)  # the last draft needs no entry
        fits = self._limits.fits_block(sequence.scheduled, len(batch.drafting))
        return wanted if fits and self._reserve(sequence, size, running) == size else 0

    def _reserve(self, sequence: Sequence, count: int, running: int) -> int:
        """Returns for how many of `count` more positions it has pages. One is left for each running sequence."""
        missing = -(-(sequence.scheduled + count) // self._page_size) - len(sequence.pages)
        if 0 < missing <= self._pool.available - running:
            sequence.pages += self._pool.allocate(missing)
        return min(count, len(sequence.pages) * self._page_size - sequence.scheduled)
