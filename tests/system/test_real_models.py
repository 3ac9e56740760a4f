"""Published checkpoints in float32, against transformers."""

import functools

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from tests.serving.conftest import GREEDY
from tests.support.oracle import Oracle
from tests.support.serving import serving

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The three primary colours are",
    "A mixture-of-experts model sends each token to a few of its many feed-forward networks, chosen by a "
    "small router. Because only those few run, the model can have many parameters and still be cheap to use. "
    "The main difficulty in serving one is that",
]


@functools.cache
def expected(model):
    """Computed before a cluster starts, and the model then freed: both would not fit in memory."""
    folder = snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    tokenizer, oracle = Tokenizer.from_file(f"{folder}/tokenizer.json"), Oracle(folder)
    return [oracle.greedy(tokenizer.encode(prompt).ids, 10) for prompt in PROMPTS]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [(GRANITE, "0", "1x1"), (GRANITE, "1x1", "1x2"), (GRANITE, "1x2", "1x2"), (SMOLLM, "1x1", "1x1")],
)
def test_greedy_answers_equal_transformers(model, prefill, decode):
    answers = expected(model)
    flags = ["--device", "cpu", "--dtype", "float32", "--prefill", prefill, "--decode", decode]
    with serving(model, *flags, cache__max_tokens=1024) as server:
        streams = [
            server.client.stream(prompt, max_tokens=10, ignore_eos=True, **GREEDY) for prompt in PROMPTS
        ]
        for stream, (token_ids, logprobs) in zip(streams, answers, strict=True):
            chosen = [entry.chosen for chunk in stream for entry in chunk.logprobs]
            assert [entry.token_id for entry in chosen] == token_ids
            assert [entry.logprob for entry in chosen] == pytest.approx(logprobs, abs=1e-3)
        if prefill != "0":
            assert server.total("decode", "prefill_tokens") == 0
            assert server.total("decode", "kv_transfer_bytes") > 0
        server.wait_until_idle()
