"""N-gram drafts, and how many drafts a step verifies."""

import pytest

from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler import step_shape
from crossfeed.core.scheduler.drafts import continuation
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.sequence import REJECTED
from crossfeed.core.scheduler.speculation import SpeculativeConfig


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", ""),
        ("abcb", ""),  # one token is no match
        ("abcdefab", "cde"),
        ("abXXXabYYYab", "YYY"),  # the latest
        ("cabXXXabYYYcab", "XXX"),  # unless an earlier one is longer
        ("012345678XXX12345678YYY012345678", "YYY"),  # beyond eight tokens, none is
        ("ababab", "aba"),
        ("aaa", "aaa"),
    ],
)
def test_drafts_are_what_followed_the_best_match(text, expected):
    assert bytes(continuation(list(text.encode()), 3)).decode() == expected


def decoding(requests, step_tokens=64, pages=200, max_tokens=200, **changes):
    """Every output repeats one token, and so always has a match."""
    speculation = SpeculativeConfig("ngram", 3, max_batch=2, min_acceptance=0.3)._replace(**changes)
    scheduler = Scheduler(SchedulerLimits(4, 4 * pages, 4, step_tokens, speculation=speculation), pages)
    for number in range(requests):
        scheduler.add(EngineRequest(number, [7, 7], 2, SamplingParams(max_tokens)))
    scheduler.commit(scheduler.plan(), [7] * requests, {})
    return scheduler


def step(scheduler, accepts):
    """How many drafts each sequence had."""
    batch = scheduler.plan()
    rows = [7 if accepts or not row else REJECTED for seq in batch.decodes for row in range(seq.length)]
    scheduler.commit(batch, rows, {})
    return [seq.length - 1 for seq in batch.decodes]


@pytest.mark.parametrize("method", ["ngram", "mtp", "dspark"])
def test_a_large_batch_verifies_no_drafts(method):
    scheduler = decoding(3, method=method)
    assert [step(scheduler, accepts=True) for _ in range(2)] == [[0, 0, 0]] * 2
    scheduler.close(0)
    step(scheduler, accepts=True)  # in which a draft model makes its first
    assert step(scheduler, accepts=True) == [3, 3]


@pytest.mark.parametrize(
    ("prompt", "max_graph_tokens", "prefixes_fit", "drafts"),
    [
        (10, 32, True, [3, 3]),
        (10, 16, True, [3, 1]),
        (15, 16, True, [3, 3]),  # eager in any case
        (8, 32, False, [2, 0]),  # more would push the prompt past the 12 decode rows
        (11, 32, False, [3, 3]),  # where this one is in any case
    ],
)
def test_drafts_take_no_step_out_of_its_graph(monkeypatch, prompt, max_graph_tokens, prefixes_fit, drafts):
    if not prefixes_fit:
        monkeypatch.setattr(step_shape, "_MAX_GRAPH_PREFIX", step_shape.CONTEXT_ALIGNMENT)
    speculation = SpeculativeConfig("ngram", 3, max_batch=3, min_acceptance=0)
    limits = SchedulerLimits(4, 800, 4, 64, speculation=speculation, max_graph_tokens=max_graph_tokens)
    scheduler = Scheduler(limits, 200)
    for number in range(2):
        scheduler.add(EngineRequest(number, [7, 7], 2, SamplingParams(99)))
    scheduler.commit(scheduler.plan(), [7, 7], {})
    scheduler.add(EngineRequest(2, [5] * prompt, prompt, SamplingParams(99)))
    assert [seq.length - 1 for seq in scheduler.plan().decodes] == drafts


def test_drafts_take_only_the_tokens_and_pages_that_are_spare():
    assert step(decoding(2, step_tokens=6), accepts=True) == [3, 1]
    assert step(decoding(2, pages=4, max_tokens=14), accepts=True) == [1, 1]
    assert step(decoding(1, max_tokens=3), accepts=True) == [1]


@pytest.mark.parametrize("method", ["ngram", "mtp", "dspark"])
def test_a_sequence_backs_off_while_its_drafts_are_rejected_and_comes_back(method):
    scheduler = decoding(1, method=method)
    rejected = [step(scheduler, accepts=False)[0] for _ in range(60)]
    assert rejected[0] == 3
    assert 2 <= sum(rejected[10:]) <= 6
    assert [step(scheduler, accepts=True)[0] for _ in range(20)][-1] == 3
    load = scheduler.load()
    assert load.draft_tokens - load.accepted_draft_tokens == sum(rejected)


def test_a_block_is_drafted_whole_or_not_at_all():
    """Each sequence has two tokens, and a page of four."""

    def drafting(requests, **options):
        scheduler = decoding(requests, method="dspark", tokens=5, max_batch=4, **options)
        return [drafts > 0 for drafts in step(scheduler, accepts=True)]

    assert drafting(3) == [True] * 3
    assert drafting(3, step_tokens=19) == [True, True, False]  # a third block would make two pairs
    assert drafting(2, pages=5, max_tokens=14) == [True, False]

    scheduler = decoding(1, pages=3, max_tokens=10, method="dspark", tokens=16)
    assert step(scheduler, accepts=True) == [0]  # it would pass the longest context


def test_a_block_drafters_page_does_not_depend_on_the_next_token():
    assert [SpeculativeConfig(method, 3).lookahead for method in ("mtp", "dspark")] == [1, 0]
