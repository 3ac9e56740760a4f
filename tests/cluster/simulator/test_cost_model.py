import json

import pytest

from benchmarks.estimate_accuracy import one_h200, under_arrivals
from crossfeed.cluster.deployment import load_deployment
from crossfeed.cluster.deployment.keys import names_in
from crossfeed.cluster.doctor.findings import describe_times, judge_links
from crossfeed.cluster.planning.gpus import TOTAL_MIB, find_gpu
from crossfeed.cluster.planning.memory_estimate import estimate_memory
from crossfeed.cluster.simulator.cost_model.estimated import Estimated
from crossfeed.cluster.simulator.cost_model.kernel_times import DATA_SHEETS, KernelRow, KernelTimes
from crossfeed.cluster.simulator.cost_model.links import DoctorFigures, read_doctor_report
from crossfeed.cluster.simulator.study import cost_sources
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Role
from crossfeed.models.parallel.all_to_all import DispatchConfig
from crossfeed.workers.diagnostic_worker import AllToAllTimes
from crossfeed.workers.worker import Probe
from tests.support.drafts import speculating
from tests.support.published import PUBLISHED
from tests.support.tiny import CONFIGS, write_config

DECODES, PROMPT = (0, 0, 32, 32 * 4000), (4096, 4096 * 2048, 0, 0)
FEW_LAYERS = {"num_hidden_layers": 5}


@pytest.fixture(scope="module")
def estimate(tmp_path_factory):
    """Returns a colocated deployment of a published model's first layers, and its hardware."""
    root = tmp_path_factory.mktemp("configs")

    def estimate(name, *settings, gpu="h200", **options):
        config = CONFIGS.get(name) or PUBLISHED[name] | FEW_LAYERS
        asked = load_deployment(None, settings, model=str(write_config(root / name, config)), prefill="0")
        return asked, Estimated(asked, find_gpu(gpu), **options)

    return estimate


def steps(asked, hardware):
    return hardware.step_estimator(asked, Role.DECODE)


def test_estimates_are_within_15_percent_of_h200_measurements_that_they_were_not_built_from(tmp_path):
    errors = {check.name: check.error for check in one_h200(tmp_path)}
    assert len(errors) == 22 and errors == pytest.approx(dict.fromkeys(errors, 0), abs=0.15)
    assert set(DATA_SHEETS) == set(TOTAL_MIB)


def test_simulated_arrivals_are_near_the_h200s(tmp_path):
    checks = list(under_arrivals(tmp_path))
    assert len(checks) == 63
    far = [check.name for check in checks if abs(check.error) > (0.22 if "p50" in check.name else 0.15)]
    assert far == [  # near saturation, as docs/cost-model.md reports
        "v4-flash-rank, 20 requests/s, TTFT p50, ms",
        "v4-flash-rank, 20 requests/s, TTFT p95, ms",
        "granite-1b, 160 requests/s, TTFT p95, ms",
    ]


# A change of each key that bears on the speed of a group of 16 ranks.
CHANGES = {
    "dtype": "float32",
    "fp8_products": "false",
    "cache.dtype": "fp8",
    "cache.page_size": 64,
    "cache.max_tokens": 200_000,
    "cache.host_memory": "1GiB",
    "limits.max_context": 9000,
    "limits.max_running": 64,
    "limits.max_step_tokens": 1024,
    "limits.memory_fraction": 0.5,
    "decode.ranks": 32,
    "decode.tensor_parallel": 2,
    "decode.pipeline_parallel": 2,
    "decode.all_to_all": "torch",
    "decode.fp8_dispatch": "false",
    "decode.two_batch_overlap": "true",
    "decode.max_running": 64,
    "decode.max_step_tokens": 1024,
    "experts.redundant": 16,
    "experts.rebalance_every": 100,
    "speculation.method": "mtp",
    "speculation.tokens": 1,
    "speculation.max_batch": 8,
    "speculation.min_acceptance": 0.6,
}
IGNORED = {
    "moe_backend": "deepgemm",
    "device": "cpu",
    "deterministic": "true",
    "engine": "vllm",
    "router.peer_pull": "always",
    "placement.devices_per_rank": 0.5,
}
# These name a model, are read by the code that the simulator runs, or bear on no healthy step.
OTHERS = [
    *(
        "version",
        "model",
        "revision",
        "served_names",
        "engine_args",
        "speculation.model",
        "speculation.revision",
    ),
    *("decode.groups", "decode.context_parallel", "cache.prefix_caching", "placement.timeout"),
    *("prefill", "router", "autoscaling", "failures", "rollout"),
]


