"""Chooses a group's all-to-all backend. Every rank has the same facts, and so comes to the same choice."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import AllToAllBackend
from crossfeed.models.kernels.act_quant import QUANT_GROUP
from crossfeed.models.parallel import deepep_v1, deepep_v2, mori
from crossfeed.models.parallel.all_to_all import AllToAll, DispatchConfig
from crossfeed.models.parallel.batch_invariant import BatchInvariantAllToAll, row_dispatch_config
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, spans_nodes
from crossfeed.models.parallel.torch_all_to_all import TorchAllToAll, max_broadcast_tokens

_NAMES = {"deepep": "DeepEP", "mori": "MoRI"}
_VENDORS = {"deepep": "nvidia", "mori": "amd"}
_DEEPEP_ARCHITECTURES = ("sm9", "sm10")  # the data-centre GPUs from Hopper on


class AllToAllChoice(NamedTuple):
    description: str  # which backend, and why
    open: Callable[[dist.ProcessGroup, DispatchConfig, Sequence[NodeCapabilities], torch.device], AllToAll]
    max_graph_tokens: int  # from one rank; with more, the host waits for the device
    buffer_bytes: int = 0  # that the library keeps on each rank's device
    warning: str = ""
    is_abortable: bool = False  # whether aborting the process group ends its kernels


def open_all_to_all(
    wanted: AllToAllBackend,
    config: DispatchConfig,
    nodes: Sequence[NodeCapabilities],
    group: dist.ProcessGroup,
    device: torch.device,
) -> tuple[AllToAllChoice, AllToAll]:
    """Chooses and opens a backend, on every rank of `group` together."""
    choice = choose(wanted, config, nodes)
    try:
        return choice, choice.open(group, config, nodes, device)
    except deepep_v2.GinUnavailableError:  # only a communicator can tell
        return open_all_to_all(
            wanted, config, [node._replace(has_gin=False) for node in nodes], group, device
        )


def choose(
    wanted: AllToAllBackend, config: DispatchConfig, nodes: Sequence[NodeCapabilities]
) -> AllToAllChoice:
    """Chooses a backend, or says why the `wanted` one cannot be used. `nodes` has an entry for each rank."""
    if wanted == "torch":
        return _torch("as configured", config, nodes)
    if wanted != "auto":
        found = _library(wanted, config, nodes, "as configured")
        if isinstance(found, str):
            raise SetupError(f"all_to_all: {wanted} cannot be used: {found}. Use auto or torch")
        return found
    if nodes[0].vendor == "cpu":
        return _torch("the only one for CPUs", config, nodes)
    if len({node.device for node in nodes}) < len(nodes):
        return _torch("ranks share a GPU", config, nodes)
    library = "mori" if nodes[0].vendor == "amd" else "deepep"
    # A library keeps room for the worst case, which is top-k times as large with a row for each expert.
    if config.deterministic and not spans_nodes(nodes):
        return _torch("deterministic, on one node", config, nodes)
    find = _low_latency if config.deterministic else _library
    found = find(library, config, nodes, "installed, and fits")
    if not isinstance(found, str):
        return found
    reason = f"{_NAMES[library]} cannot be used: {found}"
    warning = f"its all-to-all between nodes is torch's, which is slow, since {reason}"
    return _torch(reason, config, nodes)._replace(warning=warning if spans_nodes(nodes) else "")


def _torch(reason: str, config: DispatchConfig, nodes: Sequence[NodeCapabilities]) -> AllToAllChoice:
    if config.deterministic:
        return _row_for_each_expert(_torch(reason, row_dispatch_config(config), nodes), config)
    limit = max_broadcast_tokens(config, nodes)
    return AllToAllChoice(
        f"torch ({reason})",
        lambda group, config, _, device: TorchAllToAll(group, config.act_quant(device), limit),
        limit,
        is_abortable=True,
    )


def _library(
    library: str, config: DispatchConfig, nodes: Sequence[NodeCapabilities], reason: str
) -> AllToAllChoice | str:
    """Returns the choice of DeepEP or MoRI, or the reason why it is unsupported."""
    if unsupported := _unsupported_reason(library, config, nodes):
        return unsupported
    if config.deterministic:
        if not isinstance(found := _low_latency(library, config, nodes, reason), str):
            return found
        found = _library(library, row_dispatch_config(config), nodes, reason)
        return found if isinstance(found, str) else _row_for_each_expert(found, config)
    if library == "mori":
        description = f"mori, {'inter-node' if spans_nodes(nodes) else 'intra-node'} ({reason})"
        return mori.unsupported_reason(config, nodes) or AllToAllChoice(
            description, mori.MoRIAllToAll, config.max_tokens, mori.heap_bytes(config, nodes)
        )
    not_v2 = deepep_v2.unsupported_reason(config, nodes)
    if not not_v2:
        buffer = deepep_v2.buffer_bytes(config, nodes)
        return AllToAllChoice(f"deepep 2 ({reason})", deepep_v2.DeepEPv2AllToAll, config.max_in_graph, buffer)
    if not_v1 := deepep_v1.unsupported_reason(config, nodes):
        return f"{not_v1}; {not_v2}"
    return _deepep_v1(config, nodes, f"{reason}; {not_v2}")


def _deepep_v1(config: DispatchConfig, nodes: Sequence[NodeCapabilities], reason: str) -> AllToAllChoice:
    modes = "low-latency and " * bool(deepep_v1.low_latency_cap(config, nodes)) + "high-throughput"
    in_graphs = deepep_v1.max_graph_tokens(config, nodes)
    if in_graphs < config.max_decodes:
        modes += ", without CUDA graphs" + f" above {in_graphs} tokens" * bool(in_graphs)
    return AllToAllChoice(
        f"deepep 1, {modes} ({reason})",
        deepep_v1.DeepEPv1AllToAll,
        in_graphs,
        deepep_v1.buffer_bytes(config, nodes),
    )


def _low_latency(
    library: str, config: DispatchConfig, nodes: Sequence[NodeCapabilities], reason: str
) -> AllToAllChoice | str:
    """DeepEP 1, for a deterministic group: its low-latency combine adds a token's experts in their top-k order."""
    if unsupported := _unsupported_reason(library, config, nodes):
        return unsupported
    unsupported = deepep_v1.unsupported_reason(config, nodes)
    if unsupported or not deepep_v1.low_latency_cap(config, nodes):
        cause = unsupported or "they do not take this model's shape, or lack IBGDA"
        return f"deterministic takes DeepEP 1's low-latency kernels, and {cause}"

    def open_backend(*arguments: Any) -> AllToAll:
        backend = deepep_v1.DeepEPv1AllToAll(*arguments)
        return BatchInvariantAllToAll(backend, backend.is_low_latency)

    return _deepep_v1(config, nodes, f"{reason}; deterministic")._replace(open=open_backend)


def _row_for_each_expert(choice: AllToAllChoice, config: DispatchConfig) -> AllToAllChoice:
    """Makes deterministic a backend that was chosen for `row_dispatch_config`."""
    return choice._replace(
        description=f"{choice.description}, with a row for each expert",
        open=lambda group, config, nodes, device: BatchInvariantAllToAll(
            choice.open(group, row_dispatch_config(config), nodes, device)
        ),
        max_graph_tokens=choice.max_graph_tokens // config.top_k,
    )


def _unsupported_reason(
    library: str, config: DispatchConfig, nodes: Sequence[NodeCapabilities]
) -> str | None:
    needs_rdma = spans_nodes(nodes)
    for node in nodes:
        if node.vendor != _VENDORS[library]:
            return f"it needs {_VENDORS[library].upper()} GPUs, and {node.host} runs on {node.device_name}"
        if node.import_error:
            return f"importing it fails on {node.host} ({node.import_error})"
        if library not in node.libraries:
            return f"it is not installed on {node.host}"
        if library == "deepep" and not _has_nvlink(node):
            return f"it needs Hopper or later GPUs that are joined by NVLink, not {node.device_name}"
        if needs_rdma and not node.has_rdma:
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
