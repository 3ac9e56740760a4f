"""The SDK, its examples and the measuring commands, against a real model behind real routers."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

import crossfeed
from tests.sdk.clients import connecting
from tests.support.certificates import write_certificates
from tests.support.parts import free_port
from tests.support.scripted import SMOLLM
from tests.support.serving import CROSSFEED, Router, serving

EXAMPLES = Path(__file__).parents[2] / "examples"
QUESTION = [{"role": "user", "content": "Translate into Hindi and Chinese, with emoji: good morning"}]
# The seed is left to the first router, which may be the one that dies.
OPTIONS = {"max_tokens": 20, "ignore_eos": True, "temperature": 0.8, "frequency_penalty": 0.5, "n": 2}


@pytest.fixture(scope="module")
def server():
    port = free_port()
    flags = ["--device=cpu", "--dtype=float32", "--prefill=0", "--decode=2x1", f"--controller-port={port}"]
    with serving(SMOLLM, *flags, cache__max_tokens=2048, limits__max_context=256) as server:
        server.controller = f"127.0.0.1:{port}"
        yield server


def metric(router, name):
    with urlopen(f"{router.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def check_streams_outlive(fault, addresses, server):
    """Under both clients at once, the fault comes after each has had its first token."""
    with ExitStack() as stack:
        clients = [stack.enter_context(connecting(kind))(addresses) for kind in ("Client", "AsyncClient")]
        streams = [client.stream_chat(QUESTION, **OPTIONS) for client in clients]
        firsts = [next(stream) for stream in streams]
        request_ids = [stream.request_id for stream in streams]
        fault()
        with ThreadPoolExecutor() as threads:
            rests = list(threads.map(list, streams))
        answers = [stream.answer() for stream in streams]

    again = [server.client.stream_chat(QUESTION, seed=answer.summary.seed, **OPTIONS) for answer in answers]
    for first, rest, request_id, answer, repeat in zip(
        firsts, rests, request_ids, answers, again, strict=True
    ):
        finishes = [(chunk.index, chunk.summary.request_id) for chunk in (first, *rest) if chunk.summary]
        assert sorted(finishes) == [(0, request_id), (1, request_id)]
        for choice, expected in zip(answer.choices, repeat.answer().choices, strict=True):
            assert (choice.token_ids, choice.text) == (expected.token_ids, expected.text)
            assert choice.summary.usage.completion_tokens == OPTIONS["max_tokens"]
    return answers


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_a_stream_outlives_its_router(server, name):
    with Router("router", f"--controller={server.controller}", "--port=0", "--http-port=0") as doomed:
        doomed.wait_until_ready()
        doomed.client.wait_until_ready(60)
        before = metric(server, "crossfeed_requests_total")
        try:
            addresses = [doomed.address, server.address]
            check_streams_outlive(lambda: doomed.process.send_signal(signal.Signals[name]), addresses, server)
        finally:
            doomed.process.kill()
    # Four choices were resumed here, and four were computed again for comparison.
    assert metric(server, "crossfeed_requests_total") - before == 8
    server.wait_until_idle()


def test_both_clients_generate_and_administer_over_mutual_tls(server, tmp_path):
    pems, flags = (
        write_certificates(tmp_path),
        [f"--controller={server.controller}", "--port=0", "--http-port=0"],
    )
    flags += [f"--tls-cert={pems.server_cert}", f"--tls-key={pems.server_key}", f"--tls-client-ca={pems.ca}"]
    for kind in ("api", "admin"):
        (tmp_path / kind).write_text(f"the-{kind}-key")
        flags.append(f"--{kind}-key-file={tmp_path / kind}")
    tls = crossfeed.Tls(ca=pems.ca, cert=pems.client_cert, key=pems.client_key)
    stranger = crossfeed.Tls(ca=pems.ca, cert=pems.stranger_cert, key=pems.stranger_key)

    with Router("router", *flags) as router:
        router.wait_until_ready()
        for kind in ("Client", "AsyncClient"):
            with connecting(kind) as connect:
                user = connect(router.address, tls=tls, api_key="the-api-key")
                user.wait_until_ready(60)
                assert user.generate("The capital of France is", max_tokens=1, temperature=0).text == " Paris"
                with pytest.raises(crossfeed.PermissionDeniedError):
                    user.scale(decode=3, dry_run=True)
                operator = connect(router.address, tls=tls, admin_key="the-admin-key")
                assert operator.scale(decode=3, dry_run=True).steps == ["start a decode group"]
                with pytest.raises(crossfeed.UnavailableError):
                    connect(router.address, tls=stranger, api_key="the-api-key", retries=0).models()


@pytest.mark.parametrize(
    ("example", "expected"),
    [("stream", "Paris"), ("batch", "positive: Wonderful"), ("structured_output", "'is_capital': ")],
)
def test_an_example_runs(server, example, expected):
    environment = os.environ | {"CROSSFEED_ADDRESS": server.address}
    assert expected in subprocess.check_output(
        [sys.executable, EXAMPLES / f"{example}.py"], env=environment, text=True
    )


def test_bench_and_verify_work_on_a_real_model(server, tmp_path):
    def run(*arguments):
        return json.loads(
            subprocess.check_output([*CROSSFEED, *arguments, "--json", f"--address={server.address}"])
        )

    sizes = [
        "--requests=3",
        "--concurrency=1",
        "--prompt-tokens=48",
        "--shared-tokens=32",
        "--output-tokens=4",
    ]
    requests = run("bench", *sizes)["requests"]
    assert [(each["output_tokens"], each["error"]) for each in requests] == [(4, None)] * 3
    assert max(each["cached_tokens"] for each in requests) == 32

    (prompts := tmp_path / "prompts").write_text("One, two,\nनमस्ते\n", encoding="utf-8")
    result = run(
        "verify", f"--against={server.url}", f"--prompts={prompts}", "--max-tokens=6", "--tolerance=0.001"
    )
    assert result["agree"] and [each["tokens"] for each in result["prompts"]] == [6, 6]


def test_a_stream_outlives_its_worker(server):
    """Last, since it leaves a group starting."""

    def kill_a_busy_rank():
        os.kill(max(server.ranks(), key=lambda rank: rank.running).pid, signal.SIGKILL)

    answers = check_streams_outlive(kill_a_busy_rank, [server.address], server)
    assert any(choice.summary.route.failovers for answer in answers for choice in answer.choices)
