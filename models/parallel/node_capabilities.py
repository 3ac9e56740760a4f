"""What a rank's node offers for communication: its GPU, RDMA, shared memory and all-to-all libraries."""

import importlib
import os
import resource
import shutil
import socket
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from pydantic import TypeAdapter

from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import AllToAllBackend
from crossfeed.models.platform import Platform, Vendor

SHARED_MEMORY = Path("/dev/shm")
_RDMA_DEVICES, _RDMA_FILES = Path("/sys/class/infiniband"), Path("/dev/infiniband")
_DRIVER_OPTIONS, _GDRCOPY = Path("/proc/driver/nvidia/params"), Path("/dev/gdrdrv")
_MIB = 2**20
_MIN_SHARED_MEMORY, _SHARED_MEMORY_PER_RANK = 256 * _MIB, 64 * _MIB
_CAP_IPC_LOCK = 14


class NodeCapabilities(NamedTuple):
    host: str
    device: str  # equal for ranks that share one
    vendor: Vendor
    architecture: str
    device_name: str
    rdma_ports: tuple[str, ...] = ()  # the active ones
    locks_memory: bool = False  # without limit, as RDMA needs
    free_shared_memory: int = 0
    libraries: frozenset[str] = (
        frozenset()
    )  # "mori", or "deepep" with any of "deepep 1", "deepep 1.2.1", "deepep 2"
    import_error: str = ""  # of a library that is there, but broken
    rdma_gbs: float = 0  # GB/s of the fastest active port
    nearest_rdma_devices: tuple[str, ...] = ()  # the fastest NICs that are closest to the GPU on PCIe
    has_ibgda: bool = False  # NVSHMEM's GPU-initiated RDMA
    has_gin: bool = True  # NCCL's, until a communicator turns out to lack it

    @property
    def has_rdma(self) -> bool:
        return bool(self.rdma_ports) and self.locks_memory


def detect_node_capabilities(platform: Platform, wanted: AllToAllBackend) -> NodeCapabilities:
    """Probes this rank's node. Imports the GPU vendor's all-to-all library, unless torch is `wanted`."""
    libraries, import_error = (frozenset[str](), "") if wanted == "torch" else _libraries(platform.vendor)
    ports = active_rdma_ports()
    return NodeCapabilities(
        socket.gethostname(),
        platform.device_identity(),
        platform.vendor,
        platform.architecture(),
        platform.device_name(),
        ports,
        _locks_memory(),
        free_shared_memory(),
        libraries,
        import_error,
        max(map(_port_gbs, ports), default=0),
        nearest_rdma_devices(platform.pci_device(), ports),
        has_ibgda(),
    )


def gather_node_capabilities(
    own: NodeCapabilities, group: dist.ProcessGroup, device: torch.device
) -> list[NodeCapabilities]:
    as_json = TypeAdapter(NodeCapabilities)
    return [as_json.validate_json(text) for text in gather_bytes(as_json.dump_json(own), group, device)]


def gather_bytes(own: bytes, group: dist.ProcessGroup, device: torch.device) -> list[bytes]:
    """All-gathers bytes. torch's collective for objects would unpickle what arrives."""
    ranks = group.size()
    lengths = torch.empty(ranks, dtype=torch.int64, device=device)
    dist.all_to_all_single(lengths, torch.full_like(lengths, len(own)), group=group)
    sizes, sent = lengths.tolist(), torch.tensor(list(own) * ranks, dtype=torch.uint8, device=device)
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [len(own)] * ranks, group=group)
    return [bytes(part.tolist()) for part in torch.split(received, sizes)]


def spans_nodes(nodes: Sequence[NodeCapabilities]) -> bool:
    return any(node.host != nodes[0].host for node in nodes)


def ranks_per_node(nodes: Sequence[NodeCapabilities]) -> int | None:
    """None unless each node has the same number of ranks, and they are consecutive."""
    runs = [len(list(run)) for _, run in groupby(node.host for node in nodes)]
    return runs[0] if len(set(runs)) == 1 and len(runs) == len({node.host for node in nodes}) else None


def node_numbers(nodes: Sequence[NodeCapabilities]) -> list[int]:
    hosts = list(dict.fromkeys(node.host for node in nodes))
    return [hosts.index(node.host) for node in nodes]


