import json
import re

import pytest
import yaml

from crossfeed.cluster.capacity.values_file import as_yaml
from crossfeed.cluster.traces.trace import Trace, TraceRequest
from tests.support.published import PUBLISHED
from tests.support.tiny import write_config

TRAFFIC = "--rate=15", "--prompt-tokens=4000", "--output-tokens=20", "--duration=10s"
NODES = "--gpu=l40s", "--gpus-per-node=2"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_config(tmp_path / "model", PUBLISHED["deepseek-v2-lite"] | {"num_hidden_layers": 14})


def test_the_planned_values_meet_the_targets_and_a_group_fewer_does_not(cli, model, tmp_path):
    (tmp_path / "given.yaml").write_text(
        "deployment: {served_names: ['<b>'], decode: {groups: 9}}\nworkers: {max: 99, cpus: 7}\ntls: {enabled: true}"
    )
    files = "-f", "given.yaml", "-o", "values.yaml", "--report", "plan.html", "--json"
    code, out, err = cli(
        "plan", model, *NODES, *TRAFFIC, "--ttft=300ms", "--itl=40ms", "--max-gpus=4", *files
    )
    assert code == 0, err
    plan, values = json.loads(out), yaml.safe_load((tmp_path / "values.yaml").read_text())
    assert plan["values"] == values and values["deployment"]["autoscaling"]["policy"] == "slo"
    assert (values["tls"], values["workers"]["cpus"], values["workers"]["gpus"]) == ({"enabled": True}, 7, 2)
    assert values["deployment"]["served_names"] == ["<b>"] and values["workers"]["max"] <= 3
    assert (
        1 < plan["result"]["gpus"] == min(trial["gpus"] for trial in plan["trials"] if trial["meets_targets"])
    )
    assert max(trial["gpus"] for trial in plan["trials"]) <= 4

    def attainment(*changes):
        simulated = cli("simulate", "-f", "values.yaml", "--gpu=l40s", *TRAFFIC, "--json", *changes)[1]
        return json.loads(simulated)["slo_attainment"]

    assert attainment() == plan["result"]["slo_attainment"] >= 0.95
    role = max(("prefill", "decode"), key=lambda role: values["deployment"][role]["groups"])
    fewer = values["deployment"][role]["groups"] - 1
    assert attainment("--set=autoscaling.policy=fixed", f"--set={role}.groups={fewer}") < 0.95

    html = (tmp_path / "plan.html").read_text()
    assert html.count("<svg") == 6 and "&lt;b&gt;" in html and re.search(r"\d+% miss (TTFT|ITL)", html)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ttft=50s", "--itl=1ms"], r"^error: --itl 1 ms cannot be met at any size: .* ITL of \d"),
        (
            ["--ttft=300ms", "--itl=1s"],
            r"^error: On 1 GPUs --ttft cannot be met, but may be on about \d.* TTFT of \d",
        ),
    ],
)
def test_a_target_that_cannot_be_met_is_named_with_what_can(cli, model, tmp_path, flags, cause):
    code, _, err = cli("plan", model, *NODES, *TRAFFIC, *flags, "--max-gpus=1", "-o", "values.yaml")
    assert code == 1 and re.search(cause, err, re.MULTILINE), err
    assert not (tmp_path / "values.yaml").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give a target"),
        (["--ttft=0"], "must be above 0"),
        (["--ttft=1s", "--rate=1e-7", "--duration=100000h"], "the limit is 90 days"),
        (["--ttft=1s", "--set=decode.ranks=2"], "`plan` chooses this key"),
        (["--ttft=1s", "--set=autoscaling.dry_run=true"], "`plan` chooses this key"),
        (["--ttft=1s", "--set=engine=vllm"], "only for the native engine"),
        (["--ttft=1s", "--acceptance=0.8"], "needs an MTP layer"),
        (["--ttft=1s", "-o", "absent/values.yaml"], "there is no folder"),
        (["--ttft=1s", "--max-gpus=1", "--set=limits.memory_fraction=0.1"], "no layout .* the weights need"),
        (["--ttft=1s", "--gpus-per-node=3", "--set=limits.memory_fraction=0.01"], "fits in a node of 3 GPUs"),
    ],
)
def test_what_cannot_be_planned_is_refused(cli, model, flags, cause):
    code, _, err = cli("plan", model, *NODES, *TRAFFIC, *flags)
    assert code == 1 and re.search(cause, err), err


@pytest.mark.parametrize("command", [["plan", "--ttft=1s"], ["simulate"]])
def test_deterministic_is_refused_as_check_refuses_it(cli, model, command):
    asked = model, "--set=deterministic=true", "--gpu=b200"
    results = cli("check", *asked), cli(*command, *asked, *TRAFFIC)
    checked, refused = ((code, err.splitlines()[-1]) for code, _, err in results)
    assert checked == refused and checked[0] == 1 and "deterministic" in checked[1]


def test_the_busiest_span_has_the_most_tokens():
    trace = Trace([TraceRequest(second, 900 if 50 <= second <= 60 else 10, 1) for second in range(101)])
    span = trace.busiest(requests=2, seconds=10)
    assert (span.started, [request.prompt_tokens for request in span.requests]) == (50, [900] * 11)
    assert trace.busiest(requests=200, seconds=10) == trace


