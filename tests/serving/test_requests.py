"""What a client sees, in every layout."""

import json
import math
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from crossfeed import InvalidRequestError
from tests.serving.conftest import GREEDY, PAGE_SIZE
from tests.support.oracle import TOLERANCE
from tests.support.serving import CROSSFEED, wait_for
from tests.support.tiny import EOS, VOCAB_SIZE, random_prompt, text_of


def generate_together(client, prompts, **sampling):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: client.generate(prompt, **sampling), prompts))


@pytest.mark.parametrize("length", [1, PAGE_SIZE - 1, PAGE_SIZE, PAGE_SIZE + 1, 40, 41, 127])
def test_greedy_outputs_equal_transformers(cluster, length):
    server, prompt = cluster.server, random_prompt(length)
    computed_before = server.total("decode", "prefill_tokens")

    output = server.client.generate(prompt, max_tokens=10, **GREEDY)

    cluster.oracle.check_answer(prompt, output)
    assert output.text.strip() == text_of(output.token_ids)
    assert (output.summary.finish_reason, len(output.token_ids)) == ("length", 10)
    computed_by_decode = server.total("decode", "prefill_tokens") - computed_before
    assert computed_by_decode == (0 if cluster.split else length)
    assert (output.summary.route.kv_transfer_bytes > 0) == cluster.split


def test_concurrent_requests_do_not_affect_each_other(cluster):
    prompts = [random_prompt(3 + 5 * index, seed=1) for index in range(16)]
    outputs = generate_together(cluster.server.client, prompts, max_tokens=12, **GREEDY)
    for prompt, output in zip(prompts, outputs, strict=True):
        cluster.oracle.check_answer(prompt, output)
    assert len({output.summary.route.decode_replica for output in outputs}) == len(
        cluster.server.ranks("decode")
    )


def test_a_cached_prefix_is_neither_computed_nor_moved_again(cluster):
    client, shared = cluster.server.client, random_prompt(5 * PAGE_SIZE + 3, seed=2)
    prompts = [shared + random_prompt(6, seed) for seed in (3, 4)]

    cold, warm = (client.generate(prompt, max_tokens=6, **GREEDY) for prompt in prompts)

    assert (cold.summary.usage.cached_tokens, warm.summary.usage.cached_tokens) == (0, 5 * PAGE_SIZE)
    assert warm.summary.route.kv_transfer_bytes * 7 == cold.summary.route.kv_transfer_bytes * 2
    cluster.oracle.check_answer(prompts[1], warm)


def test_a_prompt_that_is_cached_whole_still_gets_its_output(cluster):
    prompt = random_prompt(3 * PAGE_SIZE, seed=5)
    for _ in range(2):
        output = cluster.server.client.generate(prompt, max_tokens=4, **GREEDY)
        cluster.oracle.check_answer(prompt, output)
    assert output.summary.route.kv_transfer_bytes == 0


def test_preempted_requests_get_the_same_outputs(cluster):
    before = cluster.server.total("decode", "preemptions")
    prompts = [random_prompt(50, seed) for seed in range(10, 20)]

    outputs = generate_together(cluster.server.client, prompts, max_tokens=70, **GREEDY)

    assert cluster.server.total("decode", "preemptions") > before
    for prompt, output in zip(prompts, outputs, strict=True):
        cluster.oracle.check_answer(prompt, output)


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(cluster):
    client, prompt = cluster.server.client, random_prompt(30, seed=6)
    sampling = {"max_tokens": 12, "top_p": 0.9, "frequency_penalty": 0.5, "ignore_eos": True}

    alone = client.generate(prompt, seed=7, **sampling).token_ids

    assert [a.token_ids for a in generate_together(client, [prompt] * 4, seed=7, **sampling)] == [alone] * 4
    assert client.generate(prompt, seed=8, **sampling).token_ids != alone


def test_penalties_count_the_token_that_prefill_sampled(cluster):
    prompt, bias = random_prompt(20, seed=7), {10: 14.0, 11: 13.0}
    output = cluster.server.client.generate(
        prompt, max_tokens=16, temperature=0, logit_bias=bias, frequency_penalty=2, logprobs=3
    )

    for index, logprobs in enumerate(cluster.oracle.logprobs(prompt, output.token_ids)):
        reported = output.logprobs[index].top
        assert [entry.token_id for entry in reported] == logprobs.topk(3).indices.tolist()
        assert [entry.logprob for entry in reported] == pytest.approx(
            logprobs.topk(3).values.tolist(), abs=TOLERANCE
        )
        for token, amount in bias.items():
            logprobs[token] += amount
        for token in output.token_ids[:index]:
            logprobs[token] -= 2
        assert output.token_ids[index] == logprobs.argmax()
    assert output.token_ids[0] in bias