def test_every_setting_changes_the_estimate_or_is_named_as_ignored(estimate):
    def summary(*settings):
        asked, hardware = estimate("deepseek-v3", "decode.ranks=16", *settings, acceptance=0.7)
        group = hardware.group(asked, Role.DECODE)
        return group.size, group.host, [group.step_seconds([work] * 4) for work in (DECODES, PROMPT)]

    plain, drafting = summary(), summary("speculation.method=ngram")
    for key, value in CHANGES.items():
        base = ["speculation.method=ngram"] * key.startswith("speculation")
        assert summary(*base, f"{key}={value}") != (drafting if base else plain), key
    for key, value in IGNORED.items():
        sources = cost_sources(*estimate("deepseek-v3", "decode.ranks=16", f"{key}={value}"))
        assert [source.basis for source in sources if key in source.part] == ["ignored"], key
    keys = {
        ".".join((name, *inner))
        for name in set(names_in(())) - set(OTHERS)
        for inner in [(each,) for each in names_in((name,))] or [()]
    }
    assert keys - {*CHANGES, *IGNORED, *OTHERS} == set(), "cost the new key, or name it as ignored"


@pytest.mark.parametrize(
    ("name", "growth"),
    [("deepseek-v3", 12), ("deepseek-v3.2", 4), ("deepseek-v4-flash", 4), ("minimax-m3", 12)],
)
def test_sparse_attention_grows_more_slowly_than_the_context(estimate, name, growth):
    estimator = steps(*estimate(name, "decode.ranks=64"))
    for work in (lambda context: (0, 0, 64, 64 * context), lambda context: (2048, 2048 * context, 0, 0)):
        short, long = (estimator.parts([work(context)]).attention for context in (4096, 65_536))
        assert (long / short > growth) == (name == "deepseek-v3") and long > short


@pytest.mark.parametrize("name", CONFIGS)
def test_every_family_has_a_cost_for_its_attention_and_experts(estimate, name):
    asked, hardware = estimate(name)
    parts = steps(asked, hardware).parts([(64, 64 * 32, 4, 400)])
    assert parts.attention > 0 and parts.dense > 0 and (parts.experts > 0) == hardware.spec.has_experts


def test_idle_replicas_share_the_experts_work_of_a_busy_one(estimate):
    estimator = steps(*estimate("deepseek-v3", "decode.ranks=8"))
    alone, all_busy = estimator.parts([PROMPT]), estimator.parts([PROMPT] * 8)
    assert alone.dense == all_busy.dense and alone.experts < all_busy.experts / 3


