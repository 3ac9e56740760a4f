"""Balancing, overlap and the doctor, on a real cluster."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from crossfeed.core.expert_settings import ExpertSettings
from crossfeed.core.layout import Layout
from tests.support.cases import cases_for
from tests.support.oracle import Oracle
from tests.support.parts import Head, Node
from tests.support.quantised import FORMATS, write_quantised
from tests.support.serving import CROSSFEED, Server, serving, wait_for
from tests.support.tiny import CONFIGS, random_prompt, write_checkpoint
from tests.system.test_engine_layouts import PAGES, limits_for
from tests.system.test_families import check
from tests.workers.ranks import Group
from tests.workers.rig import empty_rig, settings_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_quantised_model_rebalances_at_every_step_and_overlaps(tiny, tmp_path, device):
    """On a GPU, the decode steps are graphs that were captured before any expert moved."""
    twins = write_quantised(FORMATS["v3-fp8"], tiny("deepseek_v3"), tmp_path)
    cases = cases_for(Oracle(twins.plain))
    with serving(
        twins.quantised,
        *("--device", device, "--dtype", "float32", "--prefill", "0", "--decode", "1x2"),
        decode__two_batch_overlap=True,
        experts__redundant=4,
        experts__rebalance_every=1,
        limits__max_step_tokens=100,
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


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", [False, True])
def test_a_whole_model_through_deepep_agrees_with_nccl(tmp_path, overlap):
    pytest.importorskip("deep_ep")
    changes = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}
    folder = write_checkpoint("granite", tmp_path, num_local_experts=8, num_experts_per_tok=7, **changes)

    def logprobs(backend):
        flags = ("--device", "cuda", "--dtype", "bfloat16", "--prefill", "0", "--decode", "1x2")
        with serving(folder, *flags, decode__all_to_all=backend, decode__two_batch_overlap=overlap) as server:
            assert server.client.status().groups[0].all_to_all.startswith(backend)
            # The bias fixes the tokens, so that a near tie cannot send the two runs apart.
            options = {"max_tokens": 8, "temperature": 0, "logprobs": 0, "logit_bias": {10: 100}}
            answer = server.client.generate(random_prompt(300), **options)
            return torch.tensor([entry.chosen.logprob for entry in answer.logprobs])

    torch.testing.assert_close(logprobs("deepep"), logprobs("torch"), atol=0.2, rtol=0)


def test_a_back_end_that_does_not_fit_ends_the_start(tiny):
    with Server(
        tiny("granite"), "--device=cpu", "--prefill=0", "--decode=1x2", decode__all_to_all="mori"
    ) as server:
        assert server.wait_for_exit() == 1
        assert "all_to_all: mori cannot be used: it needs AMD GPUs" in server.log


@pytest.mark.parametrize("device", DEVICES)
def test_the_doctor_examines_this_machine(device):
    run = subprocess.run(
        [*CROSSFEED, "doctor", "--device", device, "--json"], capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stdout + run.stderr
    findings = {finding["check"]: finding for finding in json.loads(run.stdout)["findings"]}
    assert list(findings) == ["device", "rdma", "memory_locking", "shared_memory", "nixl", "all_to_all"]
    assert "GB/s" in findings["nixl"]["detail"]
    assert findings["all_to_all"]["detail"].endswith("keeps the contract")


def test_the_doctor_examines_a_cluster_of_two_nodes():
    with Head() as head, Node(f"--address={head.address}") as node:
        node.wait_until_started()
        command = [*CROSSFEED, "doctor", "--ray-address", head.address, "--ranks=3", "--all-to-all=deepep"]
        run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 1 and run.stderr.endswith("error: failed: all_to_all\n"), run.stdout + run.stderr
    assert "2 rank(s) on CPU" in run.stdout and "1 rank(s) on CPU" in run.stdout
    assert run.stdout.count("every byte right") == 2
    assert "deepep cannot be used: it needs NVIDIA GPUs" in run.stdout


def placements(host):
    return [layer.placement.tolist() for layer in host._replica.model.expert_layers]


@pytest.mark.parametrize(
    "layout", [Layout(2, pipeline=2), Layout(1, tensor=2, pipeline=2)], ids=["data", "tensor"]
)
def test_pipelines_rebalance_with_several_steps_in_flight(tiny, oracle, layout):
    cases = cases_for(oracle("granite"))
    experts = ExpertSettings(two_batch_overlap=True, redundant=2, rebalance_every=1)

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