def test_values_that_helm_would_read_as_numbers_or_booleans_stay_quoted():
    text = as_yaml({"image": {"tag": "1234e56"}, "env": ["089", "y", "2s"]}, [])
    assert text == "image: {tag: '1234e56'}\nenv: ['089', 'y', 2s]\n"


def test_a_fleet_must_keep_up_even_without_a_ttft_target(cli, model):
    asked = "plan", model, *NODES, *TRAFFIC, "--rate=30", "--itl=1s"
    code, out, err = cli(*asked, "--max-gpus=4", "--json")
    plan = json.loads(out)
    assert code == 0 and plan["result"]["ttft_p95"] < 1.5, err
    assert (plan["trials"][0]["gpus"], plan["trials"][0]["verdict"]) == (1, "the queue keeps growing")

    code, _, err = cli(*asked, "--max-gpus=1")
    assert code == 1 and "On 1 GPUs the traffic cannot be served, but may be on about 2" in err, err


def plan_for(cli, model, tmp_path, lengths, *flags):
    """Plans for a prompt of each length, a second apart, with a context of 4,096."""
    rows = [f"{second},{length},2" for second, length in enumerate(lengths)]
    (tmp_path / "t.csv").write_text("\n".join(["timestamp_s,prompt_tokens,output_tokens", *rows]))
    return cli(
        "plan", model, *NODES, "--trace=t.csv", "--max-gpus=1", "--set=limits.max_context=4096", *flags
    )


def test_requests_beyond_the_context_end_the_plan_before_its_search(cli, model, tmp_path):
    code, _, err = plan_for(cli, model, tmp_path, [100] * 9 + [5000], "--ttft=1s")
    assert code == 1 and "10% of the requests are longer than the context of 4,096 tokens" in err
    assert "misses" not in err


def test_a_few_requests_beyond_the_context_are_named_and_not_sized_for(cli, model, tmp_path):
    code, out, err = plan_for(cli, model, tmp_path, [100] * 24 + [10**6], "--ttft=1s", "--json")
    plan = json.loads(out)
    assert code == 0 and "1 failed: longer than the context of 4,096 tokens" in plan["summary"], err
    assert (plan["trials"][0]["slo_attainment"], plan["result"]["slo_attainment"]) == (1, 0.96)


def test_ignored_settings_are_named_beside_values_on_stdout(cli, model, tmp_path):
    code, out, err = plan_for(cli, model, tmp_path, [100], "--ttft=1s", "--set=router.peer_pull=always")
    assert code == 0 and yaml.safe_load(out)["deployment"] and "router.peer_pull (ignored)" in err


# The weights need both GPUs of a node.
NEEDS_EP = "--gpu=h100", "--gpus-per-node=2", "--set=limits.memory_fraction=0.18", "--max-gpus=4", "--ttft=1s"
LIGHT = "--rate=2", "--prompt-tokens=100", "--output-tokens=2", "--duration=2s"


def test_the_keys_that_plan_replaces_cannot_conflict_with_those_that_it_keeps(cli, model, tmp_path):
    (tmp_path / "given.yaml").write_text("autoscaling: {policy: slo}\ndecode: {fp8_dispatch: true}")
    code, out, err = cli("plan", model, *NEEDS_EP, *LIGHT, "-f", "given.yaml")
    assert code == 0, err
    assert yaml.safe_load(out)["deployment"]["decode"]["fp8_dispatch"] is True


def test_a_group_need_not_divide_a_node_and_the_workers_cover_what_it_leaves(cli, tmp_path):
    # The weights need four GPUs, and neither the experts nor the heads divide by three or six.
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16384}
    model = write_config(tmp_path, PUBLISHED["deepseek-v2-lite"] | experts | {"num_hidden_layers": 14})
    nodes = "--gpu=h100", "--gpus-per-node=6", "--set=limits.memory_fraction=0.09", "--max-gpus=8"
    code, out, err = cli("plan", model, *nodes, "--ttft=1s", *LIGHT)
    assert code == 0, err
    values = yaml.safe_load(out)
    assert values["deployment"]["decode"]["ranks"] == 4
    assert values["workers"]["max"] == 3, "a node for each of two groups, and for a rollout's surge"


def test_a_deterministic_plan_passes_check(cli, model):
    code, out, err = cli(
        "plan", model, *NEEDS_EP, *LIGHT, "--set=deterministic=true", "-o", "v.yaml", "--json"
    )
    assert code == 0, err
    assert cli("check", "-f", "v.yaml", "--gpu=h100")[0] == 0
    assert any(each["detail"].startswith("torch") for each in json.loads(out)["costs"])


def test_a_deterministic_plan_gives_both_roles_one_tp_size(cli, model):
    flags = "--rate=15", "--prompt-tokens=4000", "--output-tokens=20", "--duration=2s", "--itl=4ms"
    out = cli("plan", model, *NODES, *flags, "--set=deterministic=true", "--max-gpus=3", "--json")[1]
    splits = [trial["layout"] for trial in json.loads(out)["trials"] if "prefill" in trial["layout"]]
    assert splits and all(layout.count("TP 2") != 1 for layout in splits), splits
