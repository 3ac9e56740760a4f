"""The engine's scheduler, with a way through steps in which nothing is decided."""

from array import array

from crossfeed.core.kv_cache.cpu_offload import NO_HOST_TIER, HostSize
from crossfeed.core.protocol.events import Finished, FinishReason
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.sequence import ScheduledBatch, Sequence
from crossfeed.core.scheduler.tiered_scheduler import TieredScheduler

TOKEN = 0  # what every simulated step samples


class SkippingScheduler(TieredScheduler):
    """Its own methods may be called only while no step is in flight."""

    def __init__(
        self, limits: SchedulerLimits, pages: int, host: HostSize = NO_HOST_TIER, spare_pages: float = 1.0
    ) -> None:
        """Admission leaves `spare_pages` for each running sequence: less than one where pages are enlarged."""
        super().__init__(limits, pages, host)
        self._spare_pages = spare_pages

    def _shortfall(self, sequence: Sequence, prefix: list[int]) -> int:
        return super()._shortfall(sequence, prefix) - int(len(self._running) * (1 - self._spare_pages))

    def admit_pulls(self) -> None:
        """What `plan` would do first for requests that need no computing to begin."""
        for sequence in self._waiting.in_order():
            if not (sequence.pulls and self._admit(ScheduledBatch(), sequence)):
                return
            self._waiting.remove(sequence)

    def steady_steps(self, most: int) -> tuple[int, int, int]:
        """How many steps would only decode, until an answer ends; with their decodes and the first one's context."""
        self.cache.save_ahead(self._kept_ready)
        if self._waiting and self._first_with_victims():
            return 0, 0, 0
        for newcomer in self._waiting.heads() if self._free_slots else ():
            if self._shortfall(newcomer, self._find_prefix(newcomer)[0]) <= 0:
                return 0, 0, 0
        decodes, context, steps = len(self._running), 0, most
        for sequence in self._running:
            length = len(sequence.tokens)
            if length - sequence.scheduled > 1 or length == len(sequence.request.tokens):
                return 0, 0, 0
            context += length
            if sequence.final_length - length < steps:
                steps = sequence.final_length - length
        if decodes > self.limits.max_step_tokens:
            return 0, 0, 0
        if decodes and (pages_each := self.pool.available // decodes) * self.limits.page_size < steps:
            size = self.limits.page_size
            room = min(len(sequence.pages) * size - sequence.scheduled for sequence in self._running)
            steps = min(steps, room + pages_each * size)
        return steps, decodes, context

    def skip_steps(self, steps: int) -> None:
        """As so many rounds of `plan` and `commit`, but with no Token events. At most `steady_steps`."""
        sampled, page_size = array("i", [TOKEN]) * steps, self.limits.page_size
        self._generated_tokens += steps * len(self._running)
        self._eager_steps += steps if self._running else 0
        ended = []
        for sequence in self._running:
            sequence.tokens += sampled
            sequence.account.charge(steps)
            computed = sequence.computed = sequence.scheduled = sequence.scheduled + steps
            if computed % page_size <= steps:
                if (missing := -(-computed // page_size) - len(sequence.pages)) > 0:
                    sequence.pages += self.pool.allocate(missing)
                self._publish(sequence)
            if computed + 1 == sequence.final_length:
                ended.append(sequence.request.id)
        for request_id in ended:
            self.events.append(Finished(request_id, FinishReason.LENGTH))
            self.close(request_id)
