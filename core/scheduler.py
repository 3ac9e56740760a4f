"""Continuous batching: which tokens each step computes, and which pages they go into.

`plan` may be called again before the last plan's `commit`, so that a step is prepared while the one
before it runs. It then assumes that every sequence goes on, and `commit` drops the extra token of one
that did not.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from crossfeed.core.errors import RequestError
from crossfeed.core.pages import PagePool
from crossfeed.core.request import Admitted, Event, Finished, Load, Logprobs, Part, Request, Token
from crossfeed.core.sequence import Phase, Plan, Sequence, Work


@dataclass(frozen=True)
class SchedulerLimits:
    page_size: int
    max_context: int
    max_running: int
    max_step_tokens: int
    prefix_caching: bool = True


class Scheduler:
    def __init__(self, limits: SchedulerLimits, pages: int) -> None:
        assert limits.max_context <= pages * limits.page_size, "a request must be able to finish alone"
        self.limits = limits
        self.pool = PagePool(pages)
        self.events: list[Event] = []  # for the caller to take
        self._sequences: dict[int, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, None] = {}  # oldest first
        self._free_slots = list(reversed(range(limits.max_running)))
        self._prefill_tokens = self._generated_tokens = self._preemptions = 0

    def load(self) -> Load:
        return Load(
            running=self.limits.max_running - len(self._free_slots),
            waiting=len(self._waiting),
            pages_held=self.pool.held,
            pages_cached=self.pool.cached,
            pages_free=self.pool.free,
            prefill_tokens=self._prefill_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._preemptions,
        )

    def add(self, request: Request) -> Sequence:
        sequence = Sequence(request)
        if request.id in self._sequences:
            raise RequestError(f"request {request.id} was already submitted")
        if not 0 < len(request.tokens) < sequence.final_length <= self.limits.max_context:
            raise RequestError(
                f"{len(request.tokens)} tokens, growing to {sequence.final_length}, "
                f"do not fit this replica's context of {self.limits.max_context}"
            )
        self._sequences[request.id] = sequence
        self._waiting.append(sequence)
        return sequence

    def close(self, request_id: int) -> None:
        """Ends a request, in any phase. Its pages go back once nothing in flight touches them."""
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        if sequence.phase is Phase.WAITING:
            self._waiting.remove(sequence)
        elif not sequence.pins:
            self._vacate(sequence)
        self._running.pop(sequence, None)
        sequence.phase = Phase.CLOSED

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if sequence.phase is Phase.CLOSED and not sequence.pins:
            self._vacate(sequence)

    def resume(self, sequence: Sequence, first_token: int) -> None:
        """Runs a sequence whose pulled state has been confirmed, from the token that prefill sampled."""
        sequence.begin_at(len(sequence.tokens))
        sequence.tokens.append(first_token)
        self._publish(sequence)
        self._run(sequence)

    def plan(self) -> Plan:
        """Answers in progress come first, then prompts in progress, then new requests."""
        plan = Plan()
        if not self._reserve_next_pages():
            return plan
        budget = self.limits.max_step_tokens
        prompts = []
        for sequence in list(self._running):
            if len(sequence.tokens) - sequence.scheduled > 1:
                prompts.append(sequence)
            elif plan.tokens < budget and sequence.scheduled + 1 < sequence.final_length:
                self._schedule(plan, sequence, 1)
        for sequence in prompts:
            self._schedule_chunk(plan, sequence)
        while self._waiting and plan.tokens < budget and self._admit(self._waiting[0]):
            sequence = self._waiting.popleft()
            if sequence.phase is Phase.RUNNING:
                self._schedule_chunk(plan, sequence)
        return plan

    def commit(self, plan: Plan, token_ids: list[int], logprobs: Mapping[int, Logprobs]) -> None:
        """Takes one token for each of `plan.work`, and logprobs by index."""
        for index, (sequence, position, length, samples) in enumerate(plan.work):
            if sequence.phase is not Phase.CLOSED:
                sequence.computed = position + length
                self._publish(sequence)
                if samples:
                    self._accept(sequence, token_ids[index], logprobs.get(index))
            self.unpin(sequence)

    def _accept(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> None:
        request_id = sequence.request.id
        self._generated_tokens += 1
        self.events.append(Token(request_id, token, logprobs))
        if reason := sequence.append(token):
            self.events.append(Finished(request_id, reason))
            self.close(request_id)

    def _schedule_chunk(self, plan: Plan, sequence: Sequence) -> None:
        length = min(len(sequence.tokens) - sequence.scheduled, self.limits.max_step_tokens - plan.tokens)
        if length:
            self._schedule(plan, sequence, length)

    def _schedule(self, plan: Plan, sequence: Sequence, length: int) -> None:
        position = sequence.scheduled
        sequence.scheduled += length
        sequence.pins += 1
        samples = sequence.scheduled >= len(sequence.tokens)
        (plan.decodes if length == 1 else plan.chunks).append(Work(sequence, position, length, samples))
        plan.tokens += length
        if length > 1 or position < len(sequence.request.tokens):
            self._prefill_tokens += length
        if samples and sequence.request.part is Part.PREFILL:
            del self._running[sequence]
            sequence.phase = Phase.HOLDING

    def _admit(self, sequence: Sequence) -> bool:
        """Reserves the whole prompt, so that a prompt that has begun can always finish."""
        page_size, length = self.limits.page_size, len(sequence.tokens)
        pulls = sequence.request.part is Part.DECODE and not sequence.preempted
        reusable = length if pulls else length - 1  # computing the last token is what yields the next
        prefix = []
        if self.limits.prefix_caching:
            prefix = self.pool.find_prefix(sequence.page_hashes(reusable // page_size, page_size))
        new_pages = length // page_size + 1 - len(prefix)  # with room for the first new token
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        if (
            not self._free_slots
            or self.pool.cost(prefix, new_pages) + len(self._running) > self.pool.available
        ):
            return False

        self.pool.share(prefix)
        sequence.pages = prefix + self.pool.allocate(new_pages)
        sequence.slot = self._free_slots.pop()
        sequence.published = len(prefix)
        sequence.begin_at(len(prefix) * page_size)
        if pulls:
            sequence.phase = Phase.PULLING
        else:
            self._run(sequence)
            if not sequence.preempted:
                self.events.append(Admitted(sequence.request.id, sequence.start))
        return True

    def _reserve_next_pages(self) -> bool:
        """Gives a page to each sequence that has filled its last. False if the step in flight must end first."""
        page_size = self.limits.page_size
        for sequence in [
            s for s in self._running if len(s.pages) * page_size == s.scheduled < s.final_length - 1
        ]:
            while not self.pool.available and sequence.phase is Phase.RUNNING:
                # Prefill has offered its pages to decode, so it must keep them.
                newest = next(s for s in reversed(self._running) if s.request.part is not Part.PREFILL)
                if newest.pins:
                    return False
                self._preempt(newest)
            if sequence.phase is Phase.RUNNING:
                sequence.pages += self.pool.allocate(1)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        del self._running[sequence]
        self._vacate(sequence)
        sequence.phase, sequence.preempted = Phase.WAITING, True
        self._waiting.appendleft(sequence)
        self._preemptions += 1

    def _run(self, sequence: Sequence) -> None:
        sequence.phase = Phase.RUNNING
        self._running[sequence] = None

    def _publish(self, sequence: Sequence) -> None:
        full_pages = sequence.computed // self.limits.page_size
        if full_pages > sequence.published and self.limits.prefix_caching:
            hashes = sequence.page_hashes(full_pages, self.limits.page_size)
            for index in range(sequence.published, full_pages):
                self.pool.publish(sequence.pages[index], hashes[index])
            sequence.published = full_pages

    def _vacate(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.pages = []
