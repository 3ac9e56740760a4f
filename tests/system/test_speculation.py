"""Speculation changes no answer in any layout, whether its drafts are right or wrong."""

import asyncio
import os
import urllib.request
from collections import Counter
from dataclasses import replace

import pytest

from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions
from crossfeed.models.checkpoint import Location
from tests.support.cases import cases_for, has_near_tie
from tests.support.drafts import QUALITIES, check_acceptance, eager, rig_drafts, speculating
from tests.support.marks import exhaustive
from tests.support.oracle import TOLERANCE
from tests.support.serving import serving
from tests.support.tiny import random_prompt, text_of
from tests.system.test_engine_layouts import limits_for, start
from tests.system.test_families import check
from tests.workers.ranks import Group
from tests.workers.rig import Side, empty_rig, settings_for

TWO = Layout(dp_size=2)
MOVING = ExpertOptions(two_batch_overlap=True, redundant=4, rebalance_every=2)
SEEDED = {"temperature": 1.2, "top_p": 0.95, "frequency_penalty": 0.5}
BIASES = {7: 100, 8: 100, 9: 100, 10: 65}


def rig_rank(rank, texts, quality):
    rig_drafts(texts, quality)


def drafts(rig):
    ranks = rig.ranks("decode")
    return sum(rank.draft_tokens for rank in ranks), sum(rank.accepted_draft_tokens for rank in ranks)


@pytest.mark.parametrize(
    ("family", "method", "prefill", "decode", "imitate_gpu"),
    [
        exhaustive("deepseek_v4", "ngram", TWO, TWO, True),
        ("deepseek_v3", "mtp", TWO, TWO, False),
        exhaustive("deepseek_v3", "mtp", Layout(cp_size=2), Layout(cp_size=2), True),
        ("deepseek_v32", "mtp", Layout(tp_size=2), TWO, True),
        exhaustive("deepseek_v4", "mtp", TWO, TWO, True),
        ("deepseek_v4", "dspark", TWO, TWO, True),
        exhaustive("minimax_m3", "mtp", TWO, Layout(tp_size=2), True),
        ("granite", "eagle3", TWO, Layout(2, tp_size=2), True),
        exhaustive("granite", "dflash", Layout(), Layout(tp_size=2), True),
        ("granite", "ngram", Layout(), Layout(2, pp_size=2), False),
    ],
)
def test_greedy_and_seeded_answers_are_those_without_speculation(
    tiny, oracle, tmp_path, family, method, prefill, decode, imitate_gpu
):
    cases = cases_for(oracle(family))
    requests = [(cases.medium, {}), (cases.short, {}), (cases.long, SEEDED), (cases.brief_fork, SEEDED)]
    seeds = list(range(len(requests)))

    async def answer_all(rig):
        async def answer(seed, case, options):
            with rig.open(case.prompt, len(case.answer), seed=seed, **options) as stream:
                return await rig.read(stream)

        answers = await asyncio.gather(
            *(answer(seed, *request) for seed, request in zip(seeds, requests, strict=True))
        )
        await rig.until_no_page_is_held()
        return answers

    async def main():
        async with empty_rig() as rig:
            limits = limits_for(family)
            await rig.show(rig.own(Side("decode-plain", rig, settings_for(tiny(family), limits))))
            plain = await answer_all(rig)
            for index, (case, options) in enumerate(requests):
                while options and has_near_tie(oracle(family), case.prompt, plain[index][0]):
                    seeds[index] += len(requests)
                    plain = await answer_all(rig)
            cases.medium.check(*plain[0])
            texts = {seeds[n]: requests[n][0].prompt + tokens for n, (tokens, _) in enumerate(plain)}

            folder, draft = speculating(tiny(family), method, tmp_path)
            settings = settings_for(
                folder,
                replace(limits, speculation=eager(method)),
                experts=MOVING if prefill == decode else ExpertOptions(),
                draft=draft and Location(str(draft), None),
            )
            groups = start(rig, settings, prefill, decode, imitate_gpu)
            await rig.show(*groups, remote_prefill="always")
            for quality in QUALITIES:
                for group in groups:
                    group.ask_all("apply", rig_rank, texts, quality)
                before = drafts(rig)
                for (tokens, logprobs), expected in zip(await answer_all(rig), plain, strict=True):
                    assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=TOLERANCE))
                check_acceptance(
                    quality, *(now - then for now, then in zip(drafts(rig), before, strict=True))
                )
            leaders = rig.ranks("decode")[:: decode.replica_ranks]
            assert all(rank.accepted_draft_tokens and not rank.prefill_tokens for rank in leaders)

            # One replica ends a prompt and drafts in the same step, while the other is idle.
            await rig.show(*groups, remote_prefill="never")
            with rig.open(cases.short.prompt, len(cases.short.answer), seed=1) as stream:
                assert (await rig.read(stream))[0] == plain[1][0]

    asyncio.run(main())


