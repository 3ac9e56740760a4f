"""A new rank ends with the right weights, whatever becomes of its lender, the transfer or the files."""

import re
import shutil
from pathlib import Path

import psutil
import pytest

from tests.support.devices import deployment_on
from tests.support.marks import exhaustive, gpu
from tests.support.parts import Cluster, Head
from tests.support.serving import wait_for, with_python_path
from tests.support.tiny import with_other_weights
from tests.support.workload import Traffic, write_byte_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_byte_checkpoint(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module", params=[exhaustive("shared-memory"), exhaustive("tcp"), gpu("cuda")])
def cluster(request, folder, tmp_path_factory):
    fault = tmp_path_factory.mktemp("faults") / "fault"
    env = with_python_path(Path(__file__).parent / "pull_faults") | {"PULL_FAULT": str(fault)}
    env |= {"UCX_TLS": "tcp"} if request.param == "tcp" else {}
    deployment = deployment_on("cuda" if request.param == "cuda" else "cpu") | {
        "model": str(folder),
        "failures": {"timeout": "60s", "transfer_timeout": "60s", "max_backoff": "0s"},
    }
    with Head(cpus=4, env=env) as head, Cluster(head, deployment) as cluster:
        with cluster.diagnosed():
            cluster.fault, cluster.traffic = fault, Traffic(cluster.start().client, folder)
        yield cluster


def replace_the_group(cluster):
    """Returns what the controller logged. The traffic ends on the new group."""
    (old,), seen = cluster.groups(), len(cluster.controller.log)
    with cluster.traffic, cluster.diagnosed():
        cluster.client.wait_until_settled(cluster.client.drain(old.name))
    return cluster.controller.log[seen:]


@pytest.mark.parametrize(
    ("fault", "cause"), [("corrupt", "1 of [0-9]+ tensors do not match their digests"), ("kill", "NIXL")]
)
def test_a_spoiled_pull_falls_back_to_storage(cluster, fault, cause):
    cluster.fault.write_text(fault)
    log = replace_the_group(cluster)
    if fault == "kill" and cluster.deployment["device"] == "cuda" and "rank 0 pulled its weights" in log:
        assert "its process died" in log  # CUDA IPC kept its memory mapped, and the digests agreed
        return
    with cluster.diagnosed():
        assert re.search(f"could not pull its weights from decode-[0-9]+: .*{cause}", log), log
        assert "rank 0 falls back to storage" in log


def test_a_pull_needs_no_files_but_the_fallback_refuses_changed_ones(cluster, folder, tmp_path):
    moved = shutil.move(folder, tmp_path / "moved")
    try:
        assert "rank 0 pulled its weights from" in replace_the_group(cluster)
        assert "rank 0 pulled its weights from" in replace_the_group(cluster)  # from one that pulled them
        with_other_weights(moved, folder)
        cluster.fault.write_text("corrupt")
        log = replace_the_group(cluster)
        assert log.index("have changed") < log.index("rank 0 pulled its weights from")

        psutil.Process(cluster.groups()[0].ranks[0].pid).kill()
        assert "have changed" in wait_for(lambda: cluster.client.status().controller.blocked)
    finally:
        shutil.copytree(moved, folder, dirs_exist_ok=True)
    with cluster.traffic, cluster.diagnosed():
        cluster.wait_until_settled()
