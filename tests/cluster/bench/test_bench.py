import asyncio
import json
import re
import resource
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from crossfeed.cluster import charts
from crossfeed.cluster.bench.endpoints import TokenCounts
from crossfeed.cluster.bench.report import LatencyTargets, summarize
from crossfeed.cluster.bench.run import BenchTiming, run
from crossfeed.cluster.bench.workload import PromptGenerator, PromptKind, rescaled, synthetic
from crossfeed.cluster.traces.trace import Trace, TraceRequest
from tests.cluster.bench.other_server import EVENTS, other  # noqa: F401

SMALL = ["--requests=4", "--prompt-tokens=20", "--output-tokens=3"]


@pytest.fixture
def server(other):  # noqa: F811
    return other


def measured(cli, *flags):
    code, out, err = cli("bench", "--json", *flags)
    assert (code, err) == (0, "")
    return json.loads(out)


@pytest.mark.parametrize("send", ["tokens", "text", "chat"])
def test_grpc_and_http_send_the_same_load_and_count_it_alike(cli, front, backend, send):
    flags = [*SMALL, "--seed=1", "--concurrency=1", f"--send={send}", "--target-ttft=1h", "--target-itl=1h"]
    results = [
        measured(cli, *flags, where) for where in (f"--address={front.address}", f"--url={front.url}/v1")
    ]
    prompts = [list(order.prompt) for order in backend.opened]
    assert prompts[:5] == prompts[5:] and len(set(map(tuple, prompts))) == 5  # with the warm-up
    assert send == "chat" or {len(prompt) for prompt in prompts[1:5]} == {20}
    for result in results:
        counts = [
            (each["prompt_tokens"], each["output_tokens"], each["cached_tokens"])
            for each in result["requests"]
        ]
        assert counts == [(len(prompts[1]), 3, 1)] * 4
        assert all(0 < each["ttft"] + sum(each["itl"]) <= each["latency"] for each in result["requests"])
        assert (result["version"], result["settings"]["model"], result["summary"]["good_share"]) == (
            1,
            "smol",
            1,
        )


def test_the_load_fits_the_context_and_vocabulary_of_the_model_that_is_named(cli, front, backend):
    other_model = replace(backend.model, names=("long",), vocab_size=500, max_context=1000, id="second")
    backend.older_models = [other_model]
    measured(cli, *SMALL, f"--address={front.address}", "--model=long", "--prompt-tokens=600")
    assert max(max(request.prompt) for request in backend.opened) < 500


def test_another_server_is_sent_the_key_and_only_tokens_are_timed(cli, server, monkeypatch):
    monkeypatch.setenv("CROSSFEED_API_KEY", "k")
    result = measured(cli, *SMALL, f"--url={server.url}", "--send=chat", "--no-ignore-eos")
    assert [(len(each["itl"]), each["output_tokens"]) for each in result["requests"]] == [(1, 3)] * 4
    path, key, body = server.seen[-1]
    assert (path, key, body["model"], "ignore_eos" in body) == (
        "/v1/chat/completions",
        "Bearer k",
        "other",
        False,
    )


def test_a_key_in_the_environment_may_end_in_a_line_break(cli, server, monkeypatch):
    monkeypatch.setenv("CROSSFEED_API_KEY", "k\r\n")  # as from a Secret that was made from a file
    measured(cli, *SMALL, f"--url={server.url}")
    assert {key for _, key, _ in server.seen} == {"Bearer k"}


@pytest.mark.parametrize(
    "content",
    [
        "# team keys\nabc123\n".encode("utf-8-sig"),
        "# team keys\r\n\r\nabc123\r\n".encode("utf-16"),
        "# clés\nabc123\nexpires in June\n".encode("latin-1"),
    ],
    ids=["bom", "utf-16-crlf", "latin-1-and-a-note"],
)
def test_a_client_command_sends_a_key_files_first_key(cli, server, tmp_path, content):
    (keys := tmp_path / "keys").write_bytes(content)
    measured(cli, *SMALL, f"--url={server.url}", f"--api-key-file={keys}")
    assert {key for _, key, _ in server.seen} == {"Bearer abc123"}


