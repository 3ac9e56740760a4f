"""What `crossfeed doctor` makes of its measurements. tests/system runs the command."""

import pytest

from crossfeed.cluster.doctor.findings import (
    describe_times,
    judge_all_to_all,
    judge_gpus,
    judge_links,
    judge_node,
)
from crossfeed.workers.diagnostic_worker import AllToAllResult, AllToAllTimes, GemmResult
from crossfeed.workers.worker import Probe
from tests.models.experts.machines import H200
from tests.models.experts.test_all_to_all_choice import V3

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


def test_one_slow_or_broken_link_among_a_nodes_is_named():
    slow, fast = Probe(4 * 10**8, 1.0), Probe(4 * 10**10, 1.0)
    cases = [(slow, True), (slow, False), (fast, True), ("it timed out", True)]
    findings = [judge_links("", {"first": fast, "second": probe}, on_gpus) for probe, on_gpus in cases]
    assert [finding.verdict for finding in findings] == ["warning", "ok", "ok", "failed"]
    assert "second, has 0.40 GB/s" in findings[0].detail and findings[3].detail == "second: it timed out"


@pytest.mark.parametrize(
    ("odd", "verdict"),
    [(GemmResult(True, 690), "ok"), (GemmResult(True, 300), "warning"), (GemmResult(False, 700), "failed")],
)
def test_a_slow_or_wrong_gpu_is_named(odd, verdict):
    sound = GemmResult(True, 700)
    finding = judge_gpus("", {"sound": sound, "odd": odd}, [sound, sound, odd])
    assert (finding.verdict, "odd" in finding.detail) == (verdict, verdict != "ok")


def test_the_slowest_ranks_times_stand_beside_the_librarys():
    config = V3._replace(max_tokens=4096, fp8=True)
    times = [AllToAllTimes(config, 3e-4, 3e-3)] * 15 + [AllToAllTimes(config, 4e-4, 4e-3)]
    detail = describe_times("", "deepep 1, low-latency", times, nodes=2).detail
    assert "400 µs for 128 tokens a rank, and 4.0 ms for 4,096, which is 43.9 GB/s" in detail
    assert detail.endswith("313 µs and 43 GB/s")
    assert "Published" not in describe_times("", "torch", times, nodes=2).detail


def test_a_report_that_cannot_be_written_is_refused_before_any_check(cli, tmp_path):
    code, out, err = cli("doctor", "--report", tmp_path / "missing" / "report.json")
    assert (code, out) == (1, "") and "cannot write" in err


def test_a_broken_contract_names_the_rank_and_the_case():
    finding = judge_all_to_all("", [AllToAllResult("mori", []), AllToAllResult("mori", ["ids of -1"])])
    assert (finding.verdict, finding.detail) == ("failed", "mori returns wrong tokens. rank 1: ids of -1")
