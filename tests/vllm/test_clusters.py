"""Whole clusters on real vLLM, against the outputs of vLLM alone."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from tokenizers import Tokenizer

from crossfeed.core.protocol.channels import is_loopback
from crossfeed.models.checkpoint import fetch_config, fetch_weights
from tests.support.serving import Server, serving, wait_for
from tests.support.tiny import random_prompt
from tests.vllm.baseline import OUTPUT_TOKENS, baseline_outputs

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
TEXTS = ["The capital of France is", "Once upon a time there was a lighthouse keeper. " * 15 + "One night"]
GREEDY = {"temperature": 0, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
ON_VLLM = ("--engine", "vllm", "--device", "cpu", "--dtype", "float32")
SMALL = {"cache__max_tokens": 2048, "router__remote_prefill": "always", "failures__transfer_timeout": "120s"}

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def cases(tiny, tmp_path_factory):
    """For each model, its prompts with their outputs."""
    folders = {model: str(fetch_weights(fetch_config(model, None)[0])) for model in (SMOLLM, GPT2)}
    prompts = {
        folder: [Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids for text in TEXTS]
        for folder in folders.values()
    }
    folders["moe"] = str(tiny("granite"))
    prompts[folders["moe"]] = [random_prompt(length) for length in (1, 5, 127, 128, 129, 300)]
    outputs = baseline_outputs(prompts, tmp_path_factory.mktemp("plain"))
    return {
        model: list(zip(prompts[folder], outputs[folder], strict=True)) for model, folder in folders.items()
    }


def check_outputs(server, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        outputs = list(pool.map(lambda case: server.client.generate(case[0], **GREEDY), cases))
    assert [output.token_ids for output in outputs] == [expected for _, expected in cases]
    server.wait_until_idle()
    return outputs


def check_that_the_kv_moved(server, cases):
    """The bytes are from the telemetry of vLLM's connector, and the tokens from its scheduler."""
    moved = [output.summary.route.kv_transfer_bytes for output in check_outputs(server, cases)]
    assert all(moved)
    assert server.total("decode", "kv_transfer_bytes") == pytest.approx(sum(moved), abs=len(moved))
    assert server.total("prefill", "prefill_tokens") == sum(len(prompt) for prompt, _ in cases)
    assert server.total("decode", "prefill_tokens") == 0


def check_that_it_stays_local(server):
    for rank in server.ranks():
        assert psutil.Process(rank.pid).environ()["VLLM_NO_USAGE_STATS"] == "1"
    for process in server.processes():
        for connection in process.net_connections("inet"):
            if process.pid == server.process.pid and connection.raddr:
                continue  # the controller has asked the hub for the model
            assert is_loopback(connection.laddr.ip.removeprefix("::ffff:")), (process, connection)


class TestSmolLM2:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, cases):
        with serving(SMOLLM, *ON_VLLM, "--prefill", "1x1", "--decode", "2x1", **SMALL) as server:
            wait_for(lambda: all(group.state == "ready" for group in server.client.status().groups), 300)
            yield server

    def test_prefill_to_decode_gives_plain_vllms_tokens(self, server, cases):
        check_that_the_kv_moved(server, cases[SMOLLM])
        check_that_it_stays_local(server)

    def test_a_cancel_frees_both_sides(self, server):
        with server.client.stream(TEXTS[1], max_tokens=1500, ignore_eos=True) as stream:
            next(iter(stream))
            wait_for(lambda: server.total("decode", "pages_held"))
        server.wait_until_idle()
        assert server.total("decode", "generated_tokens") < 1000

    def test_a_killed_workers_stream_finishes_unchanged(self, server, cases):
        prompt, expected = cases[SMOLLM][1]
        with server.client.stream(prompt, **GREEDY) as stream:
            chunks = iter(stream)
            first = next(chunks)
            victim = wait_for(lambda: next((rank for rank in server.ranks("decode") if rank.running), None))
            assert not psutil.Process(victim.pid).children()
            os.kill(victim.pid, signal.SIGKILL)
            rest = list(chunks)

        assert [token for chunk in (first, *rest) for token in chunk.token_ids] == expected
        assert rest[-1].summary.route.failovers == 1


def test_a_model_with_experts_goes_from_tp_prefill_to_dp_decode(cases, tiny):
    layout = ("--prefill", "1x2", "--decode", "1x2")
    with serving(tiny("granite"), *ON_VLLM, *layout, prefill__tensor_parallel=2, **SMALL) as server:
        check_that_the_kv_moved(server, cases["moe"])
        assert all(rank.generated_tokens for rank in server.ranks("decode"))
        check_that_it_stays_local(server)


@pytest.mark.exhaustive
def test_a_model_that_only_vllm_has_serves_with_pp(cases):
    layout = ("--prefill", "0", "--decode", "1x2")
    with serving(GPT2, *ON_VLLM, *layout, decode__pipeline_parallel=2, cache__max_tokens=2048) as server:
        short, _ = check_outputs(server, cases[GPT2])
        assert server.client.generate(TEXTS[0], **GREEDY).text == short.text
        assert server.client.status().max_context == 1024


def test_a_misspelt_argument_ends_the_start(tiny):
    with Server(tiny("granite"), *ON_VLLM, "--prefill", "0", engine_args__enforce_eagre="true") as server:
        assert server.wait_for_exit(300) == 1
        assert (
            "engine_args.enforce_eagre is not an argument of vLLM's engine; did you mean enforce_eager?"
            in server.log
        )