def die_after_accepting(rank, count):
    """With the next step's drafts in flight."""
    drafts = rank._loop._scheduler._drafts
    settle = drafts.settle
    drafts.settle = lambda *outcome: os._exit(1) if drafts.accepted >= count else settle(*outcome)


def test_an_answer_outlives_a_replica_that_dies_while_it_verifies(tiny, tmp_path):
    prompt, limits = random_prompt(120), limits_for("deepseek_v4")
    folder, _ = speculating(tiny("deepseek_v4"), "mtp", tmp_path)
    settings = settings_for(folder, replace(limits, speculation=eager("mtp")))

    async def main():
        async with empty_rig() as rig:
            await rig.show(rig.own(Side("decode-plain", rig, settings_for(folder, limits))))
            expected = await rig.generate(prompt, 24, seed=0, **SEEDED)
            prefill, victim, spare = groups = [
                rig.own(Group(name, settings, Layout())).start(pages=4, imitate_gpu=name == "decode-0")
                for name in ("prefill", "decode-0", "decode-1")
            ]
            for group in groups:
                group.ask(0, "apply", rig_rank, {0: prompt + expected}, "mixed")
            victim.ask(0, "apply", die_after_accepting, 5)
            await rig.show(prefill, victim, remote_prefill="always")
            with rig.open(prompt, 24, seed=0, **SEEDED) as stream:
                await rig.until(lambda: not victim.processes[0].is_alive())
                await rig.show(prefill, spare, remote_prefill="always")
                assert (await rig.read(stream))[0] == expected
            await rig.until_no_page_is_held()
            assert stream.request.failovers and rig.rank("decode-1").accepted_draft_tokens

    asyncio.run(main())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cluster_ends_at_a_stop_string_among_accepted_drafts_and_counts_them(tiny, oracle, device):
    """Biases and a penalty make the answer go round three tokens, until a fourth's turn comes."""
    prompt = random_prompt(12)
    options = {"temperature": 0, "frequency_penalty": 2, "logit_bias": BIASES}
    options |= {"max_tokens": 80, "stop": [text_of([10])]}

    counts, expected = Counter(), []
    while 10 not in expected:
        logits = oracle("llama").logits(prompt + expected)[-1]
        expected.append(max(BIASES, key=lambda token: logits[token] + BIASES[token] - 2 * counts[token]))
        counts[expected[-1]] += 1
    flags = "--device", device, "--prefill", "0"
    with serving(tiny("llama"), *flags, speculation__method="ngram", cache__max_tokens=2048) as server:
        answer = server.client.generate(prompt, **options)
        assert answer.text.split() == text_of(expected[:-1]).split()
        assert answer.summary.usage.completion_tokens == len(expected)
        server.wait_until_idle()
        metrics = urllib.request.urlopen(f"{server.url}/metrics").read().decode()
        for counter in ("draft_tokens", "accepted_draft_tokens"):
            assert server.total("decode", counter) > 5  # fewer when steps overlap, and guesses reach further
            assert f"crossfeed_{counter}_total {server.total('decode', counter):.1f}" in metrics


@pytest.mark.parametrize(
    ("family", "method", "device"),
    [("granite", "eagle3", "cpu"), pytest.param("deepseek_v4", "mtp", "cuda", marks=pytest.mark.gpu)],
)
def test_a_cluster_with_a_draft_model_finds_its_cached_prefixes(
    tiny, oracle, tmp_path, family, method, device
):
    cases, (folder, draft) = cases_for(oracle(family)), speculating(tiny(family), method, tmp_path)
    with serving(
        folder,
        *("--device", device, "--prefill", "1x2", "--decode", "1x1"),
        router__remote_prefill="always",
        cache__page_size=128,
        cache__max_tokens=2048,
        speculation__method=method,
        speculation__model=draft or "null",
    ) as server:
        first = check(server, cases.long)
        for fork in (cases.brief_fork, cases.long_fork):
            summary = check(server, fork)
            assert (summary.route.prefill_replica, summary.usage.cached_tokens) == (
                first.route.prefill_replica,
                128,
            )
        assert server.total("decode", "draft_tokens") > 0
        assert server.total("decode", "prefill_tokens") == 0
