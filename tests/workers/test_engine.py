"""Grammars, prompt logprobs, broken logits and the heartbeat, on a prefill and a decode engine."""

import asyncio
import threading

import pytest
import torch
from llguidance import LLParserLimits

from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.workers.native import grammars
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from tests.support.tiny import EOS, random_prompt
from tests.workers.options import (
    CODE,
    best_code,
    check_code,
    check_prompt_logprobs,
    spell,
    with_byte_tokenizer,
)
from tests.workers.rig import running_rig

PROMPT = random_prompt(45)  # three chunks


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = with_byte_tokenizer(tiny("granite"), tmp_path_factory.mktemp("bytes"))

    def run(scenario, folder=folder):
        async def main():
            async with running_rig(folder) as rig:
                await scenario(rig)

        asyncio.run(main())

    return run


@pytest.fixture
def reference(oracle):
    return oracle("granite")


def test_a_grammar_holds_across_the_handoff_and_from_any_token_of_its_output(run, reference):
    async def scenario(rig):
        await asyncio.gather(check_code(rig, reference, PROMPT), rig.serve(reference, random_prompt(20)))
        assert rig.rank("decode").prefill_tokens == 0
        whole = best_code(reference, PROMPT)
        for sent in range(1, len(whole)):
            assert await rig.generate(PROMPT, 20, output_ids=whole[:sent], **CODE) == whole[sent:]
        options = {"temperature": 2, "top_k": 3, "frequency_penalty": 1, "seed": 5, **CODE}
        drawn = await rig.generate(PROMPT, 20, **options)
        assert await rig.generate(PROMPT, 20, output_ids=drawn[:5], **options) == drawn[5:]
        assert await rig.generate(PROMPT, 4, grammar='start: "ab"') == [*spell("ab"), EOS, EOS]

    run(scenario)


def test_a_grammar_holds_through_a_preemption(run):
    async def scenario(rig):
        grammar = {"grammar": "start: /(ab|cd){35}/", "stop_token_ids": frozenset([EOS])}
        prompts = [random_prompt(70, seed) for seed in range(2)]  # each grows to over half of the pool
        alone = [await rig.generate(prompt, 80, **grammar) for prompt in prompts]
        await rig.show(rig.decode)
        assert await asyncio.gather(*(rig.generate(prompt, 80, **grammar) for prompt in prompts)) == alone
        assert [len(output) for output in alone] == [71, 71]
        assert rig.rank("decode").preemptions

    run(scenario)


def test_a_grammar_that_fails_or_compiles_slowly_harms_no_other_request(run, reference, monkeypatch):
    compiled, matcher = threading.Event(), grammars.LLMatcher

    def compile_slowly(tokenizer, grammar, **options):
        if grammar == CODE["grammar"]:
            compiled.wait(120)
        return matcher(tokenizer, grammar, **options)

    monkeypatch.setattr(grammars, "LLMatcher", compile_slowly)

    async def refused(rig, **options):
        with pytest.raises(RequestError, match="the grammar failed") as error:
            await rig.generate(PROMPT, 20, **options)
        assert error.value.code is ErrorCode.INVALID_ARGUMENT and "backtrace" not in str(error.value)

    async def scenario(rig):
        slow = asyncio.create_task(check_code(rig, reference, PROMPT))
        await asyncio.gather(
            refused(rig, grammar="start: ("),
            refused(rig, grammar='start: "ab"', output_ids=spell("b")),
            refused(rig, grammar='start: "ab"', output_ids=spell("abb")),
            refused(rig, grammar='start: word "!"\nword[stop="c"]: /[ab]{3}/'),  # llguidance panics
            rig.serve(reference, PROMPT),
        )
        assert not slow.done()
        compiled.set()
        await slow

        # Here the limit is met only in the middle of the output.
        monkeypatch.setattr(grammars, "LIMITS", LLParserLimits(max_lexer_states=12))
        with rig.open(PROMPT, 60, grammar="start: /[a-f]{50}/") as stream:
            deltas = aiter(stream)
            assert (await anext(deltas)).token_ids
            with pytest.raises(RequestError, match="the grammar failed"):
                _ = [delta async for delta in deltas]
        await rig.serve(reference, PROMPT)

    run(scenario)


def test_a_tokenizer_that_llguidance_cannot_read_refuses_grammars_alone(run, tiny, reference):
    async def scenario(rig):
        with pytest.raises(RequestError, match="cannot work with this model's tokenizer"):
            await rig.generate(PROMPT, **CODE)
        await rig.serve(reference, PROMPT)

    run(scenario, tiny("granite"))


def test_a_prompts_logprobs_are_whole_even_if_it_is_cached(run, reference):
    async def scenario(rig):
        await rig.serve(reference, PROMPT)
        cases = [(PROMPT, 3), (PROMPT[:17], 0), (PROMPT[:1], 1), (random_prompt(2), 20)]
        for groups in ([rig.prefill, rig.decode], [rig.decode]):
            await rig.show(*groups)
            await asyncio.gather(*(check_prompt_logprobs(rig, reference, *case) for case in cases))

    run(scenario)


def test_logits_that_are_not_finite_fail_the_rank_and_reach_no_client(run, reference):
    async def scenario(rig):
        network = rig.prefill.engine._replica.runner.model.network
        logits = network.logits
        network.logits = lambda hidden: logits(hidden).index_fill_(1, torch.tensor(200), torch.nan)
        await rig.serve(reference, PROMPT)
        await rig.until(lambda: rig.prefill.failure)
        assert "not finite" in str(rig.prefill.failure)
        await rig.show(rig.decode)

    run(scenario)


def test_the_heartbeat_does_not_wait_for_a_step(run, reference, monkeypatch):
    entered, proceed, forward = threading.Event(), threading.Event(), DriverRunner.forward

    def hold(*arguments):
        entered.set()
        proceed.wait(120)
        return forward(*arguments)

    monkeypatch.setattr(DriverRunner, "forward", hold)

    async def scenario(rig):
        serving = asyncio.create_task(rig.serve(reference, PROMPT))
        await rig.until(entered.is_set)
        heartbeat = rig.prefill.worker.heartbeat()
        proceed.set()
        assert heartbeat.step_seconds > 0
        assert (heartbeat.waits_for_peers, heartbeat.waiting_tokens, heartbeat.load.running) == (False, 45, 1)
        await serving
        prefill, decode = rig.prefill.worker.heartbeat(), rig.decode.worker.heartbeat()
        assert [cost.prefill_tokens for cost in prefill.step_costs] == [16, 16, 13]
        await rig.until(lambda: not rig.decode.worker.heartbeat().step_seconds)
        assert [cost.context_tokens for cost in decode.step_costs][:4] == [46, 47, 48, 49]
        assert (decode.waiting_tokens, rig.prefill.worker.heartbeat().step_costs) == (0, [])

    run(scenario)
