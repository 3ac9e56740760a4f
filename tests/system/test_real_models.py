"""Published checkpoints: in float32 against transformers, and in bfloat16 against themselves."""

import functools
import gc

import pytest
from tokenizers import Tokenizer

from crossfeed.models.checkpoint import fetch_config, fetch_weights
from tests.serving.conftest import GREEDY
from tests.support.cases import Case
from tests.support.marks import exhaustive
from tests.support.one_process import OneProcess
from tests.support.oracle import Oracle
from tests.support.serving import serving
from tests.system.test_determinism import (
    alone_and_with_a_killed_rank,
    differences_under_arrivals,
    verify_self,
)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The three primary colours are",
    "A mixture-of-experts model sends each token to a few of its many feed-forward networks, chosen by a "
    "small router. Because only those few run, the model can have many parameters and still be cheap to use. "
    "The main difficulty in serving one is that",
]


def download(model):
    return fetch_weights(fetch_config(model, None)[0])


@functools.cache
def cases_of(folder):
    """Computed before a cluster starts, and the model then freed: both would not fit in memory."""
    tokenizer, oracle = Tokenizer.from_file(f"{folder}/tokenizer.json"), Oracle(folder)
    prompts = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    return [Case(prompt, *oracle.greedy(prompt, 10)) for prompt in prompts]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("prefill", "decode"), [exhaustive("0", "1x1"), exhaustive("1x1", "1x2"), ("1x2", "1x2")]
)
def test_granites_greedy_answers_equal_transformers(prefill, decode):
    cases = cases_of(download(GRANITE))
    gc.collect()  # the model may be in a cycle
    flags = ["--device", "cpu", "--dtype", "float32", "--prefill", prefill, "--decode", decode]
    with serving(GRANITE, *flags, cache__max_tokens=1024) as server:
        streams = [
            server.client.stream(prompt, max_tokens=10, ignore_eos=True, **GREEDY) for prompt in PROMPTS
        ]
        for stream, case in zip(streams, cases, strict=True):
            chosen = [entry.chosen for chunk in stream for entry in chunk.logprobs]
            case.check([entry.token_id for entry in chosen], [entry.logprob for entry in chosen])
        if prefill != "0":
            assert server.total("decode", "prefill_tokens") == 0
            assert server.total("decode", "kv_transfer_bytes") > 0
        server.wait_until_idle()


def test_a_dense_models_greedy_answers_equal_transformers():
    folder = download(SMOLLM)
    OneProcess(folder).check(*cases_of(folder))


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("deterministic", [True, False])
def test_granite_in_bfloat16_repeats_itself_only_if_deterministic(deterministic):
    flags = ["--device", "cpu", "--dtype", "bfloat16", "--prefill", "1x1", "--decode", "1x2"]
    settings = {"experts__rebalance_every": 1, "limits__max_context": 256, "cache__max_tokens": 4096}
    with serving(GRANITE, *flags, deterministic=deterministic, **settings) as server:
        assert verify_self(server, "--max-tokens=8") == deterministic
        alone, disturbed = alone_and_with_a_killed_rank(server, 2 * PROMPTS, 32)
        assert (alone == disturbed) == deterministic


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("deterministic", "requests"), [(True, 100), (False, 24)])
def test_granite_on_a_gpu_is_the_same_under_arrivals_only_if_deterministic(deterministic, requests):
    download(GRANITE)  # or two servers would fetch it at once
    differences = differences_under_arrivals(GRANITE, "cuda", deterministic, requests, output_tokens=256)
    assert bool(differences) != deterministic, differences
