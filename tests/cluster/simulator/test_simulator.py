import json
import random

import pytest
import typer
from typer.testing import CliRunner

from crossfeed.cluster.cli.simulate import simulate as simulate_command
from crossfeed.cluster.planning.gpus import find_gpu
from crossfeed.cluster.simulator.cost_model.estimated import Estimated
from crossfeed.cluster.simulator.hardware import Measured, read_profile
from crossfeed.cluster.simulator.scheduler import TOKEN, SkippingScheduler
from crossfeed.cluster.simulator.search import Search
from crossfeed.cluster.simulator.simulation import Simulation
from crossfeed.cluster.traces.trace import Trace, TraceRequest
from crossfeed.core.errors import SetupError
from crossfeed.core.kv_cache.page_pool import PagePool
from crossfeed.core.protocol.events import TokenOutput
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.roles import Role
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from tests.support.published import PUBLISHED
from tests.support.simulated import deployment, profile, simulate, traffic
from tests.support.tiny import write_config


@pytest.mark.parametrize("seed", range(6))
def test_skipping_steps_equals_planning_them(seed):
    draws = random.Random(seed)
    skipping, planning = (SkippingScheduler(SchedulerLimits(4, 100, 4, 16), pages=30) for _ in range(2))
    for number in range(20):
        prompt = [draws.randrange(2)] * draws.randrange(1, 40)
        request = EngineRequest(number, prompt, len(prompt), SamplingParams(draws.randrange(1, 60)))
        skipping.add(request)
        planning.add(request)

    def step(scheduler):
        plan = scheduler.plan()
        scheduler.commit(plan, [TOKEN] * len(plan.work), {})

    def state(scheduler):
        outputs = scheduler.take_outputs()
        return (
            [event for event in outputs.events if not isinstance(event, TokenOutput)],
            outputs.load[:3],
            outputs.load[5:],
        )

    skipped = 0
    while any(planning.load()[:2]):
        steps = skipping.steady_steps(64)[0]
        skipping.skip_steps(steps) if steps else step(skipping)
        for _ in range(steps or 1):
            step(planning)
        skipped += steps
        assert state(skipping) == state(planning)
    assert skipped > 100


@pytest.mark.parametrize(("prefill", "handoff"), [("0", 0), ("1x1", 0.001)])
def test_a_lone_request_takes_what_its_steps_cost(prefill, handoff):
    outcome = simulate(deployment(prefill), Trace([TraceRequest(0, 1000, 101)]))
    assert outcome.first_token[0] == pytest.approx(0.02 + 1000 * 0.001)
    assert outcome.inter_token[0] == pytest.approx(0.022 + handoff / 100)
    assert outcome.gpu_hours * 3600 == pytest.approx((1.02 + 2.2 + handoff) * (1 + (prefill != "0")))


def test_a_prompt_stalls_the_decodes_of_its_whole_group_unless_it_is_disaggregated():
    trace = Trace([TraceRequest(0, 10, 101), TraceRequest(1, 1000, 1)])
    gaps = [simulate(deployment(*layout), trace).inter_token[0] for layout in (("0", "1x2"), ("1x1", "1x1"))]
    assert gaps == pytest.approx([0.022 + 1 / 100, 0.022], rel=0.01)


def test_shared_prefixes_are_found_through_the_router():
    trace = Trace([TraceRequest(10 * n, 1100, 2, (n % 3, 3 + n % 3)) for n in range(9)])
    outcome = simulate(deployment("3x1"), trace)
    assert outcome.cached_tokens == 6 * 1024
    assert outcome.first_token[3:].max() < 0.1


def long_context(pages):
    layout = profile(per_prompt_token=1e-5).layouts[0]
    sizes = {"max_context": 40_000, "max_step_tokens": 40_000, "page_size": 16, "pages": pages}
    return profile().model_copy(update={"layouts": [layout.model_copy(update=sizes)]})


def test_a_longer_prompt_takes_no_more_simulated_pages(monkeypatch):
    taken, take = [], PagePool._take
    monkeypatch.setattr(PagePool, "_take", lambda pool: taken.append(1) or take(pool))
    counts = []
    for tokens in (1000, 32_000):
        simulate(deployment("0"), Trace([TraceRequest(0, tokens, 2)]), long_context(10_000))
        counts.append(len(taken) - sum(counts))
    assert 0 < counts[1] <= counts[0]


def test_enlarged_pages_give_the_latencies_of_real_ones_in_a_full_pool(monkeypatch):
    draws = random.Random(0)
    trace = Trace([TraceRequest(0, draws.randrange(500, 8000), 100) for _ in range(80)])
    enlarged = simulate(deployment("0"), trace, long_context(2600))
    monkeypatch.setattr("crossfeed.cluster.simulator.paging._MAX_PAGE_SIZE", 1)
    real = simulate(deployment("0"), trace, long_context(2600))
    assert enlarged.first_token.mean() == pytest.approx(real.first_token.mean(), rel=0.06)
    assert (
        real.first_token.mean()
        > 1.2 * simulate(deployment("0"), trace, long_context(9000)).first_token.mean()
    )


