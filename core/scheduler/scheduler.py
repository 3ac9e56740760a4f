"""Continuous batching with chunked prefill: which tokens each step computes, and which KV pages they go into.

Scheduling overlaps the forward pass: `plan` may be called again before the previous batch's `commit`. It then
assumes that no sequence finishes, and `commit` drops the extra token of a sequence that did. It also assumes that
every draft is accepted, and `commit` rolls back the positions of rejected drafts. Under PP a sampled token must
first return from the last stage, so the decodes are split among the steps in flight.
"""

from collections.abc import Iterable, Mapping
from itertools import count, islice

from crossfeed.core.errors import RequestError
from crossfeed.core.kv_cache.page_pool import PagePool, StateSnapshots
from crossfeed.core.protocol.events import PackedLogprobs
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
from crossfeed.core.scheduler.fair_queue import FairQueue, TenantAccount, precedence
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


class Scheduler:
    def __init__(self, limits: SchedulerLimits, pages: int) -> None:
        assert limits.max_context <= pages * limits.page_size, "a request must be able to finish alone"
        self.limits = limits
        self.pool, self._snapshots = self._build_cache(
            pages, range(limits.rings - limits.snapshots, limits.rings)
        )
        self._drafts = DraftScheduler(limits, self.pool)
        self.events: list[Event] = []  # until `take_outputs`
        self.quarantined_pages = 0  # held by abandoned KV reads, which may take long to end
        self._sequences: dict[int, Sequence] = {}
        self._waiting: FairQueue[Sequence] = FairQueue()
        self._arrivals = count()
        self._running: dict[Sequence, None] = {}  # oldest first
        self._free_slots = list(range(limits.max_running, PADDING_SLOT, -1))
        self._prefill_tokens = self._generated_tokens = self._preemptions = 0
        self._graph_steps = self._eager_steps = 0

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
            graph_steps=self._graph_steps,
            eager_steps=self._eager_steps,
        )

    def take_outputs(self) -> EngineOutputs:
        """Returns the events and prefix cache changes since the last call, with the current load."""
        outputs = EngineOutputs(self.events, self.load(), self.pool.changes)
        self.events, self.pool.changes = [], []
        return outputs

    def waiting_tokens(self) -> int:
        """The prompt tokens that this replica has yet to compute. Safe on any thread."""
        return sum(sequence.uncomputed for sequence in list(self._sequences.values()))

    def add(self, request: EngineRequest, prepared: bool = True) -> Sequence:
        """Queues a request. Unless `prepared`, it waits for `enqueue`, and blocks no other request."""
        sequence = Sequence(request, next(self._arrivals), self.limits.speculation.lookahead)
        if request.id in self._sequences:
            raise RequestError(f"request {request.id} was already submitted")
        if not 0 < len(request.tokens) < sequence.final_length <= self.limits.max_context:
            raise RequestError(
                f"{len(request.tokens)} tokens, growing to {sequence.final_length}, "
                f"do not fit this replica's context of {self.limits.max_context}"
            )
        self._sequences[request.id] = sequence
        sequence.account = self._waiting.open(request.tenant)
        sequence.status = SequenceStatus.PREPARING
        if prepared:
            self.enqueue(sequence)
        return sequence

    def enqueue(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.WAITING
        self._waiting.add(sequence)

    def fail(self, request_id: int, error: RequestError) -> None:
        self.close(request_id)
        self.events.append(Failed(request_id, error.code, str(error)))

    def close(self, request_id: int) -> None:
        """Ends a request, in any status. Its pages are freed once no step or read in flight touches them."""
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        if sequence.status is SequenceStatus.WAITING:
            self._waiting.remove(sequence)
        elif not sequence.pins:
            self._release(sequence)
        elif sequence.status is SequenceStatus.PULLING and not self.limits.rings:
            self._free_slot(sequence)  # its read may be stalled, and writes only to pages
        self._running.pop(sequence, None)
        self._waiting.close(sequence.request.tenant)
        sequence.status = SequenceStatus.CLOSED

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if sequence.status is SequenceStatus.CLOSED and not sequence.pins:
            self._release(sequence)

    def resume(self, sequence: Sequence, first_token: int) -> None:
        """Starts decoding a sequence whose KV handoff has ended, from the token that prefill sampled."""
        sequence.begin_at(len(sequence.tokens))
        sequence.tokens.append(first_token)
        self._publish(sequence)
        self._run(sequence)

    def plan(self) -> ScheduledBatch:
        """Schedules a step: decodes first, then prompts by `precedence`. Among equals, a prompt in progress leads."""
        batch = ScheduledBatch()
        if not self._reserve_next_pages() or not self._preempt_for_priority():
            return batch
        budget, pp_size = self.limits.max_step_tokens, self.limits.pp_size
        max_decodes = min(budget, -(-len(self._running) // pp_size))
        prompts = []
        for sequence in list(self._running):
            known = len(sequence.tokens) - sequence.scheduled
            if known > 1:
                prompts.append(sequence)
            elif batch.tokens < max_decodes and (
                known == 1 or (pp_size == 1 and sequence.scheduled + 1 < sequence.final_length)
            ):
                self._schedule(batch, sequence, 1)
        for sequence in sorted(prompts, key=precedence):
            self._admit_waiting(batch, ahead_of=sequence)
            self._schedule_chunk(batch, sequence)
        self._admit_waiting(batch)
        if self.limits.speculation.tokens:
            self._drafts.add_to(batch, len(self._running))
        if self.limits.snapshots:
            self._plan_saves(batch)
        if batch.chunks:
            batch.chunk_padding = batch.padding_with(batch.drafts, self.limits)
        return batch

    def commit(
        self,
        batch: ScheduledBatch,
        token_ids: list[int],
        logprobs: Mapping[int, Logprobs],
        prompt_logprobs: Iterable[bytes] = (),
    ) -> None:
        """Applies a step's output: a token per sequence and draft, logprobs by row, and `batch.scored`'s, packed."""
        if batch.tokens:
            self._graph_steps += batch.in_graph
            self._eager_steps += not batch.in_graph
        scores = iter(prompt_logprobs)
        for seq in batch.scored:
            assert seq.sequence.prompt_logprobs is not None
            seq.sequence.prompt_logprobs[seq.position :] = islice(scores, len(seq.predicted))
        row, decodes, page_size = 0, len(batch.decodes), self.limits.page_size
        for index, (sequence, _, length, samples) in enumerate(batch.work):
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
        for sequence, position, ring in batch.saves:
            if sequence.computed < position:
                self._snapshots.release(ring)
            else:
                self._snapshots.publish(ring, sequence.page_hashes(position // page_size, page_size)[-1])

    def _accept_drafts(
        self, sequence: Sequence, rows: range, token_ids: list[int], logprobs: Mapping[int, Logprobs]
    ) -> None:
        """Appends the tokens sampled after each accepted draft. The draft itself equals the token before."""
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
            self.events.append(PromptLogprobs(request_id, PackedLogprobs(sequence.prompt_logprobs)))
            sequence.prompt_logprobs = None
        self.events.append(TokenOutput(request_id, token, logprobs))
        if reason := sequence.append(token):
            self.events.append(Finished(request_id, reason))
            self.close(request_id)

    def _schedule_chunk(self, batch: ScheduledBatch, sequence: Sequence) -> None:
        end = min(len(sequence.tokens), self._next_snapshot(sequence, sequence.scheduled))
        if length := min(end - sequence.scheduled, self.limits.max_step_tokens - batch.tokens):
            self._schedule(batch, sequence, length)

    def _schedule(self, batch: ScheduledBatch, sequence: Sequence, length: int) -> None:
        position = sequence.scheduled
        sequence.scheduled += length
        sequence.pins += 1
        samples = sequence.scheduled >= len(sequence.tokens)
        seq = ScheduledSeq(sequence, position, length, samples)
        (batch.decodes if length == 1 else batch.chunks).append(seq)
        if sequence.prompt_logprobs is not None and seq.predicted:
            batch.scored.append(seq)
        batch.tokens += length
        sequence.account.charge(length)
        if length > 1 or position < len(sequence.request.tokens):
            self._prefill_tokens += length
        if samples and sequence.request.disagg_mode is DisaggMode.PREFILL:
            del self._running[sequence]
            sequence.status = SequenceStatus.HOLDING

    def _plan_saves(self, batch: ScheduledBatch) -> None:
        """Schedules state snapshots. Drafts may stop short of a snapshot or pass it; `ring_slack` covers the excess."""
        for sequence, position, length, _ in batch.work:
            due = self._next_snapshot(sequence, position - batch.unverified_drafts.get(sequence, 0))
            if due <= position + length and (ring := self._snapshots.reserve()) is not None:
                batch.saves.append(SnapshotCopy(sequence, due, ring))

    def _next_snapshot(self, sequence: Sequence, after: int) -> int:
        """The next snapshot's position: at an interval, at the prompt's last page boundary, or at its branch point."""
        interval, page_size = self.limits.snapshot_interval, self.limits.page_size
        if not interval or not self.limits.prefix_caching:
            return sequence.final_length
        regular = (after // interval + 1) * interval
        last_edge = (len(sequence.request.tokens) - 1) // page_size * page_size
        return min(at for at in (regular, last_edge, sequence.branch_point) if at > after)

    def _find_prefix(self, sequence: Sequence) -> tuple[list[int], int | None]:
        """Looks up the prefix cache: the pages, and their snapshot. After a handoff the ring comes from prefill."""
        if not self.limits.prefix_caching:
            return [], None
        hashes = sequence.page_hashes(sequence.reusable // self.limits.page_size, self.limits.page_size)
        prefix = self.pool.find_prefix(hashes)
        if sequence.pulls or not self.limits.snapshot_interval:
            return prefix, None
        sequence.branch_point = len(prefix) * self.limits.page_size
        pages, ring = self._snapshots.find_latest(hashes[: len(prefix)])
        return prefix[:pages], ring

    def _admit_waiting(self, batch: ScheduledBatch, ahead_of: Sequence | None = None) -> None:
        """Admits requests in order. A request that cannot fit beside the quarantined pages is skipped."""
        for sequence in self._waiting.in_order() if self._waiting else ():
            if batch.tokens >= self.limits.max_step_tokens:
                return
            if ahead_of and precedence(sequence) >= precedence(ahead_of):
                return
            if self._admit(batch, sequence):
                self._waiting.remove(sequence)
                if sequence.status is SequenceStatus.RUNNING:
                    self._schedule_chunk(batch, sequence)
            elif self._new_pages(sequence, []) <= self.pool.size - self.quarantined_pages:
                return

    def _new_pages(self, sequence: Sequence, prefix: list[int]) -> int:
        return len(sequence.tokens) // self.limits.page_size + 1 - len(prefix)  # with room for one more token

    def _shortfall(self, sequence: Sequence, prefix: list[int]) -> int:
        """The pages missing to admit a sequence. A spare page per running sequence prevents immediate preemption."""
        return (
            self.pool.cost(prefix, self._new_pages(sequence, prefix))
            + len(self._running)
            - self.pool.available
        )

    def _admit(self, batch: ScheduledBatch, sequence: Sequence) -> bool:
        """Reserves a slot and pages for the whole prompt, so that a chunked prefill can always finish."""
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
            batch.restores.append(SnapshotCopy(sequence, sequence.start, snapshot))
        if sequence.pulls:
            sequence.status = SequenceStatus.PULLING
            sequence.account.charge(len(sequence.tokens) - sequence.start)  # as its router does
        else:
            self._run(sequence)
            if not sequence.preempted:
                self.events.append(Admitted(sequence.request.id, sequence.start))
        return True

    def _reserve_next_pages(self) -> bool:
        """Gives a page to each sequence that has filled its last, by preemption if need be.

        False if the step in flight must end first.
        """
        page_size = self.limits.page_size
        for sequence in [
            s for s in self._running if len(s.pages) * page_size == s.scheduled < s.final_length - 1
        ]:
            while not self.pool.available and sequence.status is SequenceStatus.RUNNING:
                if not self._preempt(self._preemption_order()[0]):
                    return False
            if sequence.status is SequenceStatus.RUNNING:
                sequence.pages += self.pool.allocate(1)
        return True

    def _preempt_for_priority(self) -> bool:
        """Preempts lower priorities if that makes room for a request. False if the step in flight must end first."""
        if not self._waiting or (head := self._first_with_victims()) is None:
            return True
        victims = [victim for victim in self._preemption_order() if _outranks(head, victim)]
        for index, victim in enumerate(victims):
            shortfall = self._shortfall(head, self._find_prefix(head)[0])
            fits = shortfall <= 0 and self._free_slots
            if fits or shortfall > sum(len(sequence.pages) + 1 for sequence in victims[index:]):
                break
            if not self._preempt(victim):
                return False
        return True

    def _first_with_victims(self) -> Sequence | None:
        """The first waiting request that outranks a running request."""
        lowest: dict[TenantAccount, Sequence] = {}
        for sequence in self._running:
            if sequence.sort_key >= lowest.get(sequence.account, sequence).sort_key:
                lowest[sequence.account] = sequence
        if not lowest:
            return None
        lowest_of_all = min(lowest.values(), key=lambda sequence: sequence.level)
        for head in self._waiting.heads():
            if _outranks(head, lowest_of_all) or _outranks(head, lowest.get(head.account, head)):
                return head
        return None

    def _preemption_order(self) -> list[Sequence]:
        """The reverse of admission's order. A disaggregated prefill is exempt: it has offered its pages to decode."""
        victims = [s for s in reversed(self._running) if s.request.disagg_mode is not DisaggMode.PREFILL]
        return sorted(victims, key=precedence, reverse=True)

    def _preempt(self, sequence: Sequence) -> bool:
        """Frees a sequence's pages and queues it for recomputation. False if a step in flight touches it."""
        if sequence.pins:
            return False
        del self._running[sequence]
        self._release(sequence)
        sequence.preempted = True
        self.enqueue(sequence)
        self._preemptions += 1
        return True

    def _run(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.RUNNING
        self._running[sequence] = None

    def _publish(self, sequence: Sequence) -> None:
        """Adds the sequence's newly filled pages to the prefix cache."""
        full_pages = sequence.computed // self.limits.page_size
        if full_pages > sequence.published and self.limits.prefix_caching:
            hashes = sequence.page_hashes(full_pages, self.limits.page_size)
            for index in range(sequence.published, full_pages):
                self.pool.publish(sequence.pages[index], hashes[index])
            sequence.published = full_pages

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages = []
        self._free_slot(sequence)

    def _free_slot(self, sequence: Sequence) -> None:
        if sequence.slot != PADDING_SLOT:
            self._free_slots.append(sequence.slot)
            sequence.slot = PADDING_SLOT


def _outranks(sequence: Sequence, other: Sequence) -> bool:
    if sequence.account is other.account:
        return sequence.request.priority > other.request.priority
    return sequence.level > other.level
