"""A request, a node and a rollout that keep failing, on real Ray nodes. The traffic's client tries nothing twice."""

import shutil

import pytest

import crossfeed
from tests.support.parts import Cluster, Head, Node
from tests.support.workload import POISON, Traffic, write_poisoned_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_poisoned_checkpoint(tmp_path_factory.mktemp("poisoned"))


@pytest.fixture(scope="module")
def cluster(folder):
    """Left alone, Ray puts the one group on the node that has more room."""
    deployment = {
        "model": str(folder),
        "served_names": ["tiny"],
        "device": "cpu",
        "cache": {"page_size": 8, "max_tokens": 8192},
        "prefill": {"groups": 0},
        "failures": {"timeout": "60s", "max_backoff": "0s"},
        "placement": {"devices_per_rank": 1},
    }
    with Head(cpus=1) as head, Node(f"--address={head.address}", cpus=4) as node:
        node.wait_until_started()
        with (
            Cluster(head, deployment) as cluster,
            crossfeed.Client(cluster.start().routers[0].address, retries=0) as client,
        ):
            cluster.node, cluster.traffic = node, Traffic(client, folder, streams=8, pause=0)
            yield cluster


def test_a_request_that_kills_two_groups_is_failed_and_their_node_is_avoided(cluster):
    def is_on_the_node():
        (group,) = cluster.groups()
        return group.ranks[0].pid in {process.pid for process in cluster.node.processes()}

    assert is_on_the_node()
    with cluster.traffic:
        stream = cluster.client.stream([5], max_tokens=9, logit_bias={POISON: 100})
        assert list(next(stream).token_ids) == [POISON]
        with pytest.raises(crossfeed.CrossfeedError, match="2 groups were lost while running it"):
            next(stream)
        status = cluster.wait_until_settled(failed_groups=2)

    assert status.controller.failed_groups == 2
    (node,) = {failure.split("node ")[1][:8] for failure in status.controller.failures}
    assert all(
        "1 of a step's" in failure and "not finite" in failure for failure in status.controller.failures
    )
    assert f"node {node} keeps failing, so new groups avoid it if they can" in status.warnings
    assert not is_on_the_node()


def test_no_client_notices_a_rollout_that_is_undone_after_the_old_groups_made_way(cluster, folder, tmp_path):
    (old,) = cluster.groups()
    with cluster.traffic:
        plan = cluster.apply(
            model=str(shutil.copytree(folder, tmp_path / "copy")),
            decode={"ranks": 6},
            rollout={"max_surge": 0, "max_unavailable": 1},
            placement={"timeout": "1s"},
        )
        with pytest.raises(crossfeed.ChangeRevertedError, match="could not place"):
            cluster.client.wait_until_settled(plan)
        cluster.wait_until_settled()
    (new,) = cluster.groups()
    assert new.name != old.name and new.revision == old.revision