def active_rdma_ports(devices: Path = _RDMA_DEVICES, files: Path = _RDMA_FILES) -> tuple[str, ...]:
    """A container sees the host's devices in /sys even when it was given none of their files."""
    if not any(files.glob("uverbs*")):
        return ()
    states = sorted(devices.glob("*/ports/*/state"))  # such as "4: ACTIVE"
    active = (state.parent for state in states if state.read_text().split()[-1] == "ACTIVE")
    return tuple(f"{port.parents[1].name}:{port.name}" for port in active)


def nearest_rdma_devices(
    gpu: Path | None, ports: Sequence[str], devices: Path = _RDMA_DEVICES
) -> tuple[str, ...]:
    """`gpu` is its folder in /sys, whose real path lists the PCIe bridges above it."""
    if gpu is None:
        return ()
    merits = {}
    for port in ports:
        name = port.partition(":")[0]
        shared = os.path.commonpath([gpu.resolve(), (devices / name).resolve()])
        merits[name] = _port_gbs(port, devices), len(Path(shared).parts)
    best = max(merits.values(), default=None)
    return tuple(name for name, merit in merits.items() if merit == best)


def own_rdma_device(nodes: Sequence[NodeCapabilities], rank: int) -> str | None:
    """Deals out NICs that are equally near to several of a node's ranks."""
    host, nics = nodes[rank].host, nodes[rank].nearest_rdma_devices
    rivals = sum((node.host, node.nearest_rdma_devices) == (host, nics) for node in nodes[:rank])
    return nics[rivals % len(nics)] if nics else None


def has_ibgda(driver_options: Path = _DRIVER_OPTIONS, gdrcopy: Path = _GDRCOPY) -> bool:
    """Whether the GPU may ring the NIC's doorbell, or GDRCopy lets the CPU do so, or the user has chosen a way."""
    if gdrcopy.exists() or "NVSHMEM_IBGDA_NIC_HANDLER" in os.environ:
        return True
    return driver_options.exists() and "PeerMappingOverride=1" in driver_options.read_text()


def free_shared_memory() -> int:
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0


def shared_memory_shortfall(free: int, ranks_on_node: int) -> str | None:
    needed = max(_MIN_SHARED_MEMORY, ranks_on_node * _SHARED_MEMORY_PER_RANK)
    if free >= needed:
        return None
    return (
        f"{SHARED_MEMORY} has {free // _MIB} MiB free, and NCCL should have {needed // _MIB} MiB for the "
        f"{ranks_on_node} ranks here. Give the container more: --shm-size in Docker, or in Kubernetes an "
        "emptyDir with medium Memory"
    )


def check_shared_memory(platform: Platform, ranks_on_node: int) -> None:
    """Refuses a small /dev/shm early: NCCL would fail in some later collective, or with a bus error."""
    if platform.collective_backend == "nccl":
        shortfall = shared_memory_shortfall(free_shared_memory(), ranks_on_node)
        if shortfall:
            raise SetupError(f"on {socket.gethostname()}, {shortfall}")


def _port_gbs(port: str, devices: Path = _RDMA_DEVICES) -> float:
    name, _, number = port.partition(":")
    try:
        return float((devices / name / "ports" / number / "rate").read_text().split()[0]) / 8  # "400 Gb/sec"
    except OSError:  # some drivers know no rate
        return 0


def _locks_memory() -> bool:
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY:
        return True
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return bool(int(status["CapEff"], 16) >> _CAP_IPC_LOCK & 1)


def _libraries(vendor: Vendor) -> tuple[frozenset[str], str]:
    if vendor == "cpu":
        return frozenset(), ""
    name = "deep_ep" if vendor == "nvidia" else "mori.ops"
    try:
        module = importlib.import_module(name)
    except Exception as error:  # DeepEP 2 checks NCCL and looks for nvcc with assertions
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == name.partition(".")[0]
        return frozenset(), "" if is_absent else f"{type(error).__name__}: {error}"
    if vendor == "amd":
        return frozenset({"mori"}), ""
    has_v1 = hasattr(module, "Buffer")
    versions = {
        "deepep": True,
        "deepep 1": has_v1,
        # Builds of the following months have more kernels under the same version number.
        "deepep 1.2.1": has_v1 and not hasattr(module, "topk_idx_t"),
        "deepep 2": hasattr(module, "ElasticBuffer") or hasattr(module, "EPBuffer"),  # the latter from 2.5
    }
    return frozenset(name for name, is_there in versions.items() if is_there), ""
