"""The scheduler against a simulated device, whose next token depends on everything in a sequence's pages."""

import random
from collections import defaultdict, deque
from dataclasses import replace

import pytest

from crossfeed.core.errors import RequestError
from crossfeed.core.kv_cache.page_hash import cache_key, page_hashes
from crossfeed.core.protocol.request import (
    Admitted,
    DisaggMode,
    EngineRequest,
    Finished,
    Logprobs,
    PromptLogprobs,
    TokenOutput,
)
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.protocol.tenant import Tenant
from crossfeed.core.scheduler import drafts
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.sequence import REJECTED, Sequence
from crossfeed.core.scheduler.speculation import NO_SPECULATION, SpeculativeConfig

STOP = 0


def next_token(context):
    return hash(tuple(context)) % 23


def reference(request):
    tokens = list(request.tokens)
    while len(tokens) - request.prompt_length < request.sampling.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] == STOP:
            break
    return tokens[request.prompt_length :]


def mostly_right(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return [token + (hash((token, len(tokens))) % 4 == 0) for token in tokens[-count:]]


def request(request_id, prompt, max_tokens, priority=0, scored=False, disagg_mode=DisaggMode.WHOLE):
    sampling = SamplingParams(
        max_tokens, stop_token_ids=frozenset([STOP]), prompt_logprobs=0 if scored else None
    )
    return EngineRequest(request_id, prompt, len(prompt), sampling, disagg_mode, priority)


def mirror(cache_changes):
    """The keys that a router would hold. No change may be redundant."""
    keys = set()
    for key, stored in cache_changes:
        assert (key in keys) != stored
        keys ^= {key}
    return keys


class Device:
    """Runs a step as late as it may, so that a page freed too early is overwritten by its old owner."""

    def __init__(self, scheduler, depth):
        self.scheduler, self.depth = scheduler, depth
        self.memory, self.rings, self.last_token, self.queue = {}, {}, {}, deque()
        self.rejected = {}

    def step(self):
        batch = self.scheduler.plan()
        assert batch.tokens == sum(seq.length for seq in batch.work) <= self.scheduler.limits.max_step_tokens
        if batch.tokens:
            inputs = [
                (s.slot, list(s.pages), at, s.tokens[at : at + 1], s.draft_tokens)
                for s, at, _, _ in batch.decodes
            ]
            inputs += [(s.slot, list(s.pages), at, s.tokens[at : at + n]) for s, at, n, _ in batch.chunks]
            self.queue.append((batch, inputs))
        if len(self.queue) >= self.depth or (self.queue and not batch.tokens):
            ended, inputs = self.queue.popleft()
            self.rings.update({sequence.slot: self.rings[ring] for sequence, _, ring in ended.restores})
            tokens = [
                token
                for seq, row in zip(ended.decodes, inputs, strict=False)
                for token in self._verify(seq.length - 1, seq.sequence in ended.unverified_drafts, *row)
            ]
            tokens += [self._compute(*row) for row in inputs[len(ended.decodes) :]]
            self.rings.update({ring: self.rings[sequence.slot] for sequence, _, ring in ended.saves})
            scores = [Logprobs(at, []).pack() for seq in ended.scored for at in seq.predicted]
            self.scheduler.commit(ended, tokens, {}, scores)
        load = self.scheduler.load()
        assert load.pages_held + load.pages_cached + load.pages_free == self.scheduler.pool.size
        return load.running or load.waiting

    def _verify(self, count, unverified, slot, pages, position, token, draft_tokens):
        position -= self.rejected[slot] if unverified else 0
        proposed, size = draft_tokens.after(position, count), self.scheduler.limits.page_size
        assert len(proposed) == count
        tokens = [self._compute(slot, pages, position, token)]
        for at, draft in enumerate(proposed, position + 1):
            self.memory[pages[at // size], at % size] = draft
            tokens.append(self._compute(slot, pages, at, [draft]) if draft == tokens[-1] else REJECTED)
        self.rejected[slot] = tokens.count(REJECTED)
        return tokens

    def _compute(self, slot, pages, position, tokens):
        size = self.scheduler.limits.page_size
        assert tokens or self.scheduler.limits.pp_size == 1
        tokens = tokens or [self.last_token[slot]]
        for at, token in enumerate(tokens, position):
            self.memory[pages[at // size], at % size] = token
        context = [self.memory[pages[at // size], at % size] for at in range(position + len(tokens))]
        if self.scheduler.limits.rings:  # here a ring is the whole context, so that a stale one shows
            assert position == 0 or self.rings[slot][:position] == context[:position]
            assert (
                position == 0
                or len(self.rings[slot]) <= position + self.scheduler.limits.speculation.ring_slack
            )
            self.rings[slot] = context
        self.last_token[slot] = next_token(context)
        return self.last_token[slot]


def cached_tokens_when_served_serially(prompts, pages, snapshot_interval=None):
    scheduler = Scheduler(SchedulerLimits(4, 20, 4, 64, snapshot_interval=snapshot_interval), pages)
    device = Device(scheduler, depth=1)
    for index, prompt in enumerate(prompts):
        scheduler.add(request(index, prompt, 1))
        while device.step():
            pass
    return [event.cached_tokens for event in scheduler.events if isinstance(event, Admitted)]


@pytest.mark.parametrize("snapshot_interval", [None, 8])
@pytest.mark.parametrize(("depth", "pp_size"), [(1, 1), (2, 1), (3, 3)])
def test_random_arrivals_and_cancels_change_no_output_and_leak_no_page(
    depth, pp_size, snapshot_interval, monkeypatch
):
    monkeypatch.setattr(drafts, "continuation", mostly_right)
    preemptions = hits = accepted = 0
    for seed in range(300):
        rng = random.Random(seed)
        speculation = NO_SPECULATION if seed < 150 else SpeculativeConfig("ngram", 1 + seed % 7, 4, 0.2)
        limits = SchedulerLimits(
            4,
            40,
            rng.randint(1, 6),
            rng.randint(1, 20),
            seed % 5 > 0,
            snapshot_interval,
            pp_size,
            speculation,
        )
        scheduler = Scheduler(limits, pages=rng.randint(10, 18))
        device, shared = Device(scheduler, depth), rng.choices(range(23), k=16)
        prompts = [
            shared[: rng.randint(0, 16)] + rng.choices(range(23), k=rng.randint(1, 4)) for _ in range(12)
        ]
        requests = [
            request(index, prompt, rng.randint(1, 20), rng.randrange(1 + seed % 3), index < 3)
            for index, prompt in enumerate(prompts)
        ]
        arriving, cancelled = list(requests), set()
        for _ in range(5000):
            if arriving and rng.random() < 0.5:
                scheduler.add(arriving.pop())
            if rng.random() < 0.03:
                cancelled.add(victim := rng.randrange(len(requests)))
                scheduler.close(victim)
            if not device.step() and not arriving:
                break

        outputs = defaultdict(list)
        for event in scheduler.events:
            if isinstance(event, TokenOutput):
                outputs[event.request_id].append(event.token_id)
        finished = [event.request_id for event in scheduler.events if isinstance(event, Finished)]
        scores = [event for event in scheduler.events if isinstance(event, PromptLogprobs)]
        assert sorted((each.request_id, list(each.logprobs)) for each in scores) == [
            (each.id, [Logprobs(at, []) for at in range(1, each.prompt_length)])
            for each in requests[:3]
            if outputs[each.id]
        ], seed
        for each in requests:
            whole, output = reference(each), outputs[each.id]
            assert output == (whole[: len(output)] if each.id in cancelled else whole), seed
            assert finished.count(each.id) == (output == whole), seed
        assert scheduler.pool.held == 0
        preemptions += scheduler.load().preemptions
        accepted += scheduler.load().accepted_draft_tokens
        hits += sum(event.cached_tokens for event in scheduler.events if isinstance(event, Admitted))
        assert limits.prefix_caching or scheduler.pool.cached == 0
        assert mirror(scheduler.take_outputs().cache_changes) == set(map(cache_key, scheduler.pool._page_of))
    assert preemptions > 100
    assert hits > 1000
    assert accepted > 1000


def test_chunked_prefill_does_not_hold_up_decodes():
    scheduler = Scheduler(SchedulerLimits(4, 100, 4, max_step_tokens=8), pages=50)
    scheduler.add(request(1, [5, 6], 50))
    scheduler.commit(scheduler.plan(), [9], {})
    scheduler.add(request(2, [7] * 40, 50))

    batch = scheduler.plan()

    assert [(seq.sequence.request.id, seq.length, seq.samples) for seq in batch.work] == [
        (1, 1, True),
        (2, 7, False),
    ]


def ids(batch):
    return [seq.sequence.request.id for seq in batch.work]


def test_a_higher_priority_is_admitted_first_even_past_a_prompt_in_progress():
    scheduler = Scheduler(SchedulerLimits(4, 100, 4, max_step_tokens=8), pages=50)
    scheduler.add(request(1, [5] * 40, 5))
    scheduler.commit(scheduler.plan(), [9], {})
    for request_id, priority in [(2, 0), (3, 1), (4, 2), (5, 1)]:
        scheduler.add(request(request_id, [request_id] * 2, 5, priority))
    assert ids(scheduler.plan()) == [4, 3, 5, 1]


@pytest.mark.parametrize(("slots", "pages"), [(2, 50), (4, 8)])
@pytest.mark.parametrize(("priority", "running"), [(0, [1, 2]), (1, [2, 3])])
def test_only_a_higher_priority_preempts_for_a_slot_or_for_pages(slots, pages, priority, running):
    scheduler = Scheduler(SchedulerLimits(4, 32, slots, max_step_tokens=64), pages)
    for request_id in (1, 2):
        scheduler.add(request(request_id, [request_id] * 9, 5, priority=request_id - 1))
        batch = scheduler.plan()
        scheduler.commit(batch, [9] * len(batch.work), {})
    scheduler.add(request(3, [3] * 9, 5, priority))
    assert ids(scheduler.plan()) == running


def test_tenants_share_the_token_budget_by_weight():
    scheduler = Scheduler(SchedulerLimits(4, 200, 4, max_step_tokens=8), pages=200)
    first = scheduler.add(replace(request(1, [5] * 150, 5, priority=9), tenant=Tenant("a")))
    for _ in range(5):  # alone, which costs it nothing later
        scheduler.commit(scheduler.plan(), [9], {})
    second = scheduler.add(replace(request(2, [6] * 150, 5), tenant=Tenant("b", weight=3)))
    for _ in range(12):
        scheduler.commit(scheduler.plan(), [9], {})
    assert (first.computed, second.computed) == (40 + 24, 72)


def test_a_free_slot_goes_to_the_tenant_that_has_had_fewest_tokens():
    scheduler, order = Scheduler(SchedulerLimits(4, 100, 1, max_step_tokens=64), pages=200), []
    for request_id, (tenant, length) in enumerate([("a", 25)] * 3 + [("b", 10)] * 5):
        scheduler.add(replace(request(request_id, [request_id] * length, 1), tenant=Tenant(tenant)))
    for _ in range(8):
        order += ids(batch := scheduler.plan())
        scheduler.commit(batch, [9], {})
    assert order == [0, 3, 4, 5, 1, 6, 7, 2]


def test_the_steps_in_flight_under_pp_split_the_decodes():
    scheduler = Scheduler(SchedulerLimits(4, 100, 4, 64, pp_size=2), pages=50)
    for request_id in range(4):
        scheduler.add(request(request_id, [5, 6], 50))
    scheduler.commit(scheduler.plan(), [9] * 4, {})
    assert [ids(scheduler.plan()) for _ in range(3)] == [[0, 1], [2, 3], []]


def test_pulled_pages_are_cached_once_they_are_confirmed():
    scheduler = Scheduler(SchedulerLimits(4, 100, 4, 64), pages=50)
    sequence = scheduler.add(request(1, prompt := list(range(1, 10)), 5, disagg_mode=DisaggMode.DECODE))
    scheduler.plan()
    assert not scheduler.take_outputs().cache_changes
    scheduler.resume(sequence, 7)
    assert scheduler.take_outputs().cache_changes == [
        (cache_key(page), True) for page in page_hashes(prompt, 4, b"")
    ]


def test_the_least_recently_used_tail_is_evicted_first():
    assert cached_tokens_when_served_serially([[1] * 13, [2] * 13, [1] * 13], pages=6) == [0, 0, 8]


def test_with_rings_a_hit_ends_at_the_interval_or_at_an_earlier_prompts_last_page_boundary():
    prompts = [[1] * 14, [1] * 18, [1] * 11, [1] * 7]
    assert cached_tokens_when_served_serially(prompts, pages=20, snapshot_interval=8) == [0, 12, 8, 0]


def test_with_rings_a_shared_prefix_is_hit_from_its_third_use():
    prompts = [[1] * 9 + [question] * 8 for question in (2, 3, 4)]
    assert cached_tokens_when_served_serially(prompts, pages=20, snapshot_interval=4096) == [0, 0, 8]


def test_equal_pages_after_different_prefixes_are_not_shared():
    prompts = [[1] * 4 + [3] * 5, [2] * 5, [2] * 4 + [3] * 5]
    assert cached_tokens_when_served_serially(prompts, pages=20) == [0, 0, 4]


@pytest.mark.parametrize(("prompt", "max_tokens"), [([], 1), ([1] * 20, 1), ([1], 20)])
def test_a_request_that_could_never_finish_is_refused(prompt, max_tokens):
    with pytest.raises(RequestError, match="context of 20"):
        Scheduler(SchedulerLimits(4, 20, 4, 64), pages=5).add(request(1, prompt, max_tokens))


@pytest.mark.parametrize("lookahead", [0, 1])
def test_hashing_a_growing_sequence_gives_the_routers_page_hashes(lookahead):
    tokens = list(range(1, 24))
    expected = list(page_hashes(tokens, 4, b"salt", lookahead))
    sequence = Sequence(EngineRequest(0, tokens[:6], 6, SamplingParams(50), cache_salt=b"salt"), 0, lookahead)
    for token in tokens[6:]:
        sequence.append(token)
        count = (len(sequence.tokens) - lookahead) // 4
        assert sequence.page_hashes(count, 4) == expected[:count]
    assert count == len(expected) == 5