def test_dense_gemms_pay_for_a_graphs_padding_and_experts_do_not(estimate):
    estimator = steps(*estimate("deepseek-v3", "decode.ranks=8"))

    def parts(*tokens):
        return [estimator.parts([(count, count * count // 2, 0, 0)]) for count in tokens]

    padded, full = parts(769, 896)
    assert padded.dense == full.dense and padded.experts < full.experts and padded.attention < full.attention
    shorter, longer = parts(1025, 1280)  # above the largest bucket
    assert shorter.dense < longer.dense


def test_prompt_tokens_in_a_graphs_decode_rows_cost_what_decodes_do(estimate):
    estimator = steps(*estimate("deepseek-v3", "decode.ranks=8"))
    chunk, decodes = (estimator.parts([work]) for work in ((64, 64 * 4000, 0, 0), (0, 0, 64, 64 * 4000)))
    assert (chunk.attention, chunk.overhead) == pytest.approx((decodes.attention, decodes.overhead))


@pytest.mark.parametrize(
    ("name", "cache", "is_eager"),
    [
        ("deepseek-v3.2", "fp8", False),
        ("deepseek-v4-flash", "auto", False),
        ("minimax-m3", "auto", False),
        ("minimax-m3", "fp8", True),
    ],
)
def test_which_models_leave_their_graphs_after_a_long_prefix(estimate, name, cache, is_eager):
    estimator = steps(*estimate(name, "decode.ranks=8", "dtype=bfloat16", f"cache.dtype={cache}"))
    short, long = (estimator.parts([(64, 64 * context, 0, 0)]).overhead for context in (4000, 34_000))
    assert (long > short) == is_eager


def test_memory_is_that_of_check(estimate):
    settings = "decode={ranks: 12, tensor_parallel: 2, pipeline_parallel: 2}", "experts.redundant=2"
    asked, hardware = estimate("deepseek-v4-flash", *settings)
    checked = estimate_memory(hardware.spec, hardware.gpu).roles[0].each_rank
    assert hardware.group(asked, Role.DECODE).size.pool_tokens == checked.kv_tokens


@pytest.mark.parametrize(
    ("gpu", "ranks", "microseconds"), [("h200", 32, 155 + 273), ("mi300x", 16, 76 + 122)]
)
def test_each_backend_takes_its_published_time(estimate, gpu, ranks, microseconds):
    all_to_all = steps(
        *estimate("deepseek-v3", f"decode={{ranks: {ranks}, fp8_dispatch: true}}", gpu=gpu)
    ).all_to_all
    assert (all_to_all.seconds(128) * 1e6, all_to_all.source.basis) == (
        pytest.approx(microseconds),
        "published",
    )


def test_the_doctors_timings_replace_published_and_assumed_speeds(estimate, tmp_path):
    asked, hardware = estimate("deepseek-v3", "decode.ranks=16")
    config = DispatchConfig(7168, 8, 16, hardware.spec.stages(Role.DECODE)[0].dtype, 4096, 128, fp8=True)
    findings = [
        describe_times("", "deepep 2 (fits)", [AllToAllTimes(config, 0.002, 0.05)] * 16, nodes=2),
        judge_links("", {"a": Probe(10**9, 0.5)}, on_gpus=True),
    ]
    (file := tmp_path / "doctor.json").write_text(
        json.dumps({"findings": [each._asdict() for each in findings]})
    )
    _, hardware = estimate("deepseek-v3", "decode.ranks=16", doctor=read_doctor_report(file))
    all_to_all = steps(asked, hardware).all_to_all
    assert [all_to_all.seconds(128), all_to_all.seconds(4096)] == pytest.approx([0.002, 0.05], rel=0.01)
    assert (all_to_all.source.basis, hardware.link_bytes_per_second) == ("measured", 2e9)

    without_library = DoctorFigures(
        read_doctor_report(file).all_to_all.model_copy(update={"backend": "torch"})
    )
    wider = steps(*estimate("deepseek-v3", "decode.ranks=32", doctor=without_library)).all_to_all.source
    assert (wider.basis, wider.detail[:5]) == ("assumed", "torch")
    for content, cause in (("{}", "not a report"), ('{"findings": []}', "has no timings")):
        file.write_text(content)
        with pytest.raises(SetupError, match=cause):
            read_doctor_report(file)


def test_a_gpus_own_table_replaces_the_h200s_kernel_by_kernel():
    rows = [KernelRow("experts", 100, 10, 300, ""), KernelRow("experts", 100, 1000, 5000, "")]
    own, scaled = (KernelTimes(find_gpu("b200"), False, table) for table in (rows, None))
    assert [own.seconds("experts", 1e-4, compute) for compute in (1e-5, 1e-3)] == pytest.approx(
        [3e-4, 5e-3], rel=0.01
    )
    assert 3e-4 < own.seconds("experts", 1e-4, 1e-4) < 5e-4
    assert own.seconds("dense", 1e-4, 1e-5) == scaled.seconds("dense", 1e-4, 1e-5)


@pytest.mark.parametrize(("method", "layers_run"), [("mtp", 5), ("dspark", 2)])
def test_a_block_drafter_runs_its_layers_once_for_all_drafts(tiny, tmp_path, method, layers_run):
    folder, _ = speculating(tiny("deepseek_v4"), method, tmp_path)

    def experts_seconds(method):
        settings = [f"speculation={{method: {method}, tokens: 5}}"]
        asked = load_deployment(None, settings, model=str(folder), prefill="0")
        estimator = steps(asked, Estimated(asked, find_gpu("h200"), acceptance=0.9))
        return estimator.parts([(0, 0, 4, 400)]).experts, estimator.shape.layers

    (drafting, layers), (verifying, _) = experts_seconds(method), experts_seconds("ngram")
    assert drafting / verifying == pytest.approx(1 + layers_run / layers)
