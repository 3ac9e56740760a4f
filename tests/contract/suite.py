"""What the routers and the controller rely on in any engine. A subclass names the engine."""

import re

import pytest
from llguidance import LLMatcher

from crossfeed.core.errors import ErrorCode
from crossfeed.core.kv_cache.page_hash import cache_key, page_hashes
from crossfeed.core.protocol.events import (
    Admitted,
    Failed,
    Finished,
    FinishReason,
    KVTransferMessage,
    PromptLogprobs,
    TokenOutput,
    Transferred,
)
from crossfeed.core.protocol.request import DisaggMode
from crossfeed.core.protocol.roles import Capability
from tests.contract.pair import (
    MAX_CONTEXT,
    PAGE_SIZE,
    PAGES,
    TRANSFER_TIMEOUT,
    of_type,
    running_pair,
    token_ids,
)
from tests.support.oracle import TOLERANCE
from tests.support.tiny import EOS, VOCAB_SIZE, random_prompt

MODEL = "granite"
TOKEN_BYTES = 3 * 2 * 2 * 32 * 4  # layers, K and V, heads, their width, float32
PATTERN = r"[a-f]{6}-[0-9]{6}"
GRAMMAR = {"grammar": LLMatcher.grammar_from_regex(PATTERN), "stop_token_ids": frozenset([EOS])}
SEEDED = {"temperature": 1.5, "seed": -7}
# Negative, so that tokens repeat, and a count that is off changes the output.
PENALISED = {"presence_penalty": -1.5, "frequency_penalty": 0.4, "repetition_penalty": 1.1}

both_modes = pytest.mark.parametrize(
    "mode", [DisaggMode.WHOLE, DisaggMode.PREFILL], ids=["colocated", "disaggregated"]
)


def keys(tokens, salt=b""):
    return {cache_key(page) for page in page_hashes(tokens, PAGE_SIZE, salt)}


