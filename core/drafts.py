"""Which sequences verify drafts in a step, and how many.

Drafts take what a plan leaves over: no request waits or is preempted for their tokens or their pages.
"""

from crossfeed.core.ngram import continuation
from crossfeed.core.pages import PagePool
from crossfeed.core.sequence import Plan, Sequence
from crossfeed.core.speculation import Guesses, Speculation


class Drafts:
    def __init__(self, settings: Speculation, pool: PagePool, page_size: int) -> None:
        self._settings = settings
        self._pool = pool
        self._page_size = page_size
        self.verified = self.accepted = 0  # since the start

    def add_to(self, plan: Plan, spare_tokens: int, running: int) -> None:
        """Lengthens the plan's decodes."""
        for index, work in enumerate(plan.decodes):
            sequence = work.sequence
            if sequence.unverified:
                plan.doubts[sequence] = sequence.unverified
            if running > self._settings.max_batch or not self._is_answering(sequence):
                continue
            sequence.acceptance.fade()
            wanted = sequence.acceptance.worthwhile(self._settings)
            count = min(wanted, spare_tokens - plan.drafts, sequence.final_length - 1 - sequence.scheduled)
            if count > 0 and self._guess(sequence, count):
                count = self._reserve(sequence, count, running)
                plan.decodes[index] = work._replace(length=1 + count)
                plan.tokens += count
                plan.drafts += count
                sequence.scheduled += count
                sequence.unverified += count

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

    @staticmethod
    def _guess(sequence: Sequence, count: int) -> bool:
        """The guesses also span the step in flight, since the host does not know where that will end."""
        known = len(sequence.tokens)
        sequence.guesses = Guesses(known, continuation(sequence.tokens, sequence.scheduled + count - known))
        return bool(sequence.guesses.tokens)

    def _reserve(self, sequence: Sequence, count: int, running: int) -> int:
        """For how many more positions it has pages. A page is left for each running sequence."""
        missing = -(-(sequence.scheduled + count) // self._page_size) - len(sequence.pages)
        if 0 < missing <= self._pool.available - running:
            sequence.pages += self._pool.allocate(missing)
        return min(count, len(sequence.pages) * self._page_size - sequence.scheduled)
