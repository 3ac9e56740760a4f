"""Groups of several ranks that lose one, or take new weights in place, under traffic that must not notice."""

import os
import shutil
import signal
from contextlib import contextmanager

import psutil
import pytest

from tests.serving.conftest import GREEDY
from tests.support.oracle import Oracle
from tests.support.parts import Cluster, Head
from tests.support.serving import wait_for
from tests.support.tiny import random_prompt, with_other_weights
from tests.support.workload import Traffic, write_byte_checkpoint

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def folder(tmp_path):
    return write_byte_checkpoint(tmp_path / "model")


@contextmanager
def running(folder, **sections):
    deployment = {
        "model": str(folder),
        "served_names": ["tiny"],
        "device": "cpu",
        "cache": {"page_size": 8, "max_tokens": 2048},
        "prefill": {"groups": 0},
        "failures": {"timeout": "15s", "max_backoff": "0s"},
    }
    with Head(cpus=4) as head, Cluster(head, deployment | sections) as cluster:
        yield cluster.start()


def pids(cluster):
    return {group.name: [rank.pid for rank in group.ranks] for group in cluster.groups()}


def lose(cluster, rank, number):
    """Signals a rank of decode-0, and checks that no other process is replaced."""
    before, failed = pids(cluster), cluster.client.status().controller.failed_groups
    victim = before["decode-0"][rank]
    os.kill(victim, number)
    status = cluster.wait_until_settled(failed_groups=failed + 1).controller
    assert (
        status.failed_groups == failed + 1 and f"rank {rank} of decode-0 (pid {victim}" in status.failures[-1]
    )
    after = pids(cluster)
    assert after["decode-0"].pop(rank) != before["decode-0"].pop(rank) and after == before
    wait_for(lambda: not psutil.pid_exists(victim), what="the lost rank to end")


def test_one_of_two_ranks_is_killed_and_then_frozen_after_the_folder_is_deleted(folder):
    with running(folder, decode={"groups": 2, "ranks": 2}) as cluster:
        traffic = Traffic(cluster.client, folder)
        shutil.rmtree(folder)
        with traffic:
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
def test_the_only_group_loses_ranks_and_takes_new_weights(folder, tmp_path, sections):
    with running(folder, **sections) as cluster:
        client, traffic = cluster.client, Traffic(cluster.client, folder, prompts=1, kinds=2)
        with traffic:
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


def test_an_update_in_place_leaves_nothing_in_host_memory_or_on_a_peer(folder, tmp_path):
    cache = {"page_size": 8, "max_tokens": 256, "host_memory": "64 MiB"}
    with running(folder, decode={"groups": 2}, cache=cache, router={"peer_pull": "always"}) as cluster:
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