def simulate_counting_ticks(monkeypatch, asked, trace):
    ticks, tick = [], Simulation._tick
    with monkeypatch.context() as patch:
        patch.setattr(Simulation, "_tick", lambda simulation: ticks.append(1) or tick(simulation))
        return simulate(asked, trace), len(ticks)


POLICY = {"autoscaling__targets": "{ttft_p95: 3s, itl_p95: 60ms}", "autoscaling__shrink__after": "30s"}


@pytest.mark.parametrize("policy", ["fixed", "target", "slo"])
def test_a_longer_gap_between_requests_takes_no_more_ticks(monkeypatch, policy):
    asked = deployment(**POLICY, autoscaling__policy=policy)
    traces = (Trace([TraceRequest(gap * n, 100, 10) for n in range(4)]) for gap in (200, 2000))
    short, long = (simulate_counting_ticks(monkeypatch, asked, trace)[1] for trace in traces)
    assert long == short < 100


@pytest.mark.parametrize(("policy", "least"), [("fixed", 1), ("target", 1), ("slo", 1), ("slo", 0)])
def test_skipping_idle_seconds_equals_ticking_through_them(monkeypatch, policy, least):
    asked = deployment("0", **POLICY, autoscaling__policy=policy, autoscaling__decode__min=least)
    burst = 30, 2, 1000, 30
    trace = traffic((300, 0.03, 500, 20), burst, (1300, 0, 0, 0), burst, (400, 0.02, 500, 20))
    skipping, few = simulate_counting_ticks(monkeypatch, asked, trace)
    monkeypatch.setattr(Simulation, "_skip_idle", lambda *_: 0)
    ticking, many = simulate_counting_ticks(monkeypatch, asked, trace)
    assert few < many / 2 and (policy == "fixed" or len(ticking.decisions) > 2)
    assert (skipping.decisions, skipping.sizes) == (ticking.decisions, ticking.sizes)
    assert skipping.first_token.tolist() == ticking.first_token.tolist()


def test_requests_that_fail_count_as_misses():
    outcome = simulate(deployment(), Trace([TraceRequest(0, 9000, 2), TraceRequest(1, 10, 2)]))
    assert (outcome.failed, outcome.slo_attainment) == (1, 0.5)
    assert outcome.warnings == ["1 failed: longer than the context of 8,192 tokens"]
    flood = simulate(deployment(router__max_queued=5), traffic((1, 100, 500, 50)))
    assert flood.failed > 20
    assert "overloaded" in flood.warnings[0]


def test_draining_migrates_long_requests_and_its_time_is_paid_for():
    settings = {"autoscaling__policy": "target", "autoscaling__shrink__after": "20s"}
    outcome = simulate(deployment("0", "2x1", **settings), Trace([TraceRequest(0, 100, 4000)] * 2))
    shrunk = outcome.decisions[0][0]
    assert shrunk < outcome.sizes[-1].time < shrunk + 5 < outcome.seconds
    assert (outcome.failed, outcome.sizes[-1].decode) == (0, 1)


@pytest.mark.parametrize(
    ("targets", "load", "verdict"),
    [
        (
            "{ttft_p95: 3s, itl_p95: 60ms}",
            (1, 20, 100),
            "Splitting does not pay: it needs 2 GPUs, and colocated groups need 1.",
        ),
        ("{ttft_p95: 9s, itl_p95: 30ms}", (1.5, 1000, 40), "Splitting pays: it needs 3 GPUs"),
        ("{itl_p95: 1ms}", (1, 20, 10), "No fixed layout of up to 16 GPUs meets the targets."),
    ],
)
def test_the_search_says_whether_splitting_pays(targets, load, verdict):
    asked = deployment(autoscaling__targets=targets, autoscaling__max_gpus=16)
    found = Search(asked, traffic((100, *load)), Measured(profile((1, 2)), "test")).cheapest()
    assert found.verdict.startswith(verdict)
    assert found.best is None or found.best.slo_attainment >= 0.95


@pytest.mark.parametrize(("max_gpus", "split"), [(3, 3), (2, None)])
def test_the_search_tries_nothing_above_max_gpus(monkeypatch, max_gpus, split):
    tried, run = [], Simulation.run
    monkeypatch.setattr(Simulation, "run", lambda *given: tried.append(run(*given)) or tried[-1])
    asked = deployment(autoscaling__targets="{ttft_p95: 9s, itl_p95: 30ms}", autoscaling__max_gpus=max_gpus)
    found = Search(asked, traffic((100, 1.5, 1000, 40)), Measured(profile(), "test")).cheapest()
    assert (found.split and found.split.peak_gpus) == split
    assert max(outcome.peak_gpus for outcome in tried) == max_gpus


