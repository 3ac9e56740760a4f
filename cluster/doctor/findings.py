"""Turns the doctor's measurements into findings. Pure."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from crossfeed.core.errors import format_bytes
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, shared_memory_shortfall
from crossfeed.workers.worker import Probe

_MIN_GPU_LINK_SPEED = (
    2e9  # bytes a second; UCX gives less when it falls back to TCP, or copies through the host
)


class Finding(NamedTuple):
    check: Literal["device", "rdma", "memory_locking", "shared_memory", "nixl", "all_to_all"]
    where: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str


def judge_node(where: str, node: NodeCapabilities, ranks: int, nodes: int) -> Iterator[Finding]:
    on_gpus = node.vendor != "cpu"
    device = f"{ranks} rank(s) on {node.device_name}"
    if node.import_error:
        detail = f"{device}; importing its all-to-all library fails: {node.import_error}"
        yield Finding("device", where, "warning", detail)
    else:
        yield Finding("device", where, "ok", device)

    if node.rdma_ports:
        yield Finding("rdma", where, "ok", ", ".join(node.rdma_ports))
    elif on_gpus and nodes > 1:
        yield Finding(
            "rdma", where, "warning", "no active port in reach, so KV and tokens will cross nodes over TCP"
        )
    else:
        yield Finding(
            "rdma", where, "ok", f"none, and none is needed {'on one node' if on_gpus else 'for CPUs'}"
        )

    if node.locks_memory:
        yield Finding("memory_locking", where, "ok", "unlimited")
    elif node.rdma_ports:
        advice = "limited, so RDMA cannot register the KV cache. Add the capability IPC_LOCK, or `ulimit -l unlimited`"
        yield Finding("memory_locking", where, "failed", advice)
    else:
        yield Finding("memory_locking", where, "ok", "limited, which matters only with RDMA")

    if on_gpus and (shortfall := shared_memory_shortfall(node.free_shared_memory, ranks)):
        yield Finding("shared_memory", where, "failed", shortfall)
    else:
        yield Finding(
            "shared_memory", where, "ok", f"{format_bytes(node.free_shared_memory)} free in /dev/shm"
        )


def judge_link(where: str, probe: Probe, on_gpus: bool) -> Finding:
    speed = probe.byte_count / probe.seconds
    detail = f"{speed / 1e9:.2f} GB/s over {format_bytes(probe.byte_count)}, every byte right"
    if on_gpus and speed < _MIN_GPU_LINK_SPEED:
        advice = "That is too slow for RDMA or NVLink: check UCX_TLS and UCX_NET_DEVICES"
        return Finding("nixl", where, "warning", f"{detail}. {advice}")
    return Finding("nixl", where, "ok", detail)


def judge_all_to_all(where: str, results: Sequence[tuple[str, list[str]]]) -> Finding:
    """Judges the all-to-all contract, from each rank's back end and failed cases."""
    backend = results[0][0]
    wrong = [f"rank {rank}: {'; '.join(cases)}" for rank, (_, cases) in enumerate(results) if cases]
    if wrong:
        return Finding("all_to_all", where, "failed", f"{backend} returns wrong tokens. {'. '.join(wrong)}")
    return Finding("all_to_all", where, "ok", f"{backend} keeps the contract")
