"""One cluster is rolled over from the native engine to vLLM, and is then run as any other. The tests go in order."""

import json
from urllib.request import urlopen

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.serving import serving, wait_for
from tests.support.tiny import random_prompt
from tests.support.workload import Traffic, kinds_of_request, outcome_of, write_byte_checkpoint

pytestmark = pytest.mark.timeout(900)

# Kinds of request. A seed gives other tokens on the other engine, and vLLM refuses the rest's temperature.
GREEDY, SEEDED_TOO = 1, 2
DEPLOYMENT = {
    "served_names": ["tiny"],
    "device": "cpu",
    "dtype": "float32",
    "cache": {"page_size": 32, "max_tokens": 8192},
    "limits": {"max_running": 2},
    "router": {"remote_prefill": "always"},
    "failures": {"timeout": "60s", "transfer_timeout": "120s"},
}
AUTOSCALING = {
    "policy": "slo",
    "targets": {"ttft_p95": "60s", "itl_p95": "10s"},
    "prefill": {"min": 1, "max": 1},
    "decode": {"min": 1, "max": 2},
    "window": "6s",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_byte_checkpoint(tmp_path_factory.mktemp("bytes"))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("deployment") / "native.yaml"
    file.write_text(json.dumps(DEPLOYMENT))
    with serving(folder, "-f", file) as server:
        on_vllm = DEPLOYMENT | {"model": str(folder), "engine": "vllm"}
        server.apply = lambda **changes: server.client.apply(json.dumps(on_vllm | changes))
        yield server


def engines(server):
    return {group.name: group.engine for group in server.client.status().groups}


def decode_groups(server):
    return [group for group in server.client.status().groups if group.role == "decode"]


def wait_for_decode_groups(server, count):
    wait_for(lambda: [group.state for group in decode_groups(server)] == ["ready"] * count, 600)


def test_a_rollout_to_vllm_fails_no_request_and_never_pairs_the_engines(server, folder):
    class Watched(Traffic):
        def watch(self, chunks):
            *_, last = chunks = list(chunks)
            routes.append(last.summary.route)
            pairs.update((link.source, link.destination) for link in server.client.status().links)
            return chunks

    routes, pairs, before = [], set(), engines(server)
    with Watched(server.client, folder, streams=1, pause=0.3, kinds=GREEDY):
        server.client.wait_until_settled(server.apply())
    engine_of = before | engines(server)

    assert [*engine_of.values()] == ["native", "native", "vllm", "vllm"]
    used = {(route.prefill_replica.split("/")[0], route.decode_replica.split("/")[0]) for route in routes}
    assert {(engine_of[one], engine_of[other]) for one, other in used | pairs if one and other} == {
        ("native", "native"),
        ("vllm", "vllm"),
    }
    assert not any(route.failovers for route in routes)


def test_the_openai_package_and_the_metrics_work(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=direct)
    prompt = random_prompt(70, seed=7)
    request = {"model": "tiny", "prompt": prompt, "max_tokens": 8, "seed": 5}

    whole = client.completions.create(**request, n=2)
    *pieces, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (
        "".join(piece.choices[0].text for piece in pieces) == whole.choices[0].text != whole.choices[1].text
    )
    assert last.usage.prompt_tokens_details.cached_tokens == 64

    scores = client.completions.create(**request, echo=True, logprobs=1).choices[0].logprobs.token_logprobs
    assert scores[0] is None and len(scores) > len(prompt) and max(scores[1:]) < 0

    words = ["हिन्दी", "தமிழ்", "北京", "🙂"]
    chat = client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "Which?"}],
        extra_body={"structured_outputs": {"choice": words}},
    )
    assert chat.choices[0].message.content in words

    server.wait_until_idle()
    with urlopen(f"{server.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    pages = {
        s.labels["state"]: s.value for f in families for s in f.samples if s.name == "crossfeed_kv_pages"
    }
    assert pages["cached"] and pages["cached"] + pages["free"] == 8192 // 32


def test_the_autoscaler_adds_a_group_under_load(server, folder):
    server.apply(autoscaling=AUTOSCALING)
    with Traffic(server.client, folder, streams=6, max_tokens=60, prompts=1, pause=0, kinds=SEEDED_TOO):
        wait_for(lambda: server.client.status().autoscaling.decisions, 240, "a decision")
    wait_for_decode_groups(server, 2)
    (decision,) = server.client.status().autoscaling.decisions
    assert (decision.action, decision.role) == ("grow", "decode")


def test_a_stream_moves_unchanged_from_a_group_that_drains_to_switch(server, folder):
    client, with_penalties = server.client, kinds_of_request(folder, max_tokens=400)[1]
    client.wait_until_settled(server.apply(decode={"groups": 2}))
    undisturbed = outcome_of(client.stream([5], **with_penalties))
    server.wait_until_idle()

    decoders = [psutil.Process(rank.pid) for rank in server.ranks("decode")]
    stream = client.stream([5], **with_penalties)
    chunks = [next(stream)]
    for process in decoders:  # so that the output cannot end first
        process.suspend()
    busy = wait_for(lambda: next((group for group in decode_groups(server) if group.ranks[0].running), None))
    plan = client.switch(busy.name, "prefill")
    wait_for(lambda: [group.state for group in decode_groups(server)] != ["ready"] * 2)
    for process in decoders:
        process.resume()
    chunks += stream
    assert outcome_of(chunks) == undisturbed
    assert chunks[-1].summary.route.decode_replica != f"{busy.name}/0"

    client.wait_until_settled(plan)
    prompts = (random_prompt(30, seed) for seed in range(100, 1000))
    wait_for(
        lambda: client.generate(next(prompts), max_tokens=2).summary.route.prefill_replica == f"{busy.name}/0"
    )
    client.wait_until_settled(client.switch(busy.name, "decode"))


def test_the_autoscaler_drains_a_spare_group_under_traffic(server, folder):
    with Traffic(server.client, folder, streams=1, max_tokens=4, prompts=1, pause=1, kinds=SEEDED_TOO):
        server.apply(
            decode={"groups": 2}, autoscaling=AUTOSCALING | {"shrink": {"after": "2s", "cooldown": "1s"}}
        )
        wait_for_decode_groups(server, 1)
    assert server.client.status().autoscaling.decisions[-1].action == "shrink"
    assert server.client.status().controller.failed_groups == 0
    server.wait_until_idle()
