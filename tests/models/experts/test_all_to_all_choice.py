"""Which all-to-all backend a group gets, and what it is told when it cannot have the one that it named."""

import sys

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.parallel import deepep_v1, node_capabilities, two_batch_overlap
from crossfeed.models.parallel.all_to_all import DispatchConfig
from crossfeed.models.parallel.choice import choose
from crossfeed.models.platform import CPU, CUDA
from tests.models.experts.machines import DEEPEP_1, DEEPEP_2, H200, MI300, MORI, cluster_of
from tests.models.experts.stand_ins.deep_ep import Buffer

V3 = DispatchConfig(hidden=7168, top_k=8, slots=16, dtype=torch.bfloat16, max_tokens=8192, max_decodes=128)
GRANITE = V3._replace(hidden=1024, slots=2)
RELEASE = H200._replace(libraries=frozenset({"deepep", "deepep 1.2.1"}))


@pytest.mark.parametrize(
    ("config", "group", "description"),
    [
        (V3, [node_capabilities.detect_node_capabilities(CPU, "auto")] * 2, "torch (the only one for CPUs)"),
        (V3, [DEEPEP_2] * 2, "torch (ranks share a GPU)"),
        (V3, cluster_of(H200, 8, 8), "torch (DeepEP cannot be used: it is not installed on node-0)"),
        (V3, cluster_of(MI300, 8, 8), "torch (MoRI cannot be used: it is not installed on node-0)"),
        (V3, cluster_of(DEEPEP_2, 6, 3), "deepep 2 (installed, and fits)"),
        (V3, cluster_of(MORI, 8, 8), "mori, intra-node (installed, and fits)"),
        (V3, cluster_of(MORI, 16, 8), "mori, inter-node (installed, and fits)"),
        (
            V3,
            cluster_of(DEEPEP_1, 16, 8),
            "deepep 1, low-latency and high-throughput (installed, and fits; version 2 is not",
        ),
        (
            V3._replace(hidden=896),
            cluster_of(DEEPEP_2, 8, 8),
            "deepep 1, high-throughput (installed, and fits; version 2 needs",
        ),
        (V3._replace(hidden=3072), cluster_of(DEEPEP_1, 8, 8), "deepep 1, low-latency"),
        (V3._replace(hidden=3072), cluster_of(RELEASE, 8, 8), "deepep 1, high-throughput"),
        (GRANITE, cluster_of(DEEPEP_1, 16, 8), "deepep 1, high-throughput, without CUDA graphs"),
    ],
)
def test_auto_says_which_and_why(config, group, description):
    choice = choose("auto", config, group)
    assert choice.description.startswith(description)
    assert choice.allows_graphs == ("without CUDA graphs" not in description)


@pytest.mark.parametrize(
    ("wanted", "config", "group", "cause"),
    [
        (
            "deepep",
            V3,
            [node_capabilities.detect_node_capabilities(CPU, "deepep")] * 2,
            "it needs NVIDIA GPUs, and .* runs on CPU",
        ),
        ("mori", V3, cluster_of(DEEPEP_2, 8, 8), "it needs AMD GPUs, and node-0 runs on NVIDIA H200"),
        (
            "deepep",
            V3,
            [*cluster_of(DEEPEP_1, 8, 8), *cluster_of(H200, 16, 8)[8:]],
            "not installed on node-1",
        ),
        (
            "deepep",
            V3,
            cluster_of(H200._replace(import_error="no nvcc"), 8, 8),
            "importing it fails on node-0 .no nvcc",
        ),
        (
            "deepep",
            V3,
            cluster_of(DEEPEP_1._replace(device_name="NVIDIA H100 PCIe"), 4, 4),
            "NVLink, not NVIDIA H100 PCIe",
        ),
        ("deepep", V3, cluster_of(DEEPEP_1._replace(architecture="sm89"), 4, 4), "Hopper or later"),
        ("deepep", V3, cluster_of(DEEPEP_2._replace(rdma_ports=()), 16, 8), "node-0 has no active RDMA port"),
        ("mori", V3, cluster_of(MORI._replace(locks_memory=False), 16, 8), "node-0 may not lock memory"),
        ("deepep", V3._replace(dtype=torch.float32), cluster_of(DEEPEP_2, 8, 8), "bfloat16, not float32"),
        ("mori", V3._replace(hidden=200), cluster_of(MORI, 8, 8), "multiple of 128, not 200"),
        ("deepep", V3, cluster_of(DEEPEP_1, 6, 6), "takes 2, 4, 8, .* ranks, not 6"),
        ("deepep", V3, cluster_of(RELEASE, 24, 8), "24 ranks only in builds after 1.2.1"),
        (
            "deepep",
            V3._replace(slots=130),
            cluster_of(DEEPEP_1, 2, 2),
            "up to 128 experts for a rank, not 130",
        ),
        (
            "deepep",
            V3._replace(hidden=8192),
            cluster_of(DEEPEP_1, 8, 8),
            "hidden size of up to 8064, not 8192",
        ),
        ("deepep", V3, cluster_of(DEEPEP_1, 8, 4), "on one node, or 8 on each"),
        (
            "deepep",
            V3._replace(max_decodes=256),
            cluster_of(DEEPEP_1, 16, 8),
            "room for 144 .* lower limits.max_running",
        ),
        ("mori", V3, cluster_of(MORI._replace(architecture="gfx90a"), 8, 8), "gfx942 or gfx950, not gfx90a"),
        ("mori", V3, cluster_of(MORI, 12, 8), "the same number of ranks on each node"),
    ],
)
def test_a_backend_that_is_named_and_does_not_fit_is_an_error(wanted, config, group, cause):
    with pytest.raises(SetupError, match=f"^all_to_all: {wanted} cannot be used: .*{cause}"):
        choose(wanted, config, group)


