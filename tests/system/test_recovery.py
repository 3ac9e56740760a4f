"""Groups of several ranks that lose one, or take new weights in place, under traffic that must not notice."""

import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.serving.conftest import GREEDY
from tests.support.devices import DEVICES, deployment_on
from tests.support.oracle import Oracle
from tests.support.parts import Cluster, Head
from tests.support.serving import wait_for, with_python_path
from tests.support.tiny import random_prompt, with_other_weights
from tests.support.workload import Traffic, write_byte_checkpoint


@pytest.fixture
def folder(tmp_path):
    return write_byte_checkpoint(tmp_path / "model")


@contextmanager
def running(folder, device, env=(), **sections):
    deployment = deployment_on(device) | {
        "model": str(folder),
        "served_names": ["tiny"],
        "failures": {"timeout": "15s" if device == "cpu" else "5s", "max_backoff": "0s"},
    }
    head = Head(cpus=4, env={"NCCL_DEBUG": "WARN"} | dict(env))
    with head, Cluster(head, deployment | sections) as cluster, cluster.diagnosed():
        yield cluster.start()


def pids(cluster):
    return {group.name: [rank.pid for rank in group.ranks] for group in cluster.groups()}


def lose(cluster, rank, number):
    """Signals a rank of decode-0, and checks that no other process is replaced."""

    def ranks_of(name):
        return [each for group in cluster.groups() if group.name == name for each in group.ranks]

    before, failed = pids(cluster), cluster.client.status().controller.failed_groups
    victim = before["decode-0"][rank]
    wait_for(lambda: any(each.running for each in ranks_of("decode-0")), what="decode-0 to run steps")
    os.kill(victim, number)
    status = cluster.wait_until_settled(failed_groups=failed + 1).controller
    assert (
        status.failed_groups == failed + 1 and f"rank {rank} of decode-0 (pid {victim}" in status.failures[-1]
    )
    assert "is replaced too" not in cluster.controller.log
    after = pids(cluster)
    assert after["decode-0"].pop(rank) != before["decode-0"].pop(rank) and after == before
    wait_for(lambda: not psutil.pid_exists(victim), what="the lost rank to end")


@pytest.mark.parametrize("device", DEVICES)
def test_one_of_two_ranks_is_killed_and_then_frozen_after_the_folder_is_deleted(folder, device):
    with running(folder, device, decode={"groups": 2, "ranks": 2}) as cluster:
        traffic = Traffic(cluster.client, folder, streams=4, prompts=1, pause=0.01)
        shutil.rmtree(folder)
        with traffic, cluster.diagnosed():
            lose(cluster, 0, signal.SIGKILL)
            lose(cluster, 1, signal.SIGSTOP)
            cluster.client.wait_until_settled(cluster.client.drain("decode-1", shrink=True))
        for rank in (0, 1):
            assert f"decode-0: rank {rank} pulled its weights from decode-1" in cluster.controller.log
        cluster.wait_until_idle()


@pytest.mark.parametrize(
    "sections",
    [
        {"decode": {"ranks": 4, "tensor_parallel": 2}},
        {"decode": {"ranks": 2, "pipeline_parallel": 2}},
        {
            "decode": {"ranks": 2, "two_batch_overlap": True},
            "experts": {"redundant": 2, "rebalance_every": 3},
        },
    ],
    ids=["dp-tp", "pp", "eplb-tbo"],
)
@pytest.mark.parametrize("device", DEVICES)
def test_the_only_group_loses_ranks_and_takes_new_weights(folder, device, sections):
    with running(folder, device, **sections) as cluster:
        client, traffic = cluster.client, Traffic(cluster.client, folder, prompts=1, kinds=2)
        with traffic, cluster.diagnosed():
            lose(cluster, 1, signal.SIGSTOP)
            lose(cluster, 0, signal.SIGKILL)
        before = pids(cluster)
        cluster.restart_controller()
        cluster.wait_until_settled()

        with_other_weights(folder, folder.with_name("next"))
        (folder.with_name("next") / "model.safetensors").replace(folder / "model.safetensors")
        client.wait_until_settled(cluster.apply(in_place=True))

        assert pids(cluster) == before
        oracle = Oracle(folder)
        for prompt in (random_prompt(20), random_prompt(70, seed=1)):  # the first was cached
            oracle.check_answer(prompt, client.generate(prompt, max_tokens=12, ignore_eos=True, **GREEDY))


@pytest.mark.exhaustive
def test_a_rank_whose_abort_hangs_is_replaced_too(folder):
    faults = with_python_path(Path(__file__).parent / "hanging_abort")
    failures = {"timeout": "4s", "max_backoff": "0s"}
    with running(folder, "cpu", faults, decode={"ranks": 4}, failures=failures) as cluster:
        before = pids(cluster)["decode-0"]
        with Traffic(cluster.client, folder, prompts=1, kinds=2):
            os.kill(before[0], signal.SIGKILL)
            cluster.wait_until_settled(failed_groups=1)
        assert [old == new for old, new in zip(before, pids(cluster)["decode-0"], strict=True)] == [
            0,
            0,
            1,
            1,
        ]
        assert "is replaced too, since its abort took more than 20 s" in cluster.controller.log
        assert "in hang_on_rank_1" in cluster.head.rank_logs()


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_in_place_leaves_nothing_in_host_memory_or_on_a_peer(folder, tmp_path, device):
    cache = deployment_on(device)["cache"] | {"max_tokens": 256, "host_memory": "64 MiB"}
    with running(
        folder, device, decode={"groups": 2}, cache=cache, router={"peer_pull": "always"}
    ) as cluster:
        client, prompts = cluster.client, [random_prompt(100, seed) for seed in range(8)]

        def answers():
            return [client.generate(prompt, max_tokens=3, ignore_eos=True, **GREEDY) for prompt in prompts]

        answers()
        assert all(answer.summary.usage.cached_tokens for answer in answers())
        assert any(rank.tokens_from_host for group in cluster.groups() for rank in group.ranks)
        other = with_other_weights(folder, tmp_path / "other")
        client.wait_until_settled(cluster.apply(model=str(other), in_place=True))
        oracle = Oracle(other)
        for is_cached in (False, True):
            for prompt, answer in zip(prompts, answers(), strict=True):
                assert bool(answer.summary.usage.cached_tokens) == is_cached
                oracle.check_answer(prompt, answer)
