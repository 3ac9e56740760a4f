"""`check`, `simulate` and `plan` refuse the same deployments."""

import json
import re

import pytest

from tests.support.published import PUBLISHED, VARIANTS
from tests.support.tiny import write_config

TRAFFIC = "--rate=1", "--prompt-tokens=100", "--output-tokens=2", "--duration=2s"
COMMANDS = ["check"], ["simulate", *TRAFFIC], ["plan", "--ttft=1s", "--max-gpus=1", *TRAFFIC]


@pytest.fixture
def folder(tmp_path):
    def folder(name, **changes):
        small = {"num_hidden_layers": 2} if name.startswith("deepseek-v3") else {}
        return write_config(tmp_path / name, (PUBLISHED | VARIANTS)[name] | small | changes)

    return folder


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("deepseek-v3", [], "a checkpoint with FP8 weights"),
        ("deepseek-v3-nvfp4", [], "a checkpoint with FP4 weights"),
        ("granite-1b", ["--set=cache.dtype=fp8"], "cache.dtype: fp8"),
    ],
)
def test_fp8_is_refused_on_ampere_as_a_rank_refuses_it(cli, folder, command, name, flags, cause):
    code, _, err = cli(*command, folder(name), "--gpu=a100", *flags)
    assert code == 1 and f"{cause} needs a GPU of compute capability 8.9 or later" in err, err


def test_int4_runs_on_ampere_and_fp8_on_ada(cli, folder):
    assert cli("check", folder("deepseek-v3-int4"), "--gpu=a100")[0] == 0
    assert cli("check", folder("deepseek-v3"), "--gpu=l40s")[0] == 0


@pytest.mark.parametrize("command", COMMANDS[:2], ids=lambda command: command[0])
def test_a_tp_group_must_fit_a_node(cli, folder, command):
    layout = "--decode=1x16", "--set=decode.tensor_parallel=16"
    code, _, err = cli(*command, folder("granite-1b"), "--gpu=h200", *layout)
    assert code == 1 and "decode.tensor_parallel is 16, but a node has 8 GPUs" in err


@pytest.mark.parametrize("command", COMMANDS[:2], ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("gpu", "library", "cause"),
    [("l40s", "deepep", "Hopper"), ("mi300x", "deepep", "NVIDIA GPUs"), ("h200", "mori", "AMD GPUs")],
)
def test_an_all_to_all_that_the_gpu_cannot_run_is_not_a_lack_of_memory(
    cli, folder, command, gpu, library, cause
):
    layout = "--prefill=0", "--decode=1x8", f"--set=decode.all_to_all={library}"
    code, _, err = cli(*command, folder("deepseek-v3"), f"--gpu={gpu}", *layout)
    assert code == 1 and f"error: decode.all_to_all: {library} cannot be used: it needs {cause}" in err, err
    assert "layout" not in err


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_check_sizes_a_role_that_only_the_autoscaler_starts(cli, folder, role):
    scaling = "--set=autoscaling.policy=target", f"--set=autoscaling.{role}={{min: 0, max: 2}}"
    layout = "--prefill=0", f"--decode={'1x8' if role == 'prefill' else 0}"
    asked = folder("deepseek-v2-lite"), "--gpu=l40s", "--set=limits.memory_fraction=0.5", *scaling, *layout
    code, out, err = cli("check", *asked, "--json")
    assert code == 1 and f"{role} does not fit" in err
    assert (json.loads(out)["roles"][0]["role"], json.loads(out)["roles"][0]["groups"]) == (role, 0)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_workers_that_cannot_run_the_deployment_are_named(cli, folder, tmp_path, command):
    def warnings(workers):
        (tmp_path / "v.yaml").write_text(
            "deployment: {cache: {host_memory: 8GiB}, autoscaling: {policy: target, decode: {max: 3}}, "
            f"prefill: {{groups: 0}}}}\nworkers: {workers}"
        )
        code, _, err = cli(*command, folder("granite-1b"), "--gpu=h200", "-f", tmp_path / "v.yaml")
        assert code == 0, err
        return re.findall(r"workers\.(\w+) is", err)

    assert warnings("{gpus: 2, max: 2, memory: 32Gi, gpuResource: nvidia.com/gpu}") == []
    too_few = ["max"] * (command[0] != "plan")  # which sets it
    found = warnings("{gpus: 2, max: 1, memory: 16Gi, gpuResource: amd.com/gpu}")
    assert found == [*too_few, "memory", "gpuResource"]


@pytest.mark.parametrize(
    ("dtype", "flags", "warns"),
    [("float32", [], True), ("float32", ["--set=dtype=float32"], False), (None, [], False)],
)
def test_float32_that_nobody_asked_for_is_named(cli, folder, dtype, flags, warns):
    code, _, err = cli("simulate", folder("granite-1b", torch_dtype=dtype, dtype=dtype), *TRAFFIC, *flags)
    assert (code, "names float32, so" in err) == (0, warns)
