"""What `crossfeed doctor` makes of its measurements. tests/system runs the command."""

import pytest

from crossfeed.cluster.doctor.findings import judge_all_to_all, judge_link, judge_node
from crossfeed.workers.worker import Probe
from tests.models.experts.machines import H200

BARE = H200._replace(rdma_ports=(), locks_memory=False)


@pytest.mark.parametrize(
    ("node", "nodes", "expected"),
    [
        (H200, 2, {}),
        (BARE, 1, {}),
        (BARE, 2, {"rdma": "warning"}),
        (BARE._replace(vendor="cpu", free_shared_memory=0), 2, {}),
        (H200._replace(locks_memory=False), 2, {"memory_locking": "failed"}),
        (H200._replace(free_shared_memory=64 * 2**20), 1, {"shared_memory": "failed"}),
        (H200._replace(import_error="no nvcc"), 1, {"device": "warning"}),
    ],
)
def test_a_node_is_faulted_only_for_what_it_needs(node, nodes, expected):
    findings = judge_node("node", node, 8, nodes)
    assert {finding.check: finding.verdict for finding in findings if finding.verdict != "ok"} == expected


def test_a_link_that_is_slow_for_a_gpu():
    slow, fast = Probe(4 * 10**8, 1.0), Probe(4 * 10**10, 1.0)
    verdicts = [judge_link("", *case).verdict for case in [(slow, True), (slow, False), (fast, True)]]
    assert verdicts == ["warning", "ok", "ok"]


def test_a_broken_contract_names_the_rank_and_the_case():
    finding = judge_all_to_all("", [("mori", []), ("mori", ["ids of -1"])])
    assert (finding.verdict, finding.detail) == ("failed", "mori returns wrong tokens. rank 1: ids of -1")
