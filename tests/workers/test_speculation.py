"""Whatever the drafts, the outputs are those without any."""

import asyncio
from dataclasses import replace
from queue import Queue

import numpy as np
import pytest

from crossfeed.core.kv_cache.cpu_offload import HostSize
from crossfeed.core.protocol.grammar import load_tokenizer
from crossfeed.core.protocol.request import EngineRequest, TokenOutput
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.sequence import ScheduledBatch, ScheduledSeq, Sequence
from crossfeed.core.scheduler.speculation import DraftTokens
from crossfeed.core.scheduler.step_shape import shape_step
from crossfeed.models.checkpoint import Location
from crossfeed.workers.native.grammars import Grammars
from crossfeed.workers.native.runner.step import build_step
from tests.support.cases import cases_for
from tests.support.drafts import QUALITIES, DraftWatch, check_acceptance, eager, rig_drafts, speculating
from tests.support.one_process import OneProcess
from tests.support.oracle import TOLERANCE
from tests.support.reference.drafters import PREDICTIONS, DSpark
from tests.support.tiny import EOS, VOCAB_SIZE, random_prompt
from tests.workers.options import CODE, spell, with_byte_tokenizer
from tests.workers.rig import LIMITS, Side, empty_rig, settings_for

REPEATS = {"logit_bias": {7: 6, 8: 6, 9: 6}}  # so that penalties fall on tokens within one step's drafts
OPTIONS = [
    {},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "logprobs": 2},
    {"frequency_penalty": 0.7, **REPEATS},
    {"temperature": 1, "repetition_penalty": 1.6, "presence_penalty": 1, **REPEATS},
    CODE,
    {"temperature": 1, "frequency_penalty": 1, "grammar": "start: /([0-9]{2}[a-c]){9}/"},
    {"grammar": 'start: word "!"\nword[stop="q"]: /[a-p]{30}/'},  # which llguidance cannot roll back
    {"stop_token_ids": frozenset([EOS, 9]), "frequency_penalty": 2, "logit_bias": {7: 30, 9: 20}},
    {"stop_token_ids": frozenset([EOS]), "min_tokens": 11, "logit_bias": {EOS: 60, 7: 30}},
    {"temperature": 9, "allowed_token_ids": frozenset([7, 8, 9]), "bad_words": ((7, 7), (8, 9), (9, 7, 8))},
    {
        "grammar": f"start: <[^0,{EOS}]>{{0,6}} <[0]> <[*]>*",
        "logit_bias": {7: 30},
    },  # a budget, closed by a special token
]


@pytest.mark.parametrize("method", ["ngram", "eagle3", "dflash"])
def test_every_sampling_option_gives_the_same_output_from_prefill_to_decode(
    tiny, tmp_path, monkeypatch, method
):
    folder = with_byte_tokenizer(tiny("granite"), tmp_path)
    draft = speculating(folder, method, tmp_path)[1]
    prompts = [random_prompt(9 + 2 * seed, seed) for seed in range(len(OPTIONS))]

    async def answer(rig, seed, sent=()):
        with rig.open(prompts[seed], 20, output_ids=sent, seed=seed, **OPTIONS[seed]) as stream:
            return await rig.read(stream)

    async def scenario():
        async with empty_rig() as rig:
            await rig.show(rig.own(Side("decode-plain", rig, settings_for(folder))))
            plain = await asyncio.gather(*(answer(rig, seed) for seed in range(len(OPTIONS))))
            assert 4 < len(plain[7][0]) < 20 and plain[8][0] == [7] * 11 + [EOS]
            assert plain[10][0] == [7] * 6 + [0] + [7] * 13

            settings = settings_for(
                folder, replace(LIMITS, speculation=eager(method)), draft=draft and Location(str(draft), None)
            )
            await rig.show(*(rig.own(Side(name, rig, settings)) for name in ("prefill", "decode")))
            texts = {seed: prompts[seed] + tokens for seed, (tokens, _) in enumerate(plain)}
            for quality in QUALITIES:
                rig_drafts(texts, quality, monkeypatch.setattr)
                before = rig.rank("decode")
                outputs = await asyncio.gather(*(answer(rig, seed) for seed in range(len(OPTIONS))))
                for (tokens, logprobs), expected in zip(outputs, plain, strict=True):
                    assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=TOLERANCE))
                await rig.until_no_page_is_held()
                accepted = rig.rank("decode").accepted_draft_tokens - before.accepted_draft_tokens
                assert rig.rank("decode").draft_tokens > before.draft_tokens
                assert bool(accepted) == (quality != "wrong")

            # As after a failover. Under the grammar, too, right drafts are accepted.
            rig_drafts(texts, "right", monkeypatch.setattr)
            for seed in (3, 5):
                before = rig.rank("decode")
                assert (await answer(rig, seed, plain[seed][0][:5]))[0] == plain[seed][0][5:]
                await rig.until_no_page_is_held()
                assert rig.rank("decode").accepted_draft_tokens - before.accepted_draft_tokens >= 9

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("grammar", "drafts", "output", "expected"),
    [
        # Both branches reach the same lexer state, by which llguidance caches a mask.
        ('start: "a" ("a" N "x" | "b" N "y")\nN: /-1*/', "a-", "ab-", "1y"),
        # llguidance panics where it would force the stop text.
        ('start: word "!"\nword[stop="c"]: /[ab]{0,3}/', "bb", "ac", "!"),
    ],
)
def test_rejected_drafts_leave_nothing_in_a_grammars_later_masks(
    tiny, tmp_path, grammar, drafts, output, expected
):
    tokenizer = load_tokenizer(with_byte_tokenizer(tiny("granite"), tmp_path), VOCAB_SIZE, [EOS])
    sequence, deferred = Sequence(EngineRequest(0, [5], 1, SamplingParams(9, grammar=grammar))), Queue()
    grammars = Grammars(tokenizer, lambda _: None, lambda _, error: pytest.fail(str(error)), deferred.put)
    grammars.prepare(sequence)
    deferred.get()()
    grammars.stop()
    for token in spell(output):
        sequence.append(token)
        sequence.computed += 1
        sequence.draft_tokens = DraftTokens(len(sequence.tokens), spell(drafts))
        masks = grammars.masks(
            ScheduledBatch([ScheduledSeq(sequence, sequence.computed, 1 + len(drafts), True)])
        )
        drafts = ""
    assert np.flatnonzero(np.unpackbits(masks.allowed[0], bitorder="little")).tolist() == spell(expected)


