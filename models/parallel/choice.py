"""Chooses a group's all-to-all backend. Every rank has the same facts, and so comes to the same choice."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import AllToAllBackend
from crossfeed.models.kernels.act_quant import QUANT_GROUP
from crossfeed.models.parallel import deepep_v1, deepep_v2, mori
from crossfeed.models.parallel.all_to_all import AllToAll, DispatchConfig
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, ranks_per_node
from crossfeed.models.parallel.torch_all_to_all import TorchAllToAll

_NAMES = {"deepep": "DeepEP", "mori": "MoRI"}
_VENDORS = {"deepep": "nvidia", "mori": "amd"}
_DEEPEP_ARCHITECTURES = ("sm9", "sm10")  # the data-centre GPUs from Hopper on


class AllToAllChoice(NamedTuple):
    description: str  # which backend, and why
    open: Callable[[dist.ProcessGroup, DispatchConfig, Sequence[NodeCapabilities], torch.device], AllToAll]
    allows_graphs: bool = True
    buffer_bytes: int = 0  # that the library keeps on each rank's device


def choose(
    wanted: AllToAllBackend, config: DispatchConfig, nodes: Sequence[NodeCapabilities]
) -> AllToAllChoice:
    """Chooses a backend, or says why the `wanted` one cannot be used. `nodes` has an entry for each rank."""
    if wanted == "torch":
        return _torch("as configured")
    if wanted != "auto":
        found = _library(wanted, config, nodes, "as configured")
        if isinstance(found, str):
            raise SetupError(f"all_to_all: {wanted} cannot be used: {found}. Use auto or torch")
        return found
    if nodes[0].vendor == "cpu":
        return _torch("the only one for CPUs")
    if len({node.device for node in nodes}) < len(nodes):
        return _torch("ranks share a GPU")
    library = "mori" if nodes[0].vendor == "amd" else "deepep"
    found = _library(library, config, nodes, "installed, and fits")
    return _torch(f"{_NAMES[library]} cannot be used: {found}") if isinstance(found, str) else found


def _torch(reason: str) -> AllToAllChoice:
    return AllToAllChoice(f"torch ({reason})", lambda group, config, *_: TorchAllToAll(group, config.fp8))


def _library(
    library: str, config: DispatchConfig, nodes: Sequence[NodeCapabilities], reason: str
) -> AllToAllChoice | str:
    """Returns the choice of DeepEP or MoRI, or the reason why it is unsupported."""
    if unsupported := _unsupported_reason(library, config, nodes):
        return unsupported
    if library == "mori":
        mode = "intra-node" if ranks_per_node(nodes) == len(nodes) else "inter-node"
        heap = mori.heap_bytes(config, len(nodes))
        return mori.unsupported_reason(config, nodes) or AllToAllChoice(
            f"mori, {mode} ({reason})", mori.MoRIAllToAll, buffer_bytes=heap
        )
    not_v2 = deepep_v2.unsupported_reason(config, nodes)
    if not not_v2:
        buffer = deepep_v2.buffer_bytes(config, nodes)
        return AllToAllChoice(f"deepep 2 ({reason})", deepep_v2.DeepEPv2AllToAll, buffer_bytes=buffer)
    if not_v1 := deepep_v1.unsupported_reason(config, nodes):
        return f"{not_v1}; {not_v2}"
    modes = (
        "low-latency and high-throughput" if deepep_v1.has_low_latency(config, nodes) else "high-throughput"
    )
    graphs = deepep_v1.allows_graphs(config, nodes)
    description = f"deepep 1, {modes}{'' if graphs else ', without CUDA graphs'} ({reason}; {not_v2})"
    return AllToAllChoice(
        description, deepep_v1.DeepEPv1AllToAll, graphs, deepep_v1.buffer_bytes(config, nodes)
    )


def _unsupported_reason(
    library: str, config: DispatchConfig, nodes: Sequence[NodeCapabilities]
) -> str | None:
    spans_nodes = len({node.host for node in nodes}) > 1
    for node in nodes:
        if node.vendor != _VENDORS[library]:
            return f"it needs {_VENDORS[library].upper()} GPUs, and {node.host} runs on {node.device_name}"
        if node.import_error:
            return f"importing it fails on {node.host} ({node.import_error})"
        if library not in node.libraries:
            return f"it is not installed on {node.host}"
        if library == "deepep" and not _has_nvlink(node):
            return f"it needs Hopper or later GPUs that are joined by NVLink, not {node.device_name}"
        if spans_nodes and not node.has_rdma:
            lack = "may not lock memory" if node.rdma_ports else "has no active RDMA port"
            return f"between nodes it needs RDMA, and {node.host} {lack}"
    if config.dtype != torch.bfloat16:
        return f"it carries bfloat16, not {str(config.dtype).removeprefix('torch.')}"
    if config.hidden % QUANT_GROUP:
        return f"it needs a hidden size that is a multiple of {QUANT_GROUP}, not {config.hidden}"
    return None


def _has_nvlink(node: NodeCapabilities) -> bool:
    """PCIe cards do not count: NVLink joins them in pairs at most."""
    is_card = bool({"PCIE", "NVL"} & set(node.device_name.upper().split()))
    return node.architecture.startswith(_DEEPEP_ARCHITECTURES) and not is_card
