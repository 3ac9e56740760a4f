"""Chooses a group's all-to-all. Every rank has the same facts, and so comes to the same choice."""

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
    description: str  # which back end, and why
    open: Callable[[dist.ProcessGroup, DispatchConfig, Sequence[NodeCapabilities], torch.device], AllToAll]
    allows_graphs: bool = True
    buffer_bytes: int = 0  # that the library keeps on each rank's device


def choose(
    wanted: AllToAllBackend, traffic: DispatchConfig, sites: Sequence[NodeCapabilities]
) -> AllToAllChoice:
    """`sites` has one for each rank."""
    if wanted == "torch":
        return _torch("as configured")
    if wanted != "auto":
        found = _library(wanted, traffic, sites, "as configured")
        if isinstance(found, str):
            raise SetupError(f"all_to_all: {wanted} cannot be used: {found}. Use auto or torch")
        return found
    if sites[0].vendor == "cpu":
        return _torch("the only one for CPUs")
    if len({site.device for site in sites}) < len(sites):
        return _torch("ranks share a GPU")
    library = "mori" if sites[0].vendor == "amd" else "deepep"
    found = _library(library, traffic, sites, "installed, and fits")
    return _torch(f"{_NAMES[library]} cannot be used: {found}") if isinstance(found, str) else found


def _torch(reason: str) -> AllToAllChoice:
    return AllToAllChoice(f"torch ({reason})", lambda group, traffic, *_: TorchAllToAll(group, traffic.fp8))


def _library(
    library: str, traffic: DispatchConfig, sites: Sequence[NodeCapabilities], reason: str
) -> AllToAllChoice | str:
    """The choice, or why there is none."""
    if misfit := _common_misfit(library, traffic, sites):
        return misfit
    if library == "mori":
        mode = "intra-node" if ranks_per_node(sites) == len(sites) else "inter-node"
        heap = mori.heap_bytes(traffic, len(sites))
        return mori.misfit(traffic, sites) or AllToAllChoice(
            f"mori, {mode} ({reason})", mori.Mori, buffer_bytes=heap
        )
    not_second = deepep_v2.misfit(traffic, sites)
    if not not_second:
        buffer = deepep_v2.buffer_bytes(traffic, sites)
        return AllToAllChoice(f"deepep 2 ({reason})", deepep_v2.DeepEPv2, buffer_bytes=buffer)
    if not_first := deepep_v1.misfit(traffic, sites):
        return f"{not_first}; {not_second}"
    modes = (
        "low-latency and high-throughput" if deepep_v1.has_low_latency(traffic, sites) else "high-throughput"
    )
    graphs = deepep_v1.allows_graphs(traffic, sites)
    description = f"deepep 1, {modes}{'' if graphs else ', without CUDA graphs'} ({reason}; {not_second})"
    return AllToAllChoice(description, deepep_v1.DeepEPv1, graphs, deepep_v1.buffer_bytes(traffic, sites))


def _common_misfit(library: str, traffic: DispatchConfig, sites: Sequence[NodeCapabilities]) -> str | None:
    spans_nodes = len({site.host for site in sites}) > 1
    for site in sites:
        if site.vendor != _VENDORS[library]:
            return f"it needs {_VENDORS[library].upper()} GPUs, and {site.host} runs on {site.device_name}"
        if site.import_error:
            return f"importing it fails on {site.host} ({site.import_error})"
        if library not in site.libraries:
            return f"it is not installed on {site.host}"
        if library == "deepep" and not _has_nvlink(site):
            return f"it needs Hopper or later GPUs that are joined by NVLink, not {site.device_name}"
        if spans_nodes and not site.has_rdma:
            lack = "may not lock memory" if site.rdma_ports else "has no active RDMA port"
            return f"between nodes it needs RDMA, and {site.host} {lack}"
    if traffic.dtype != torch.bfloat16:
        return f"it carries bfloat16, not {str(traffic.dtype).removeprefix('torch.')}"
    if traffic.hidden % QUANT_GROUP:
        return f"it needs a hidden size that is a multiple of {QUANT_GROUP}, not {traffic.hidden}"
    return None


def _has_nvlink(site: NodeCapabilities) -> bool:
    """Cards for PCIe slots are joined in pairs at most."""
    is_card = bool({"PCIE", "NVL"} & set(site.device_name.upper().split()))
    return site.architecture.startswith(_DEEPEP_ARCHITECTURES) and not is_card
