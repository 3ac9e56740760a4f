"""Continuous batching: which tokens each step computes, and which pages they go into.

`plan` may be called again before the last plan's `commit`, so that a step is prepared while the one
before it runs. It then assumes that every sequence goes on, and `commit` drops the extra token of one
that did not. It also assumes that every draft is accepted, and `commit` takes back the positions of the rest.
In a pipeline the token must come round first, so the steps in flight take turns among the answers.
"""

from bisect import insort
from collections.abc import Iterable, Mapping
from itertools import count, islice
from operator import attrgetter

from crossfeed.core.errors import RequestError
from crossfeed.core.kv_cache.page_pool import PagePool, StateSnapshots
from crossfeed.core.protocol.request import (
    Admitted,
    DisaggMode,
    EngineOutputs,
    EngineRequest,
    Event,
    Failed,
    Finished,
    Logprobs,
    PromptLogprobs,
    ReplicaLoad,
    TokenOutput,
)
from crossfeed.core.scheduler.drafts import DraftScheduler
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.sequence import (
    PADDING_SLOT,
    REJECTED,
    ScheduledBatch,
    ScheduledSeq,
    Sequence,
    SequenceStatus,
    SnapshotCopy,
)

_TURN = attrgetter("turn")


class Scheduler:
    def __init__(self, limits: SchedulerLimits, pages: int) -> None:
        assert limits.max_context <= pages * limits.page_size, "a request must be able to finish alone"
        self.limits = limits
        self.pool, self._snapshots = self._build_cache(
            pages, range(limits.rings - limits.snapshots, limits.rings)
        )
        self._drafts = DraftScheduler(limits.speculation, self.pool, limits.page_size)
        self.events: list[Event] = []  # until `take_outputs`
        self.quarantined_pages = 0  # held for reads that were given up, and which may not end for long
        self._sequences: dict[int, Sequence] = {}
        self._waiting: list[Sequence] = []  # in turn
        self._arrivals = count()
        self._running: dict[Sequence, None] = {}  # oldest first
        self._free_slots = list(range(limits.max_running, PADDING_SLOT, -1))
        self._prefill_tokens = self._generated_tokens = self._preemptions = 0

    def load(self) -> ReplicaLoad:
        return ReplicaLoad(
            running=self.limits.max_running - len(self._free_slots),
            waiting=len(self._waiting),
            pages_held=self.pool.held,
            pages_cached=self.pool.cached,
            pages_free=self.pool.free,
            prefill_tokens=self._prefill_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._preemptions,
            draft_tokens=self._drafts.verified,
            accepted_draft_tokens=self._drafts.accepted,
        )

    def take_outputs(self) -> EngineOutputs:
        """What has happened since the last call."""
        news = EngineOutputs(self.events, self.load(), self.pool.changes)
        self.events, self.pool.changes = [], []
        return news

    def waiting_tokens(self) -> int:
        """Of prompts that this replica has yet to compute. Safe on any thread."""
        return sum(sequence.uncomputed for sequence in list(self._sequences.values()))

    def add(self, request: EngineRequest, prepared: bool = True) -> Sequence:
        """A request that is not `prepared` waits for `enqueue`, and holds up no other."""
        sequence = Sequence(request, next(self._arrivals), self.limits.speculation.lookahead)
        if request.id in self._sequences:
            raise RequestError(f"request {request.id} was already submitted")
        if not 0 < len(request.tokens) < sequence.final_length <= self.limits.max_context:
            raise RequestError(
                f"{len(request.tokens)} tokens, growing to {sequence.final_length}, "
                f"do not fit this replica's context of {self.limits.max_context}"
            )
        self._sequences[request.id] = sequence
        sequence.status = SequenceStatus.PREPARING
        if prepared:
            self.enqueue(sequence)
        return sequence

    def enqueue(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.WAITING
        insort(self._waiting, sequence, key=_TURN)

    def fail(self, request_id: int, error: RequestError) -> None:
        self.close(request_id)
        self.events.append(Failed(request_id, error.code, str(error)))

    def close(self, request_id: int) -> None:
        """Ends a request, in any phase. Its pages go back once nothing in flight touches them."""
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        if sequence.status is SequenceStatus.WAITING:
            self._waiting.remove(sequence)
        elif not sequence.pins:
            self._vacate(sequence)
        elif sequence.status is SequenceStatus.PULLING and not self.limits.rings:
            self._free_slot(sequence)  # its read may be stalled, and writes only to pages
        self._running.pop(sequence, None)
        sequence.status = SequenceStatus.CLOSED

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if sequence.status is SequenceStatus.CLOSED and not sequence.pins:
            self._vacate(sequence)

    def resume(self, sequence: Sequence, first_token: int) -> None:
        """Runs a sequence whose pulled state has been confirmed, from the token that prefill sampled."""
        sequence.begin_at(len(sequence.tokens))
        sequence.tokens.append(first_token)
        self._publish(sequence)
        self._run(sequence)

    def plan(self) -> ScheduledBatch:
        """Answers in progress come first, then prompts in progress, then new requests of the same priority."""
        plan = ScheduledBatch()
        if not self._reserve_next_pages() or not self._make_way():
            return plan
        budget, stages = self.limits.max_step_tokens, self.limits.pp_size
        max_decodes = min(budget, -(-len(self._running) // stages))
        prompts = []
        for sequence in list(self._running):
            known = len(sequence.tokens) - sequence.scheduled
            if known > 1:
                prompts.append(sequence)
            elif plan.tokens < max_decodes and (
                known == 1 or (stages == 1 and sequence.scheduled + 1 < sequence.final_length)
            ):
                self._schedule(plan, sequence, 1)
        for sequence in sorted(prompts, key=lambda prompt: -prompt.request.priority):
            self._admit_waiting(plan, above=sequence.request.priority)
            self._schedule_chunk(plan, sequence)
        self._admit_waiting(plan)
        if self.limits.speculation.tokens:
            spare = min(budget - plan.tokens, self.limits.max_decode_tokens - len(plan.decodes))
            self._drafts.add_to(plan, spare, len(self._running))
        if self.limits.snapshots:
            self._plan_saves(plan)
        return plan

    def commit(
        self,
        plan: ScheduledBatch,
        token_ids: list[int],
        logprobs: Mapping[int, Logprobs],
        prompt_logprobs: Iterable[Logprobs] = (),
    ) -> None:
        """Takes a token for each of `plan.work` and each draft, logprobs by index, and those of `plan.scored`."""
        scores = iter(prompt_logprobs)
        for work in plan.scored:
            assert work.sequence.prompt_logprobs is not None
            work.sequence.prompt_logprobs[work.position :] = islice(scores, len(work.predicted))
        row, decodes, page_size = 0, len(plan.decodes), self.limits.page_size
        for index, (sequence, _, length, samples) in enumerate(plan.work):
            drafts = length - 1 if index < decodes else 0
            if sequence.status is not SequenceStatus.CLOSED:
                sequence.computed += length - drafts
                if samples:
                    self._accept(sequence, token_ids[row], logprobs.get(row))
                if drafts:
                    self._accept_drafts(sequence, range(row + 1, row + 1 + drafts), token_ids, logprobs)
                if sequence.computed // page_size > sequence.published:
                    self._publish(sequence)
            row += 1 + drafts
            self.unpin(sequence)
        for sequence, position, ring in plan.saves:
            if sequence.computed < position:
                self._snapshots.give_back(ring)
            else:
                self._snapshots.publish(ring, sequence.page_hashes(position // page_size, page_size)[-1])

    def _accept_drafts(
        self, sequence: Sequence, rows: range, token_ids: list[int], logprobs: Mapping[int, Logprobs]
    ) -> None:
        """An accepted draft is the token before it, so its row has the next."""
        before = sequence.computed
        for row in rows:
            if token_ids[row] == REJECTED or sequence.status is SequenceStatus.CLOSED:
                break
            sequence.computed += 1
            self._accept(sequence, token_ids[row], logprobs.get(row))
        self._drafts.settle(sequence, len(rows), sequence.computed - before)

    def _build_cache(self, pages: int, rings: range) -> tuple[PagePool, StateSnapshots]:
        return PagePool(pages), StateSnapshots(rings)

    def _accept(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> None:
        request_id = sequence.request.id
        self._generated_tokens += 1
        if sequence.prompt_logprobs is not None:
            self.events.append(PromptLogprobs(request_id, sequence.prompt_logprobs))
            sequence.prompt_logprobs = None
        self.events.append(TokenOutput(request_id, token, logprobs))
        if reason := sequence.append(token):
            self.events.append(Finished(request_id, reason))
            self.close(request_id)

    def _schedule_chunk(self, plan: ScheduledBatch, sequence: Sequence) -> None:
        end = min(len(sequence.tokens), self._next_snapshot(sequence, sequence.scheduled))
        if length := min(end - sequence.scheduled, self.limits.max_step_tokens - plan.tokens):
            self._schedule(plan, sequence, length)

    def _schedule(self, plan: ScheduledBatch, sequence: Sequence, length: int) -> None:
        position = sequence.scheduled
        sequence.scheduled += length
        sequence.pins += 1
        samples = sequence.scheduled >= len(sequence.tokens)
        work = ScheduledSeq(sequence, position, length, samples)
        (plan.decodes if length == 1 else plan.chunks).append(work)
        if sequence.prompt_logprobs is not None and work.predicted:
            plan.scored.append(work)
        plan.tokens += length
        if length > 1 or position < len(sequence.request.tokens):
            self._prefill_tokens += length
        if samples and sequence.request.disagg_mode is DisaggMode.PREFILL:
            del self._running[sequence]
            sequence.status = SequenceStatus.HOLDING

    def _plan_saves(self, plan: ScheduledBatch) -> None:
        """Work with drafts may or may not reach its snapshot. If it goes past, the ring's slack covers that."""
        for sequence, position, length, _ in plan.work:
            due = self._next_snapshot(sequence, position - plan.unverified_drafts.get(sequence, 0))
            if due <= position + length and (ring := self._snapshots.reserve()) is not None:
                plan.saves.append(SnapshotCopy(sequence, due, ring))

    def _next_snapshot(self, sequence: Sequence, after: int) -> int:
        """At an interval, at the last page edge before the prompt's end, and where prompts are seen to fork."""
        interval, page_size = self.limits.snapshot_interval, self.limits.page_size
        if not interval or not self.limits.prefix_caching:
            return sequence.final_length
        regular = (after // interval + 1) * interval
        last_edge = (len(sequence.request.tokens) - 1) // page_size * page_size
        return min(at for at in (regular, last_edge, sequence.fork) if at > after)

    def _find_prefix(self, sequence: Sequence) -> tuple[list[int], int | None]:
        """Cached pages to start from, and the ring that goes with them. A puller gets its ring from prefill."""
        if not self.limits.prefix_caching:
            return [], None
        hashes = sequence.page_hashes(sequence.reusable // self.limits.page_size, self.limits.page_size)
        prefix = self.pool.find_prefix(hashes)
        if sequence.pulls or not self.limits.snapshot_interval:
            return prefix, None
        sequence.fork = len(prefix) * self.limits.page_size
        pages, ring = self._snapshots.find_latest(hashes[: len(prefix)])
        return prefix[:pages], ring

    def _admit_waiting(self, plan: ScheduledBatch, above: float = float("-inf")) -> None:
        """In turn, but one that cannot fit beside the quarantined pages holds up no other."""
        passed = 0
        while passed < len(self._waiting) and plan.tokens < self.limits.max_step_tokens:
            sequence = self._waiting[passed]
            if sequence.request.priority <= above:
                return
            if self._admit(plan, sequence):
                del self._waiting[passed]
                if sequence.status is SequenceStatus.RUNNING:
                    self._schedule_chunk(plan, sequence)
            elif self._new_pages(sequence, []) > self.pool.size - self.quarantined_pages:
                passed += 1
            else:
                return

    def _new_pages(self, sequence: Sequence, prefix: list[int]) -> int:
        return len(sequence.tokens) // self.limits.page_size + 1 - len(prefix)  # with room for one more token

    def _shortfall(self, sequence: Sequence, prefix: list[int]) -> int:
        """In pages. A spare page for each running sequence keeps a newcomer from being preempted at once."""
        return (
            self.pool.cost(prefix, self._new_pages(sequence, prefix))
            + len(self._running)
            - self.pool.available
        )

    def _admit(self, plan: ScheduledBatch, sequence: Sequence) -> bool:
        """Reserves the whole prompt, so that a prompt that has begun can always finish."""
        if not self._free_slots:
            return False
        prefix, snapshot = self._find_prefix(sequence)
        if self._shortfall(sequence, prefix) > 0:
            return False

        self.pool.share(prefix)
        sequence.pages = prefix + self.pool.allocate(self._new_pages(sequence, prefix))
        sequence.slot = self._free_slots.pop()
        sequence.published = len(prefix)
        sequence.begin_at(len(prefix) * self.limits.page_size)
        if snapshot is not None:
            plan.restores.append(SnapshotCopy(sequence, sequence.start, snapshot))
        if sequence.pulls:
            sequence.status = SequenceStatus.PULLING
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
            while not self.pool.available and sequence.status is SequenceStatus.RUNNING:
                if not self._preempt(self._victims()[0]):
                    return False
            if sequence.status is SequenceStatus.RUNNING:
                sequence.pages += self.pool.allocate(1)
        return True

    def _make_way(self) -> bool:
        """Preempts lower priorities for the next request, if that lets it in. False as for `_reserve_next_pages`."""
        if not self._waiting:
            return True
        newcomer = self._waiting[0]
        victims = self._victims(below=newcomer.request.priority)
        for index, victim in enumerate(victims):
            shortfall = self._shortfall(newcomer, self._find_prefix(newcomer)[0])
            fits = shortfall <= 0 and self._free_slots
            if fits or shortfall > sum(len(sequence.pages) + 1 for sequence in victims[index:]):
                break
            if not self._preempt(victim):
                return False
        return True

    def _victims(self, below: float = float("inf")) -> list[Sequence]:
        """The lowest priority first, then the newest. Prefill has offered its pages to decode, so it keeps them."""
        victims = [
            s
            for s in reversed(self._running)
            if s.request.priority < below and s.request.disagg_mode is not DisaggMode.PREFILL
        ]
        return sorted(victims, key=lambda sequence: sequence.request.priority)

    def _preempt(self, sequence: Sequence) -> bool:
        """False if a step in flight touches it."""
        if sequence.pins:
            return False
        del self._running[sequence]
        self._vacate(sequence)
        sequence.preempted = True
        self.enqueue(sequence)
        self._preemptions += 1
        return True

    def _run(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.RUNNING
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
        sequence.pages = []
        self._free_slot(sequence)

    def _free_slot(self, sequence: Sequence) -> None:
        if sequence.slot != PADDING_SLOT:
            self._free_slots.append(sequence.slot)
            sequence.slot = PADDING_SLOT