def test_a_search_in_excerpts_is_checked_on_the_whole_trace(monkeypatch):
    monkeypatch.setattr("crossfeed.cluster.simulator.search._EXCERPT_REQUESTS", 60)
    asked = deployment(autoscaling__targets="{ttft_p95: 5s}")
    trace = traffic((120, 0.3, 1000, 2), (100, 2.2, 1000, 2))  # the excerpt misses the busy spell
    found = Search(asked, trace, Measured(profile(), "test")).cheapest()
    assert (found.colocated.peak_gpus, len(found.colocated.arrivals)) == (3, len(trace.requests))


def test_an_evicted_prefix_comes_back_from_host_memory():
    trace = Trace([TraceRequest(20 * n, 4100, 2, tuple(range(n % 4 * 8, n % 4 * 8 + 8))) for n in range(8)])
    settings = {"cache__max_tokens": 8192}
    assert simulate(deployment("0", **settings), trace).cached_tokens == 0
    large_pages = profile().model_copy(update={"kv_bytes_per_token": 47e9 / 4096})
    outcome = simulate(deployment("0", **settings, cache__host_memory="400GB"), trace, large_pages)
    assert outcome.cached_tokens == 4 * 4096
    assert 1 < outcome.first_token[4:].min() <= outcome.first_token[4:].max() < 2.1, (
        "a load, and at most a save"
    )


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setitem(simulate_command.__globals__, "log_progress", lambda: None)
    monkeypatch.chdir(tmp_path)
    rows = (f"{r.time},{r.prompt_tokens},{r.output_tokens}\n" for r in traffic((60, 1, 300, 50)).requests)
    (tmp_path / "t.csv").write_text("timestamp_s,prompt_tokens,output_tokens\n" + "".join(rows))
    (tmp_path / "d.yaml").write_text("model: m\nautoscaling: {policy: slo, targets: {ttft_p95: 2s}}")
    (tmp_path / "p.json").write_text(profile().model_dump_json())
    app = typer.Typer()
    app.command()(simulate_command)
    return lambda *flags, traffic=("--trace", "t.csv"): (
        CliRunner().invoke(app, ["-f", "d.yaml", *traffic, *flags], catch_exceptions=False).stdout
    )


def test_the_command_takes_helm_values_and_a_rate(run, tmp_path):
    (tmp_path / "d.yaml").write_text("workers: {max: 2}\ndeployment:\n  model: m\n  prefill: {groups: 3}")
    rate = ["--rate=0.5", "--prompt-tokens=100", "--output-tokens=5", "--duration=1m"]
    result = json.loads(run("--profile=p.json", "--json", traffic=rate))
    assert (result["requests"], result["peak_gpus"], result["ttft"]["p50"]) == (30, 4, pytest.approx(0.12))
    with pytest.raises(SetupError, match="all of --rate, --prompt-tokens and --output-tokens"):
        run("--profile=p.json", traffic=rate[:2])
    (tmp_path / "d.yaml").write_text("workers: {max: 2}\ndeployment:\n  model: m\n  prefil: {groups: 3}")
    with pytest.raises(SetupError, match=r"d\.yaml, line 4: prefil: unknown key"):
        run("--profile=p.json")


def test_the_command_reports_as_json_text_and_html(run, tmp_path):
    result = json.loads(run("--profile", "p.json", "--json", "--compare", "--search", "--report", "r.html"))
    assert result["requests"] == len(traffic((60, 1, 300, 50)).requests)
    assert (result["slo_attainment"], result["costs"]["source"]) == (1, "measured")
    assert result["gpu_hours"] == pytest.approx(2 * 60 / 3600, rel=0.1)
    assert result["ttft"]["p50"] == pytest.approx(0.32)
    assert list(result["policies"]) == ["fixed", "target", "slo"]
    assert result["search"]["splitting_pays"] is False
    html = (tmp_path / "r.html").read_text()
    assert html.count("<svg") == 4
    assert "Splitting does not pay" in html
    assert "measured on m" in run("--profile", "p.json")


def test_without_a_profile_the_costs_are_estimated_from_the_config_alone(run, tmp_path):
    model = write_config(tmp_path / "model", PUBLISHED["deepseek-v2-lite"])
    quick, slow = (json.loads(run(str(model), "--json", "--gpu", gpu)) for gpu in ("h200", "l40s"))
    assert quick["costs"]["source"] == "estimated"
    assert slow["itl"]["p50"] > 2 * quick["itl"]["p50"]


