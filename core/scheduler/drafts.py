"""Which sequences verify drafts in a step, and how many.

Drafts take what a plan leaves over: no request waits or is preempted for their tokens or their pages.
"""

from collections import abc

import numpy as np

from crossfeed.core.kv_cache.page_pool import PagePool
from crossfeed.core.protocol.request import DisaggMode
from crossfeed.core.scheduler.sequence import ScheduledBatch, Sequence
from crossfeed.core.scheduler.speculation import DraftTokens, SpeculativeConfig

SHORTEST_MATCH, LONGEST_MATCH = 2, 8  # tokens


def continuation(tokens: abc.Sequence[int], count: int) -> list[int]:
    """What followed when the text last ended as it does now. The longest match wins. Empty if there is none."""
    text = np.asarray(tokens)
    ends = np.flatnonzero(text[:-1] == text[-1])  # where the earlier occurrences end
    matched, ending = 1, tokens[-LONGEST_MATCH:]
    while len(ends):
        end = int(ends[-1]) + 1
        if tokens[max(end - LONGEST_MATCH, 0) : end] == ending:  # as it is while an answer copies
            matched = LONGEST_MATCH
            break
        ends = ends[ends >= matched]
        if not len(ends := ends[text[ends - matched] == text[-1 - matched]]):
            break
        matched += 1
    if matched < SHORTEST_MATCH:
        return []
    return [tokens[end + index % (len(tokens) - end)] for index in range(count)]  # a short period repeats


class DraftScheduler:
    def __init__(self, settings: SpeculativeConfig, pool: PagePool, page_size: int) -> None:
        self._settings = settings
        self._pool = pool
        self._page_size = page_size
        self.verified = self.accepted = 0  # since the start

    def add_to(self, plan: ScheduledBatch, spare_tokens: int, running: int) -> None:
        """Lengthens the plan's decodes, and asks a draft model for the next step's drafts."""
        for index, work in enumerate(plan.decodes):
            sequence = work.sequence
            if sequence.unverified:
                plan.unverified_drafts[sequence] = sequence.unverified
            if running > self._settings.max_batch or not self._is_answering(sequence):
                continue
            if count := self._reserve(sequence, self._at_hand(sequence, spare_tokens - plan.drafts), running):
                plan.decodes[index] = work._replace(length=1 + count)
                plan.tokens += count
                plan.drafts += count
                sequence.scheduled += count
                sequence.unverified += count
        if self._settings.has_model:
            self._order(plan, running)

    def settle(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        """A step has verified the drafts. The positions of those that it rejected are free again."""
        sequence.scheduled -= drafts - accepted
        sequence.unverified -= drafts
        sequence.acceptance.record(drafts, accepted)
        self.verified += drafts
        self.accepted += accepted

    @staticmethod
    def _is_answering(sequence: Sequence) -> bool:
        """Its planned token is its latest, and is not the prompt's."""
        return sequence.scheduled >= max(len(sequence.tokens), len(sequence.request.tokens) + 1)

    def _at_hand(self, sequence: Sequence, spare_tokens: int) -> int:
        """How many drafts it has to verify."""
        most = min(spare_tokens, sequence.final_length - 1 - sequence.scheduled)
        if self._settings.has_model:
            return min(sequence.drafted, most)
        if not (count := min(sequence.acceptance.next_count(self._settings), most)):
            return 0
        # The guesses also span the step in flight, since the host does not know where that will end.
        known = len(sequence.tokens)
        sequence.guesses = DraftTokens(
            known, continuation(sequence.tokens, sequence.scheduled + count - known)
        )
        return count if sequence.guesses.tokens else 0

    def _order(self, plan: ScheduledBatch, running: int) -> None:
        """Each draft but the last gets an entry in the draft model's state."""
        for sequence, _, _, samples in plan.work:
            sequence.drafted, left = 0, sequence.final_length - 2 - sequence.scheduled
            goes_on = samples and left > 0 and sequence.request.disagg_mode is not DisaggMode.PREFILL
            if not goes_on or running > self._settings.max_batch:
                continue
            if wanted := min(sequence.acceptance.next_count(self._settings), left):
                sequence.drafted = 1 + self._reserve(sequence, wanted - 1, running)
                plan.drafting.append(sequence)

    def _reserve(self, sequence: Sequence, count: int, running: int) -> int:
        """For how many more positions it has pages. A page is left for each running sequence."""
        missing = -(-(sequence.scheduled + count) // self._page_size) - len(sequence.pages)
        if 0 < missing <= self._pool.available - running:
            sequence.pages += self._pool.allocate(missing)
        return min(count, len(sequence.pages) * self._page_size - sequence.scheduled)