def test_a_trace_keeps_its_times_and_its_shared_prefixes(cli, server, tmp_path):
    rows = [(0, [1, 2]), (1000, [1, 3]), (2000, [4, 5]), (9e8, [6, 7])]
    lines = [
        {"timestamp": time, "input_length": 1024, "output_length": 32, "hash_ids": ids} for time, ids in rows
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = [f"--url={server.url}", f"--trace={trace}", "--speed=20", "--requests=3", "--concurrency=1"]
    assert "the context has 200: see --shrink" in cli("bench", *flags)[2]

    requests = measured(cli, *flags, "--shrink=16")["requests"]
    assert [each["due"] for each in requests] == [0, 0.05, 0.1]
    assert all(each["sent"] > each["due"] - 0.002 for each in requests)
    first, second, third = (body["prompt"] for _, _, body in server.seen[1:])
    assert (len(first), server.seen[1][2]["max_tokens"]) == (64, 2)
    assert first[:32] == second[:32] != third[:32] and first[32:] != second[32:]


@pytest.mark.parametrize("shrink", [1, 8, 10, 33, 50, 100, 200])
@pytest.mark.parametrize("block_tokens", [64, 512])
def test_shrinking_keeps_the_shared_fraction_of_a_prompt(block_tokens, shrink):
    blocks = tuple(range(12_800 // block_tokens))
    shared = blocks[: 6144 // block_tokens]
    forked = shared + tuple(-name for name in blocks[len(shared) :])
    requests = [TraceRequest(0, 12_800, 1, each) for each in (blocks, forked, shared, blocks)]
    trace = rescaled(Trace(requests, block_tokens), None, 1, shrink)
    prompts = PromptGenerator(trace, PromptKind.TOKENS, None, 0)
    fractions = [np.equal(prompts[0], prompts[index]).cumprod().mean() for index in (1, 2, 3)]
    assert fractions == pytest.approx([0.48, 0.48, 1], abs=0.03)


def test_synthetic_load_has_its_rate_and_prefix_and_is_new_for_each_seed():
    trace = synthetic(2000, 12, 3, shared_tokens=8, rate=50, seed=0)
    assert trace.requests[-1].time == pytest.approx(40, rel=0.1)
    prompts, next_run = (PromptGenerator(trace, PromptKind.TOKENS, 300, seed) for seed in (0, 1))
    assert prompts[0][:8] == prompts[1][:8] != next_run[0][:8] and prompts[0][8:] != prompts[1][8:]
    assert max(max(prompts[index]) for index in range(2000)) == 299


@pytest.mark.parametrize(("concurrency", "expected"), [(3, 3), (None, 20)])
def test_concurrency_bounds_the_open_requests(concurrency, expected):
    class CountingEndpoint:
        now = peak = 0

        async def send(self, prompt, output_tokens, on_tokens):
            self.now += 1
            self.peak = max(self.peak, self.now)
            for _ in range(100):
                await asyncio.sleep(0)
            self.now -= 1
            return TokenCounts(1, 1, 0)

    trace, target, timings = synthetic(20, 1, 1, 0, None, 0), CountingEndpoint(), []
    asyncio.run(
        run(target, trace, PromptGenerator(trace, PromptKind.TOKENS, None, 0), concurrency, timings.append)
    )
    assert (target.peak, len(timings)) == (expected, 20)


def test_the_limit_on_open_files_is_raised_for_http(cli, server, monkeypatch):
    limits = [(1024, 4096)]
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda kind, values: limits.append(values))
    measured(cli, *SMALL, f"--url={server.url}")
    assert limits[-1] == (4096, 4096)


def test_goodput_counts_only_requests_that_met_both_targets():
    def timing(ttft, latency, **rest):
        return BenchTiming(0, 0, 1, ttft, latency, [latency - ttft], 100, 11, 25, **rest)

    timings = [timing(1, 2), timing(3, 4), timing(1, 9), timing(0.5, 0.6, error="lost")]
    summary = summarize(timings, LatencyTargets(ttft=2, itl=0.1))
    assert (summary.seconds, summary.goodput, summary.good_share, summary.errors) == (
        10,
        0.1,
        0.25,
        {"lost": 1},
    )
    assert (summary.output_tokens_per_second, summary.cached_share) == (3.3, 0.25)
    assert (summary.ttft.p50, summary.ttft.p90, summary.time_per_token.max) == (1, pytest.approx(2.6), 0.8)


def test_failures_are_counted_by_cause_and_stay_text(cli, server, tmp_path):
    broken = [429, EVENTS[:2], EVENTS[:4], [{"error": {"message": "<script>"}}], [[]]]
    answers = iter([EVENTS, EVENTS, *broken])
    server.answer = lambda body: next(answers)
    flags = [
        *SMALL,
        "--requests=6",
        "--concurrency=1",
        f"--url={server.url}",
        f"--report={tmp_path / 'r.html'}",
    ]
    code, out, _ = cli("bench", *flags)
    assert code == 0 and "1 requests succeeded and 5 failed" in out and "time to first token" in out
    for cause in (
        "answered 429: refused",
        "ended without a finish reason",
        "no usage",
        "<script>",
        "does not answer as",
    ):
        assert cause in out
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.count("<svg") == 4 and "&lt;script&gt;" in page and not re.search("<script|src=|href=", page)

    answers = iter([EVENTS, *[503] * 6])
    assert cli("bench", *flags)[::2] == (1, "error: every request failed\n")


@pytest.mark.parametrize(
    "event", [{"choices": [{"delta": "a"}]}, {"usage": {"prompt_tokens": None, "completion_tokens": None}}]
)
def test_a_malformed_event_fails_only_its_request(cli, server, event):
    answers = iter([EVENTS, [*EVENTS, event], EVENTS])
    server.answer = lambda body: next(answers)
    summary = measured(cli, *SMALL, "--requests=2", "--concurrency=1", f"--url={server.url}")["summary"]
    assert (summary["succeeded"], summary["failed"]) == (1, 1)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--speed=2", "--speed has no effect without --trace"),
        ("--trace=t --rate=1", "--rate has no effect with --trace"),
        ("--rate=0", "above 0"),
        ("--shared-tokens=21", "more than --prompt-tokens"),
        ("--address=127.0.0.1:1", "two servers"),
        ("--tls", "https://"),
        ("--url=127.0.0.1:1", "a URL must be like"),
        ("--report=absent/r.html", "cannot write"),
    ],
)
def test_a_mistake_is_found_before_anything_is_sent(cli, server, flags, expected):
    sizes = [] if "--trace" in flags else SMALL
    code, out, err = cli("bench", *sizes, f"--url={server.url}", *flags.split())
    assert (bool(code), out, err.count("\n"), server.seen) == (True, "", 1, [])
    assert expected in err


@pytest.mark.parametrize(
    "points", [[], [(0, 0)], [(1, 0.3), (2, float("nan")), (7e6, 0.05)], [(0.001, 1e-9), (5, 5)]]
)
def test_a_chart_keeps_any_points_inside_its_plot(points):
    figure = charts.chart("<t>", [charts.Series("a&b", points)] * 2, x_label="x", y_label="y")
    line = ElementTree.fromstring(figure).findall("svg/path")[-1].get("d")
    places = [tuple(map(float, pair.split())) for pair in re.findall(r"[ML]([\d.-]+ [\d.-]+)", line)]
    assert len(places) == min(len(points), 2)
    assert all(56 <= x <= 544 and 10 <= y <= 208 for x, y in places)
