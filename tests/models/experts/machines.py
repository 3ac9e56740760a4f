"""Made-up machines, on which a stand-in plays the library."""

import os
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch.distributed as dist

from crossfeed.models.parallel import deepep_v1
from crossfeed.models.parallel.node_capabilities import NodeCapabilities
from tests.models.experts.stand_ins import deep_ep, mori

H200 = NodeCapabilities(
    "node", "GPU", "nvidia", "sm90", "NVIDIA H200", ("mlx5_0:1",), True, 2**33, rdma_gbs=50, has_ibgda=True
)
MI300 = H200._replace(vendor="amd", architecture="gfx942", device_name="AMD Instinct MI300X")
DEEPEP_1 = H200._replace(libraries=frozenset({"deepep", "deepep 1"}))
DEEPEP_2 = H200._replace(libraries=frozenset({"deepep", "deepep 1", "deepep 2"}))
DEEPEP_2_5 = H200._replace(libraries=frozenset({"deepep", "deepep 2"}))
MORI = MI300._replace(libraries=frozenset({"mori"}))
# What a real node must claim, to get each mode of DeepEP 1. Ranks on one GPU never use the port.
DEEPEP_MODES = {
    "high-throughput": {"libraries": DEEPEP_1.libraries, "rdma_ports": ()},
    "low-latency": {
        "libraries": DEEPEP_1.libraries,
        "rdma_ports": ("any",),
        "locks_memory": True,
        "has_ibgda": True,
    },
}


def cluster_of(node, ranks, per_node):
    return [node._replace(host=f"node-{rank // per_node}", device=f"GPU {rank}") for rank in range(ranks)]


class Machines(NamedTuple):
    node: NodeCapabilities
    per_node: int = 4
    has_gin: bool = True

    @contextmanager
    def installed(self):
        """Yields each rank's NodeCapabilities, and the calls that the stand-in then counts."""
        library = mori if self.node.vendor == "amd" else deep_ep
        library.calls.clear()
        versions = {
            DEEPEP_1.libraries: SimpleNamespace(Buffer=deep_ep.Buffer),  # 1.2.1 has no topk_idx_t either
            DEEPEP_2_5.libraries: SimpleNamespace(
                EPBuffer=deep_ep.ElasticBuffer, topk_idx_t=deep_ep.topk_idx_t
            ),
        }
        modules = {
            "deep_ep": versions.get(self.node.libraries, deep_ep),
            "mori.ops": mori,
            "mori.shmem": mori,
        }
        sys.modules.update(modules)
        with ExitStack() as stack:
            for name in modules:
                stack.callback(sys.modules.pop, name)
            stack.enter_context(patch.dict(os.environ))
            stack.enter_context(patch.object(deep_ep, "NODE", self.per_node))
            stack.enter_context(patch.object(deep_ep, "HAS_GIN", self.has_gin))
            stack.enter_context(patch.object(deepep_v1, "_NODE", self.per_node))
            yield cluster_of(self.node, dist.get_world_size(), self.per_node), library.calls


# With the words that describe each, and the kinds of call that it should make.
LIBRARIES = {
    "deepep-1-nvlink": (
        Machines(DEEPEP_1._replace(rdma_ports=())),
        "deepep 1, high-throughput (",
        {"captured", "combine"},
    ),
    "deepep-1-one-node": (
        Machines(DEEPEP_1),
        "deepep 1, low-latency",
        {"low latency", "captured", "combine"},
    ),
    "deepep-1-two-nodes": (
        Machines(DEEPEP_1, 2),
        "deepep 1, low-latency",
        {"low latency", "counted", "combine"},
    ),
    "deepep-2-one-node": (Machines(DEEPEP_2), "deepep 2", {"captured", "counted", "combine"}),
    "deepep-2-two-nodes": (Machines(DEEPEP_2, 2), "deepep 2", {"captured", "counted", "combine"}),
    "deepep-2.5-two-nodes": (Machines(DEEPEP_2_5, 2), "deepep 2", {"captured", "counted", "combine"}),
    "deepep-2-without-gin": (
        Machines(DEEPEP_2, 2, has_gin=False),
        "deepep 1, low-latency",
        {"low latency", "counted", "combine"},
    ),
    "deepep-2-without-gin-or-ibgda": (
        Machines(DEEPEP_2._replace(has_ibgda=False), 2, has_gin=False),
        "torch (DeepEP cannot be used: between nodes, version 1 needs IBGDA",
        set(),
    ),
    "mori-one-node": (Machines(MORI), "mori, intra-node", {"IntraNode"}),
    "mori-two-nodes": (Machines(MORI, 2), "mori, inter-node", {"InterNodeV1"}),
}
