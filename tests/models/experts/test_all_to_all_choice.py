"""Which all-to-all backend a group gets, and what it is told when it cannot have the one that it named."""

import sys

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.parallel import deepep_v1, mori, node_capabilities, two_batch_overlap
from crossfeed.models.parallel.all_to_all import DispatchConfig
from crossfeed.models.parallel.choice import choose
from crossfeed.models.platform import CPU, CUDA
from tests.models.experts.machines import DEEPEP_1, DEEPEP_2, DEEPEP_2_5, H200, MI300, MORI, cluster_of
from tests.models.experts.stand_ins.deep_ep import Buffer
from tests.models.experts.stand_ins.mori import EpDispatchCombineConfig, symmetric_bytes

V3 = DispatchConfig(hidden=7168, top_k=8, slots=16, dtype=torch.bfloat16, max_tokens=8192, max_decodes=128)
GRANITE = V3._replace(hidden=1024, slots=2)
RELEASE = H200._replace(libraries=frozenset({"deepep", "deepep 1", "deepep 1.2.1"}))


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
        (GRANITE, cluster_of(DEEPEP_1, 16, 8), "deepep 1, high-throughput, without CUDA graphs ("),
        (
            V3._replace(max_decodes=256),
            cluster_of(DEEPEP_1, 16, 8),
            "deepep 1, low-latency and high-throughput, without CUDA graphs above 144 tokens",
        ),
        (V3, cluster_of(DEEPEP_1._replace(has_ibgda=False), 8, 8), "deepep 1, high-throughput ("),
    ],
)
def test_auto_says_which_and_why(config, group, description):
    choice = choose("auto", config, group)
    assert choice.description.startswith(description)
    assert (choice.max_graph_tokens < config.max_decodes) == ("without CUDA graphs" in description)
    assert not choice.warning


def test_auto_warns_when_it_falls_to_torch_between_nodes():
    group = cluster_of(H200, 16, 8)
    assert "DeepEP cannot be used: it is not installed" in choose("auto", V3, group).warning
    assert not choose("torch", V3, group).warning


@pytest.mark.parametrize("ranks", [16, 32, 64, 144])
def test_a_deterministic_wide_group_keeps_a_full_decode_batch_in_graphs(ranks):
    config = V3._replace(slots=-(-256 // ranks), deterministic=True)
    choice = choose("auto", config, cluster_of(DEEPEP_2, ranks, 8))
    assert (
        choice.description.startswith("deepep 1, low-latency") and choice.max_graph_tokens == V3.max_decodes
    )


def test_deterministic_takes_torch_on_one_node_and_warns_if_it_must_between_nodes():
    config = V3._replace(deterministic=True)
    one_node, two_nodes = (choose("auto", config, cluster_of(DEEPEP_2_5, ranks, 8)) for ranks in (8, 16))
    assert one_node.description == "torch (deterministic, on one node), with a row for each expert"
    assert not one_node.warning and "version 1 is not installed" in two_nodes.warning


def test_torch_broadcasts_less_the_wider_the_group():
    limits = [choose("torch", V3, cluster_of(H200, ranks, 8)).max_graph_tokens for ranks in (2, 8, 16, 64)]
    assert limits[0] > V3.max_tokens > limits[1] > limits[2] == V3.max_decodes > limits[3] > 0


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
        ("deepep", V3, cluster_of(DEEPEP_1._replace(has_ibgda=False), 16, 8), "needs IBGDA, and node-0 has"),
        (
            "deepep",
            V3,
            cluster_of(DEEPEP_2_5._replace(has_gin=False), 16, 8),
            "1 is not installed.* NCCL GIN",
        ),
        ("deepep", V3, cluster_of(DEEPEP_2_5, 320, 8), "up to 32 equal nodes, not 40"),
        ("deepep", V3._replace(slots=128), cluster_of(DEEPEP_2_5, 2, 1), "up to 127 experts for a rank"),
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
        assert (deepep_v1.low_latency_cap(config, cluster_of(DEEPEP_1, 16, 8)) == decodes) == fits


@pytest.mark.parametrize("ranks", [2, 8, 16, 64, 128])
def test_moris_heap_holds_its_buffers_and_little_more(ranks):
    config = V3._replace(slots=256 // ranks, fp8=True)
    needed = symmetric_bytes(
        EpDispatchCombineConfig(
            config.dtype, 0, ranks, 7168, 56, 4, 2, 8192, config.slots, 8, gpu_per_node=min(ranks, 8)
        )
    )
    assert needed < mori.heap_bytes(config, cluster_of(MORI, ranks, 8)) < 1.03 * needed + 1.25 * 2**30


def test_two_batch_overlap_halves_the_buffers_but_not_below_a_step_that_stays_whole():
    microbatch = two_batch_overlap.microbatch_config(V3._replace(max_decodes=40))
    assert (microbatch.max_tokens, microbatch.max_decodes, microbatch.at_once) == (4096, 31, 2)


@pytest.mark.parametrize(
    ("source", "libraries", "error"),
    [
        (None, set(), ""),
        ("Buffer = 1", RELEASE.libraries, ""),
        ("Buffer = topk_idx_t = 1", DEEPEP_1.libraries, ""),
        ("Buffer = ElasticBuffer = topk_idx_t = 1", DEEPEP_2.libraries, ""),
        ("EPBuffer = topk_idx_t = 1", DEEPEP_2_5.libraries, ""),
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


def test_gpus_behind_one_pcie_switch_get_different_nics(tmp_path):
    nics = {"a0": ("a", 400), "a1": ("a", 400), "b0": ("b", 400), "storage": ("b", 100)}
    for name, (switch, rate) in nics.items():
        (tmp_path / switch / name / "ports/1").mkdir(parents=True)
        (tmp_path / switch / name / "ports/1/rate").write_text(f"{rate} Gb/sec (4X NDR)\n")
        (tmp_path / name).symlink_to(tmp_path / switch / name)
    ports = [f"{name}:1" for name in nics]
    nearest = [
        node_capabilities.nearest_rdma_devices(tmp_path / switch / "gpu", ports, tmp_path)
        for switch in "aabb"
    ]
    group = [
        node._replace(nearest_rdma_devices=own)
        for node, own in zip(cluster_of(MORI, 8, 4), nearest * 2, strict=True)
    ]
    assert [node_capabilities.own_rdma_device(group, rank) for rank in range(8)] == [
        "a0",
        "a1",
        "b0",
        "b0",
    ] * 2


def test_ibgda_needs_a_driver_option_or_gdrcopy(tmp_path):
    options, gdrcopy = tmp_path / "params", tmp_path / "gdrdrv"
    options.write_text('RegistryDwords: ""\n')
    assert not node_capabilities.has_ibgda(options, gdrcopy)
    assert node_capabilities.has_ibgda(options, gdrcopy=options)
    options.write_text('RegistryDwords: "PeerMappingOverride=1;"\n')
    assert node_capabilities.has_ibgda(options, gdrcopy)


def test_a_containers_default_shared_memory_is_refused_for_nccl_alone(monkeypatch):
    monkeypatch.setattr(node_capabilities, "free_shared_memory", lambda: 64 * 2**20)
    node_capabilities.check_shared_memory(CPU, 8)
    with pytest.raises(
        SetupError, match=r"/dev/shm has 64 MiB free, and NCCL should have 512 MiB.*--shm-size"
    ):
        node_capabilities.check_shared_memory(CUDA, 8)
    monkeypatch.setattr(node_capabilities, "free_shared_memory", lambda: 2**30)
    node_capabilities.check_shared_memory(CUDA, 8)