class EngineContract:
    engine: str

    @pytest.fixture(scope="class")
    @classmethod
    def started_pair(cls, tiny, tmp_path_factory):
        with running_pair(cls.engine, tiny(MODEL), tmp_path_factory.mktemp("model")) as pair:
            yield pair

    @pytest.fixture
    def pair(self, started_pair):
        started_pair.relay()
        yield started_pair
        started_pair.wait_until_idle()

    @pytest.fixture
    def check(self, oracle):
        def check(prompt, events, length=8):
            logprobs = [token.logprobs.chosen for token in of_type(TokenOutput, events)]
            oracle(MODEL).check_greedy(prompt, token_ids(events), logprobs)
            assert len(logprobs) == length
            assert events[-1][1:] == (FinishReason.LENGTH,)

        return check

    def test_it_starts_within_the_deployments_limits(self, pair):
        assert pair.decode.started[:3] == (MAX_CONTEXT, PAGE_SIZE, 4)
        assert (pair.decode.started.max_step_tokens, pair.decode.started.kv_bytes_per_token) == (
            48,
            TOKEN_BYTES,
        )
        assert pair.decode.started.transfer_format == pair.prefill.started.transfer_format
        assert pair.decode.ask("read_probe", pair.prefill.ask("offer_probe"), 60).byte_count > 0

    @both_modes
    def test_more_requests_than_may_run_all_get_the_models_output(self, pair, check, mode):
        prompts = [random_prompt(length, seed=len(mode)) for length in (1, 5, 31, 32, 33, 64, 150)]
        requests = [pair.submit(pair.request(prompt, mode=mode, logprobs=0)) for prompt in prompts]
        for prompt, request in zip(prompts, requests, strict=True):
            events = pair.finish(request)
            check(prompt, events)
            assert events[0] == Admitted(request.id, 0)

    def test_outputs_that_outgrow_the_pool_are_preempted_and_do_not_change(self, pair, check):
        before = pair.decode.load.preemptions
        prompts = [random_prompt(150, seed) for seed in range(4)]
        requests = [pair.submit(pair.request(prompt, 80, logprobs=0)) for prompt in prompts]
        for prompt, request in zip(prompts, requests, strict=True):
            check(prompt, pair.finish(request), 80)
        assert pair.decode.load.preemptions > before

    def test_decode_reads_the_prompt_and_does_not_compute_it(self, pair, check):
        prompt, prefill, decode = random_prompt(100), pair.prefill.load, pair.decode.load
        events = pair.serve(prompt, mode=DisaggMode.PREFILL, logprobs=0)
        check(prompt, events)
        pair.wait_until_idle()

        (transferred,) = of_type(Transferred, events)
        assert transferred.byte_count == 4 * PAGE_SIZE * TOKEN_BYTES
        assert pair.decode.load.kv_transfer_bytes == decode.kv_transfer_bytes + transferred.byte_count
        assert pair.decode.load.prefill_tokens == decode.prefill_tokens
        assert pair.prefill.load.prefill_tokens == prefill.prefill_tokens + 100

    def test_prefill_finishes_an_output_of_one_token_itself(self, pair, check):
        prompt = random_prompt(9)
        check(prompt, pair.serve(prompt, 1, mode=DisaggMode.PREFILL, logprobs=0), 1)

    @both_modes
    @pytest.mark.parametrize("position", [0, 3])
    def test_a_stop_token_is_the_last(self, pair, oracle, mode, position):
        prompt = random_prompt(12)
        output, _ = oracle(MODEL).greedy(prompt, position + 1)
        events = pair.serve(prompt, mode=mode, stop_token_ids=frozenset(output[-1:]))
        assert token_ids(events) == output[: output.index(output[-1]) + 1]
        assert [event.reason for event in of_type(Finished, events)] == [FinishReason.STOP]

    @both_modes
    def test_logprobs_are_the_models(self, pair, oracle, mode):
        assert Capability.PROMPT_LOGPROBS in pair.facts.capabilities
        prompt = random_prompt(70)
        events = pair.serve(prompt, 3, mode=mode, logprobs=2, prompt_logprobs=2)
        (scored,) = of_type(PromptLogprobs, events[: events.index(of_type(TokenOutput, events)[0])])
        rows = [*scored.logprobs, *(token.logprobs for token in of_type(TokenOutput, events))]
        following = [*prompt[1:], *token_ids(events)]

        for row, token, expected in zip(
            rows, following, oracle(MODEL).logprobs(prompt[:1], following), strict=True
        ):
            assert row.chosen == pytest.approx(expected[token].item(), abs=TOLERANCE)
            assert [token for token, _ in row.top] == expected.topk(2).indices.tolist()

    @pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str)
    def test_the_tightest_limit_on_sampling_is_greedy(self, pair, check, limit):
        prompt = random_prompt(7)
        check(prompt, pair.serve(prompt, logprobs=0, **SEEDED, **limit))

    def test_a_bias_and_a_seed_choose_tokens(self, pair):
        prompt = random_prompt(7)
        assert token_ids(pair.serve(prompt, logit_bias={17: 100})) == [17] * 8
        first, again, other = (
            token_ids(pair.serve(prompt, temperature=1.5, seed=seed)) for seed in (-1, -1, 2)
        )
        assert first == again != other

    @both_modes
    def test_a_grammar_constrains_the_output_and_ends_it(self, pair, mode):
        assert Capability.GRAMMAR in pair.facts.capabilities
        *output, last = token_ids(pair.serve(random_prompt(40), 30, mode=mode, **GRAMMAR, **SEEDED))
        assert re.fullmatch(PATTERN, pair.tokenizer.decode(output))
        assert last == EOS

    @both_modes
    @pytest.mark.parametrize(
        "others",
        [{}, {"bad_words": ((5,),)}, {"stop_token_ids": frozenset([EOS, *range(20, 220)])}],
        ids=["alone", "masked", "many stops"],
    )
    def test_min_tokens_holds_a_stop_token_back_across_attempts(self, pair, mode, others):
        sampling = {"stop_token_ids": frozenset([EOS]), "logit_bias": {EOS: 100, 17: 50}, **others}
        for done in (0, 3, 5):
            events = pair.serve(random_prompt(9), 8, [17] * done, mode, min_tokens=5, **sampling)
            assert token_ids(events) == [17] * (5 - done) + [EOS]

    def test_min_tokens_and_bad_words_hold_through_preemption(self, pair):
        before = pair.decode.load.preemptions
        sampling = {
            "stop_token_ids": frozenset([EOS]),
            "logit_bias": {EOS: 100, 17: 70, 19: 40},
            "min_tokens": 78,
        }
        outputs = {(): [17] * 78, ((17, 17, 17),): [17, 17, 19] * 26}
        requests = [
            (pair.submit(pair.request(random_prompt(150, 10 + seed), 80, bad_words=words, **sampling)), words)
            for seed, words in enumerate([*outputs] * 2)
        ]
        for request, words in requests:
            assert token_ids(pair.finish(request)) == [*outputs[words], EOS]
        assert pair.decode.load.preemptions > before

    @both_modes
    def test_a_grammar_that_counts_tokens_holds_across_attempts(self, pair, mode):
        """As a reasoning budget's does. Token 0 is special, and stands for the closing tag."""
        sampling = {"grammar": f"start: <[^0,{EOS}]>{{0,3}} <[0]> <[*]>*", "logit_bias": {17: 100}}
        expected = [17, 17, 17, 0, 17, 17]
        for done in (0, 2, 4):
            assert (
                token_ids(pair.serve(random_prompt(9), 6, expected[:done], mode, **sampling))
                == expected[done:]
            )

    def test_a_grammar_ends_an_output_before_min_tokens(self, pair):
        output = token_ids(pair.serve(random_prompt(9), 30, min_tokens=25, **GRAMMAR))
        assert output.index(EOS) == len(output) - 1 < 25

    @both_modes
    def test_bad_words_and_allowed_tokens_hold_across_attempts(self, pair, mode):
        """EOS is no stop token here, as with ignore_eos."""
        sampling = {
            "logit_bias": {16: 100, 17: 80, EOS: 60, 19: 40},
            "allowed_token_ids": frozenset([17, EOS, 19]),
            "bad_words": ((17, 17, 17), (EOS, 17), (EOS, EOS)),
        }
        expected = [17, 17, EOS, 19] * 2
        for done in range(4):
            events = pair.serve([*random_prompt(9), 17, 17], 8, expected[:done], mode, **sampling)
            assert token_ids(events) == expected[done:]

    @both_modes
    @pytest.mark.parametrize(
        ("capability", "sampling"),
        [
            (Capability.RESUME_SEED, SEEDED),
            (Capability.RESUME_PENALTIES, PENALISED),
            (Capability.RESUME_GRAMMAR, GRAMMAR),
            (Capability.RESUME_GRAMMAR, SEEDED | PENALISED | GRAMMAR),
        ],
        ids=["seed", "penalties", "grammar", "all"],
    )
    def test_a_resumed_output_does_not_change(self, pair, mode, capability, sampling):
        assert capability in pair.facts.capabilities
        prompt = random_prompt(60, seed=len(sampling) + len(mode))
        whole = token_ids(pair.serve(prompt, 24, salt=b"another", **sampling))
        for cut in (0, 9, len(whole) - 1):
            assert token_ids(pair.serve(prompt, 24, whole[:cut], mode, **sampling)) == whole[cut:]

    def test_the_cache_is_reported_by_our_keys_and_kept_apart_by_salt(self, pair):
        def cached_tokens(salt):
            return pair.serve(prompt, 2, salt=salt)[0].cached_tokens

        prompt = random_prompt(2 * PAGE_SIZE + 3)
        assert [cached_tokens(salt) for salt in (b"", b"", b"\xff", b"\xff")] == [0, 2 * PAGE_SIZE] * 2
        ours = keys(prompt) | keys(prompt, b"\xff")
        pair.wait(lambda: ours <= pair.decode.cached_keys, "the pages to be reported")

        for seed in range(PAGES // 7 + 1):
            pair.serve(random_prompt(7 * PAGE_SIZE + 1, seed), 1)
        pair.wait_until_idle()
        assert not ours & pair.decode.cached_keys
        assert len(pair.decode.cached_keys) == pair.decode.load.pages_cached

    def test_a_cancel_ends_an_output(self, pair):
        request = pair.submit(pair.request(random_prompt(5), MAX_CONTEXT - 5))
        pair.wait(lambda: token_ids(pair.events(request)), "a token")
        pair.cancel(request)
        pair.wait_until_idle()
        assert not of_type((Finished, Failed), pair.events(request))

    def test_a_cancel_before_decode_has_an_offer_frees_both_sides(self, pair):
        pair.relay(to_decode=False)
        request = pair.submit(pair.request(random_prompt(40, seed=9), mode=DisaggMode.PREFILL))
        pair.wait(
            lambda: (
                of_type(KVTransferMessage, pair.prefill.events[request.id]) and pair.prefill.load.pages_held
            ),
            "a handoff",
        )
        pair.cancel(request)
        pair.wait_until_idle()
        assert not token_ids(pair.decode.events[request.id])

    def test_a_cancel_after_the_read_frees_both_sides(self, pair):
        request = pair.submit_unconfirmed(pair.request(random_prompt(40, seed=10), mode=DisaggMode.PREFILL))
        pair.wait(lambda: pair.decode.load.pages_held, "decode to report its pages")
        pair.cancel(request)
        pair.decode.tell("hold_guard_reads", False)
        pair.wait_until_idle()
        assert not token_ids(pair.decode.events[request.id])

    def test_pages_that_prefill_gave_up_are_neither_used_nor_cached(self, pair):
        prompt = random_prompt(41)
        request = pair.submit_unconfirmed(pair.request(prompt, mode=DisaggMode.PREFILL))
        pair.prefill.tell("cancel", request.id)
        pair.serve(random_prompt(3), 1, mode=DisaggMode.PREFILL)  # once this has ended, so has the cancel
        pair.confirm(request)

        assert pair.finish(request)[-1].code is ErrorCode.UNAVAILABLE
        assert not token_ids(pair.decode.events[request.id])
        assert pair.serve(prompt)[0].cached_tokens == 0

    def test_decode_gives_up_on_a_silent_prefill(self, pair):
        request = pair.submit_unconfirmed(pair.request(random_prompt(42), mode=DisaggMode.PREFILL))
        pair.decode.skip_time(TRANSFER_TIMEOUT + 1)
        assert pair.finish(request)[-1].code is ErrorCode.UNAVAILABLE
        pair.decode.tell("hold_guard_reads", False)

    def test_repeated_handoffs_change_nothing(self, pair, check):
        pair.relay(copies=3)
        prompt = random_prompt(90)
        check(prompt, pair.serve(prompt, mode=DisaggMode.PREFILL, logprobs=0))

    @pytest.mark.parametrize(
        ("prompt", "sampling", "cause"),
        [
            ([5, VOCAB_SIZE], {}, "outside the vocabulary"),
            ([5], {"logit_bias": {VOCAB_SIZE: 1}}, "outside the vocabulary"),
            ([5] * (MAX_CONTEXT - 7), {}, "do not fit"),
            ([], {}, "do not fit"),
            ([5], {"grammar": "start: nothing"}, "nothing"),
        ],
        ids=["token", "bias", "long", "empty", "grammar"],
    )
    def test_a_bad_request_fails_alone(self, pair, check, prompt, sampling, cause):
        good = pair.submit(pair.request(random_prompt(6), logprobs=0))
        failure = pair.serve(prompt, **sampling)[-1]
        assert failure.code is ErrorCode.INVALID_ARGUMENT
        assert cause in failure.message
        check(good.tokens, pair.finish(good))

    def test_the_heartbeat_has_the_cost_of_each_step_once(self, pair):
        pair.serve(random_prompt(20, seed=9), 4)
        costs = []
        pair.wait(
            lambda: costs.extend(pair.decode.ask("heartbeat").step_costs) or len(costs) >= 4, "four steps"
        )
        assert [cost[1:4] for cost in costs] == [(20, 0, 0), (0, 1, 21), (0, 1, 22), (0, 1, 23)]
        assert all(cost.seconds > 0 for cost in costs)
