"""Balancing, overlap, placement and the doctor, on a real cluster."""

import asyncio
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from crossfeed.core.layout import Layout
from crossfeed.core.model_options import ExpertOptions
from tests.support.cases import cases_for
from tests.support.oracle import Oracle
from tests.support.parts import Head, Node
from tests.support.quantised import FORMATS, write_quantised
from tests.support.serving import CROSSFEED, Server, serving, wait_for
from tests.support.tiny import CONFIGS
from tests.system.test_engine_layouts import PAGES, limits_for
from tests.system.test_families import check
from tests.workers.ranks import Group
from tests.workers.rig import empty_rig, settings_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_quantised_model_rebalances_at_every_step_and_overlaps(tiny, tmp_path, device):
    """On a GPU, the decode steps are graphs that were captured before any expert moved."""
    checkpoints = write_quantised(FORMATS["v3-fp8"], tiny("deepseek_v3"), tmp_path)
    cases = cases_for(Oracle(checkpoints.plain))
    with serving(
        checkpoints.quantised,
        *("--device", device, "--dtype", "float32", "--prefill", "0", "--decode", "1x2"),
        decode__two_batch_overlap=True,
        experts__redundant=4,
        experts__rebalance_every=1,
        limits__max_step_tokens=100,
        limits__max_running=8,
        cache__max_tokens=4096,
    ) as server:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda case: check(server, case), cases))
        check(server, cases.medium)  # while the other rank has nothing to do

        def counted():
            [group] = server.client.status().groups
            return group if group.expert_imbalance else None

        group = wait_for(counted, what="the experts' load")
        assert group.all_to_all.startswith("torch (")
        assert [len(layer.tokens) for layer in group.expert_load] == [
            CONFIGS["deepseek_v3"]["n_routed_experts"]
        ] * 2
        assert 1 <= group.expert_imbalance < 2


def test_a_back_end_that_does_not_fit_ends_the_start(tiny):
    with Server(
        tiny("granite"), "--device=cpu", "--prefill=0", "--decode=1x2", decode__all_to_all="mori"
    ) as server:
        assert server.wait_for_exit() == 1
        assert "all_to_all: mori cannot be used: it needs AMD GPUs" in server.log


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        pytest.param(["--device=cpu"], "torch", id="cpu"),
        pytest.param(["--device=cuda"], "torch", id="nccl", marks=pytest.mark.gpu),
        pytest.param(["--all-to-all=deepep", "--fp8-dispatch"], "deepep", id="deepep", marks=pytest.mark.gpu),
    ],
)
def test_the_doctor_examines_this_machine(flags, backend, tmp_path):
    if backend == "deepep":
        pytest.importorskip("deep_ep")
    command = [*CROSSFEED, "doctor", *flags, "--json", "--report", tmp_path / "report.json"]
    talkative = os.environ | {"UCX_LOG_LEVEL": "info", "NCCL_DEBUG": "VERSION"}  # on the ranks' stdout
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, env=talkative)
    assert run.returncode == 0 and run.stdout.startswith("{"), run.stdout + run.stderr
    findings = {finding["check"]: finding for finding in json.loads(run.stdout)["findings"]}
    checks = [
        "device",
        "rdma",
        "memory_locking",
        "shared_memory",
        "gpu",
        "nixl",
        "all_to_all",
        "all_to_all_time",
    ]
    assert list(findings) == [check for check in checks if check != "gpu" or "--device=cpu" not in flags]
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["findings"] == list(findings.values()) and report["error"] is None
    assert [rank["environment"]["UCX_LOG_LEVEL"] for rank in report["ranks"]] == ["info"] * 2
    assert {"torch", "python"} <= report["ranks"][0]["versions"].keys()
    assert os.environ["CROSSFEED_CLUSTER_TOKEN"] not in json.dumps(report)
    assert "GB/s" in findings["nixl"]["detail"]
    assert re.fullmatch(f"{backend} .* keeps the contract", findings["all_to_all"]["detail"])


@pytest.fixture(scope="module")
def two_nodes():
    """Ray's address. Each node has three CPUs."""
    with Head(cpus=3) as head, Node(f"--address={head.address}", cpus=3) as node:
        node.wait_until_started()
        yield head.address


def test_the_doctor_examines_a_cluster_of_two_nodes(two_nodes):
    command = [*CROSSFEED, "doctor", "--ray-address", two_nodes, "--ranks=3", "--all-to-all=deepep"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 1 and run.stderr.endswith("error: failed: all_to_all\n"), run.stdout + run.stderr
    assert "2 rank(s) on CPU" in run.stdout and "1 rank(s) on CPU" in run.stdout
    assert run.stdout.count("2 link(s), every byte right") == 3
    assert "deepep cannot be used: it needs NVIDIA GPUs" in run.stdout


def test_groups_are_packed_onto_fragmented_nodes(two_nodes):
    command = [sys.executable, "-m", "tests.system.reservations", two_nodes]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stdout + run.stderr
    assert json.loads(run.stdout.splitlines()[-1]) == {
        "data 3": [3],
        "data 4": [2, 2],
        "data 5": [3, 2],
        "tensor 2 x data 2": [2, 2],
        "then tensor 2": "it needs 1 x 2 CPU, each on one node, and Ray's nodes have 1, 1 free",
    }


def placements(host):
    return [layer.placement.tolist() for layer in host.model.expert_layers]


@pytest.mark.parametrize(
    "layout", [Layout(2, pp_size=2), Layout(1, tp_size=2, pp_size=2)], ids=["data", "tensor"]
)
def test_pipelines_rebalance_with_several_steps_in_flight(tiny, oracle, layout):
    cases = cases_for(oracle("granite"))
    experts = ExpertOptions(two_batch_overlap=True, redundant=2, rebalance_every=1)

    async def main():
        async with empty_rig() as rig:
            group = rig.own(
                Group("decode", settings_for(tiny("granite"), limits_for("granite"), experts=experts), layout)
            )
            group.start(PAGES, imitate_gpu=True)
            before = group.ask_all("apply", placements)
            await rig.show(group)
            await rig.check_cases(*cases)
            assert all(
                old != new for old, new in zip(before, group.ask_all("apply", placements), strict=True)
            )

    asyncio.run(main())