@pytest.mark.parametrize(
    ("family", "method"), [("deepseek_v32", "mtp"), ("deepseek_v4", "mtp"), ("deepseek_v4", "dspark")]
)
def test_a_draft_models_state_crosses_to_decode_and_returns_from_host_memory(
    tiny, oracle, tmp_path, monkeypatch, family, method
):
    """Damage to it would change no output, only the drafts. One prompt ends at a page boundary."""
    medium, folder = cases_for(oracle(family)).medium, speculating(tiny(family), method, tmp_path)[0]
    served = [medium, medium.advanced(6), medium.advanced(7)]
    watch = DraftWatch(served, monkeypatch)
    interval = 128 if family == "deepseek_v4" else None
    limits = SchedulerLimits(128, 256, 4, 50, snapshot_interval=interval, speculation=eager(method))
    settings = settings_for(folder, limits, host_tier=HostSize(16, 16))

    async def serve(rig, seed):
        with rig.open(served[seed].prompt, len(served[seed].answer), seed=seed) as stream:
            served[seed].check(*await rig.read(stream))
        await rig.until_no_page_is_held()

    async def scenario():
        async with empty_rig() as rig:
            prefill, decode = (rig.own(Side(name, rig, settings, pages=3)) for name in ("prefill", "decode"))
            await rig.show(prefill, decode, remote_prefill="always", peer_pull="never")
            await serve(rig, 1)
            await serve(rig, 0)
            assert rig.rank("decode").prefill_tokens == 0
            await rig.show(decode)
            for seed in range(3):
                await rig.generate(random_prompt(130, 1000 + seed), 1)
            await serve(rig, 2)
            assert rig.rank("decode").tokens_from_host == 128

    asyncio.run(scenario())
    assert {seed for seed, *_ in watch.seen} == {0, 1, 2}
    watch.check(PREDICTIONS[family](folder) if method == "mtp" else DSpark(folder, block_size=3))


@pytest.mark.parametrize("family", ["deepseek_v4", "minimax_m3"])
@pytest.mark.parametrize(("quality", "overlap"), [("right", False), ("wrong", True), ("mixed", True)])
def test_rejected_drafts_leave_nothing_in_any_state(tiny, oracle, monkeypatch, family, quality, overlap):
    """The outputs cross a page boundary, where V4 ends groups and takes a snapshot that a later prompt hits."""
    cases = cases_for(oracle(family))
    served = [cases.medium, cases.short]
    rig_drafts({n: case.prompt + case.answer for n, case in enumerate(served)}, quality, monkeypatch.setattr)
    engine = OneProcess(
        tiny(family), page_size=128, snapshot_interval=128, overlap=overlap, speculation=eager("ngram")
    )
    engine.check(*served)
    load = engine.scheduler.load()
    check_acceptance(quality, load.draft_tokens, load.accepted_draft_tokens)
    assert engine.check(cases.medium.advanced(7)) == [128]


@pytest.mark.parametrize("method", ["ngram", "eagle3", "dflash"])
def test_drafts_that_span_pages_stay_within_their_own_in_a_full_pool(tiny, tmp_path, monkeypatch, method):
    requests = [(random_prompt(3 + seed, seed), 36) for seed in range(5)]

    def serve(**options):
        engine = OneProcess(tiny("granite"), page_size=4, cache_tokens=96, overlap=True, **options)
        outputs = [
            [e.token_id for e in events if isinstance(e, TokenOutput)]
            for events in engine.generate(*requests)
        ]
        return {
            seed: requests[seed][0] + answer for seed, answer in enumerate(outputs)
        }, engine.scheduler.load()

    texts, _ = serve()
    rig_drafts(texts, "mixed", monkeypatch.setattr)
    speculated, load = serve(
        speculation=eager(method, 7), draft=speculating(tiny("granite"), method, tmp_path)[1]
    )
    assert speculated == texts
    assert load.preemptions and load.accepted_draft_tokens


def test_the_device_learns_of_a_page_that_only_the_draft_model_reaches():
    limits = replace(LIMITS, page_size=4, speculation=eager("mtp", 4))
    scheduler = Scheduler(limits, pages=100)
    sequence = scheduler.add(EngineRequest(0, [5, 6], 2, SamplingParams(50)))
    scheduler.commit(scheduler.plan(), [7], {})
    batch = scheduler.plan()  # of positions 2 to 6, after which the drafts' entries reach 9
    step = build_step(batch, shape_step([batch.dp_metadata], ()), limits)
    assert step.new_pages == [(sequence.slot, index, sequence.pages[index]) for index in (1, 2)]