def test_an_output_whose_first_token_is_eos_stops_there(cluster):
    prompt = random_prompt(45, seed=8)  # several chunks, so decode has begun to pull
    output = cluster.server.client.generate(prompt, max_tokens=10, temperature=0, logit_bias={EOS: 100})
    assert (output.token_ids, output.text, output.summary.finish_reason) == ([EOS], "", "stop")


@pytest.mark.parametrize("limit", [1, 2])
def test_max_tokens_is_exact_across_the_handoff(cluster, limit):
    prompt = random_prompt(45, seed=20 + limit)
    output = cluster.server.client.generate(prompt, max_tokens=limit, **GREEDY)
    cluster.oracle.check_answer(prompt, output)
    assert (output.summary.usage.completion_tokens, output.summary.finish_reason) == (limit, "length")


def test_a_stop_string_may_begin_in_prefills_token_and_end_in_decodes(cluster):
    client, prompt = cluster.server.client, random_prompt(12, seed=9)
    first, second = client.generate(prompt, max_tokens=2, temperature=0).token_ids

    output = client.generate(prompt, max_tokens=200, temperature=0, stop=text_of([first, second])[1:])

    assert (output.text.strip(), output.token_ids, output.summary.finish_reason) == (
        "t",
        [first, second],
        "stop",
    )
    assert output.summary.usage.completion_tokens == 2


def test_a_stop_token_ends_the_output(cluster):
    client, prompt = cluster.server.client, random_prompt(12, seed=10)
    tokens = client.generate(prompt, max_tokens=6, temperature=0).token_ids
    output = client.generate(prompt, max_tokens=50, temperature=0, stop_token_ids=[tokens[4]])
    assert (output.token_ids, output.summary.finish_reason) == (tokens[: tokens.index(tokens[4]) + 1], "stop")


def test_closing_a_stream_stops_the_work(cluster):
    server = cluster.server
    before = server.total("decode", "generated_tokens")
    with server.client.stream(random_prompt(5), max_tokens=370, temperature=0) as stream:
        next(stream), next(stream)
    server.wait_until_idle()
    assert server.total("decode", "generated_tokens") - before < 369


def test_bad_requests_are_refused_and_harm_no_other(cluster):
    client, prompt = cluster.server.client, random_prompt(20, seed=11)
    bad = [
        ("", {}, "empty"),
        (random_prompt(400), {}, "384"),
        ([5, VOCAB_SIZE], {}, "outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ([2**32 + 5], {}, "4294967301.* outside the vocabulary"),  # 5, if it were cut to 32 bits
        ([5], {"logit_bias": {VOCAB_SIZE: 1}}, "outside the vocabulary"),
        ([5], {"temperature": math.nan}, "temperature"),
    ]
    with ThreadPoolExecutor() as pool:
        good = pool.submit(client.generate, prompt, max_tokens=30, **GREEDY)
        for bad_prompt, sampling, cause in bad:
            with pytest.raises(InvalidRequestError, match=cause):
                client.generate(bad_prompt, **sampling)
        extreme = client.generate(
            [5], max_tokens=3, temperature=1e-5, top_p=0, top_k=2**31 - 1, seed=-(2**63)
        )
        cluster.oracle.check_answer(prompt, good.result())
    assert extreme.token_ids == client.generate([5], max_tokens=3, temperature=0).token_ids


def test_an_output_may_fill_the_whole_pool(cluster):
    prompt = random_prompt(375, seed=12)
    output = cluster.server.client.generate(prompt, **GREEDY)
    cluster.oracle.check_answer(prompt, output)
    assert (len(output.token_ids), output.summary.finish_reason) == (9, "length")


def test_http_serves_completions_and_counts_the_transfer(cluster):
    server, prompt = cluster.server, random_prompt(19, seed=13)
    body = {"prompt": prompt, "max_tokens": 5, "temperature": 0, "logprobs": 1, "return_token_ids": True}
    post = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode())

    (choice,) = json.load(urllib.request.urlopen(post))["choices"]

    cluster.oracle.check_greedy(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    assert urllib.request.urlopen(f"{server.url}/readyz").status == 200
    metrics = urllib.request.urlopen(f"{server.url}/metrics").read().decode()
    values = dict(line.rsplit(" ", 1) for line in metrics.splitlines() if not line.startswith("#"))
    assert float(values["crossfeed_kv_transfer_bytes_total"]) == server.total("decode", "kv_transfer_bytes")


def test_status_lists_each_rank_and_its_process(cluster):
    server = cluster.server
    printed = subprocess.check_output([*CROSSFEED, "status", "--json", "--address", server.address])
    groups = json.loads(printed)["groups"]
    assert {group["state"] for group in groups} == {"ready"}
    assert [group["role"] for group in groups] == (["prefill"] if cluster.split else []) + ["decode"]
    pids = {rank["pid"] for group in groups for rank in group["ranks"]}
    assert len(pids) == len(server.ranks())
    wait_for(lambda: pids <= {process.pid for process in server.processes()})