def test_the_command_says_what_becomes_of_speculation_and_fp8_products(run, tmp_path):
    config = PUBLISHED["deepseek-v2-lite"] | {
        "quantization_config": PUBLISHED["deepseek-v3"]["quantization_config"]
    }
    flags = [str(write_config(tmp_path / "model", config)), "--json"]
    flags += ["--set=speculation.method=ngram", "--set=fp8_products=true"]
    estimated, measured = (
        " ".join(json.loads(run(*flags, costs))["warnings"]) for costs in ("--gpu=h200", "--profile=p.json")
    )
    assert "speculation" not in estimated and "fp8_products, speculation (ignored)" in measured
    plain, drafting = (json.loads(run(*flags, f"--acceptance={rate}")) for rate in (0, 0.8))
    assert drafting["itl"]["p50"] < 0.7 * plain["itl"]["p50"]
    bases = {part["part"]: part["basis"] for part in drafting["costs"]["parts"]}
    assert [bases[part] for part in ("GPU peaks", "kernels", "speculation")] == [
        "measured",
        "scaled",
        "assumed",
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--decode", "1x2"], "no costs for groups of 2 ranks, only for: 1 rank"),
        (["--gpu", "h200"], "not both"),
        (["--rate", "2"], "give --trace, or --rate"),
        (["--speed", "0"], "--speed must be above 0"),
        (["--speed", "1e-9"], "the limit is 90 days"),
        (
            ["--search", "--set", "autoscaling={policy: fixed, targets: {ttft_p95: null}}"],
            "need autoscaling.targets",
        ),
    ],
)
def test_the_command_refuses_what_it_cannot_do(run, flags, expected):
    with pytest.raises(SetupError, match=expected):
        run("--profile", "p.json", *flags)


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ('"version":1', '"version":2', "not a profile of version 1"),
        ('"per_step":0.02', '"per_step":-1', "layouts.0.step_seconds.per_step: Input should be greater"),
        ('"per_step"', '"per_decode"', "per_decode: repeated key"),
        ('"model":', "\n", "line 2: not valid JSON"),
    ],
)
def test_a_damaged_profile_is_explained(tmp_path, right, wrong, expected):
    (tmp_path / "p").write_text(profile().model_dump_json().replace(right, wrong))
    with pytest.raises(SetupError, match=expected):
        read_profile(tmp_path / "p")


def test_context_parallelism_shortens_a_long_prompt_and_is_tried_for_prefill_alone(tmp_path):
    asked = deployment(
        prefill="1x4",
        prefill__context_parallel=4,
        autoscaling__targets="{ttft_p95: 2s}",
        autoscaling__max_gpus=8,
    )
    asked = asked.model_copy(update={"model": str(write_config(tmp_path, PUBLISHED["deepseek-v2-lite"]))})
    hardware = Estimated(asked, find_gpu("h200"))
    alone, shared = (
        hardware.group(asked, role).step_seconds([(8192, 8192 * 100_000, 0, 0)])
        for role in (Role.DECODE, Role.PREFILL)
    )
    assert 3 < alone / shared < 4

    found = Search(asked, traffic((100, 0.05, 120_000, 2)), hardware).cheapest()
    assert found.colocated is None
    assert (
        found.split.deployment.prefill.context_parallel,
        found.split.deployment.decode.context_parallel,
    ) == (4, 1)


def test_the_search_rejects_a_size_whose_queue_keeps_growing():
    # The prompts need one and a half replicas.
    asked, trace = deployment("0", autoscaling__targets__ttft_p95="10m"), traffic((120, 3, 500, 1))
    alone = simulate(asked, trace)
    assert alone.slo_attainment == 1 and "the queue keeps growing" in alone.warnings[0]
    assert Search(asked, trace, Measured(profile(), "test")).cheapest().colocated.peak_gpus == 2


def test_a_compared_policy_must_be_valid_for_the_deployment(run):
    with pytest.raises(
        SetupError, match=r"target policy: autoscaling\.max_gpus is 1, but the minimums need 2"
    ):
        run("--profile=p.json", "--compare", "--set=autoscaling={policy: fixed, max_gpus: 1}")


def test_a_schedule_without_a_policy_is_named_as_ignored(run):
    schedule = "--set=autoscaling={policy: fixed, schedule: [{start: '00:00', end: '08:00', decode: 3}]}"
    assert "autoscaling.schedule (ignored)" in run("--profile=p.json", schedule)


def test_a_queue_that_grows_unevenly_is_an_overload():
    outcome = simulate(deployment("0"), traffic((120, 1, 10, 1)))
    outcome.first_token[:] = [(0, 1, 2, 9)[min(int(time // 30), 3)] for time in outcome.arrivals]
    assert outcome.is_overloaded