@pytest.mark.parametrize("slots", [16, 18, 24])
def test_deepep_1_takes_the_max_decodes_whose_buffer_its_kernels_can_index(slots):
    for decodes in range(4, 200, 4):
        fits = Buffer.get_low_latency_rdma_size_hint(decodes, 7168, 16, 16 * slots) < 2**31 - 1
        config = V3._replace(slots=slots, max_decodes=decodes)
        assert (deepep_v1.unsupported_reason(config, cluster_of(DEEPEP_1, 16, 8)) is None) == fits


def test_two_batch_overlap_halves_the_buffers_but_not_below_a_step_that_stays_whole():
    microbatch = two_batch_overlap.microbatch_config(V3._replace(max_decodes=40))
    assert (microbatch.max_tokens, microbatch.max_decodes, microbatch.at_once) == (4096, 31, 2)


@pytest.mark.parametrize(
    ("source", "libraries", "error"),
    [
        (None, set(), ""),
        ("Buffer = 1", {"deepep", "deepep 1.2.1"}, ""),
        ("Buffer = topk_idx_t = 1", {"deepep"}, ""),
        ("Buffer = ElasticBuffer = 1", {"deepep", "deepep 2"}, ""),
        ("import deep_ep_cpp", set(), "ModuleNotFoundError: No module named 'deep_ep_cpp'"),
    ],
)
def test_a_broken_library_is_told_from_an_absent_one(tmp_path, monkeypatch, source, libraries, error):
    if source:
        (tmp_path / "deep_ep.py").write_text(source)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    found = node_capabilities._libraries("nvidia")
    sys.modules.pop("deep_ep", None)
    assert found == (libraries, error)


def test_rdma_needs_an_active_port_and_its_device_file(tmp_path):
    for name, state in {"mlx5_0": "4: ACTIVE", "mlx5_1": "1: DOWN"}.items():
        (tmp_path / name / "ports/1").mkdir(parents=True)
        (tmp_path / name / "ports/1/state").write_text(state + "\n")
    assert node_capabilities.active_rdma_ports(tmp_path, tmp_path) == ()
    (tmp_path / "uverbs0").touch()
    assert node_capabilities.active_rdma_ports(tmp_path, tmp_path) == ("mlx5_0:1",)


def test_a_containers_default_shared_memory_is_refused_for_nccl_alone(monkeypatch):
    monkeypatch.setattr(node_capabilities, "free_shared_memory", lambda: 64 * 2**20)
    node_capabilities.check_shared_memory(CPU, 8)
    with pytest.raises(
        SetupError, match=r"/dev/shm has 64 MiB free, and NCCL should have 512 MiB.*--shm-size"
    ):
        node_capabilities.check_shared_memory(CUDA, 8)
    monkeypatch.setattr(node_capabilities, "free_shared_memory", lambda: 2**30)
    node_capabilities.check_shared_memory(CUDA, 8)
