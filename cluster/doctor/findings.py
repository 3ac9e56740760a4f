"""What the measurements mean. Pure."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from crossfeed.core.errors import format_bytes
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, shared_memory_shortfall
from crossfeed.workers.worker import Probe

_SLOW_FOR_A_GPU = 2e9  # bytes a second; UCX gives less when it falls back to TCP, or copies through the host


class Finding(NamedTuple):
    check: Literal["device", "rdma", "memory_locking", "shared_memory", "nixl", "all_to_all"]
    where: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str


def judge_node(where: str, site: NodeCapabilities, ranks: int, nodes: int) -> Iterator[Finding]:
    on_gpus = site.vendor != "cpu"
    device = f"{ranks} rank(s) on {site.device_name}"
    if site.import_error:
        yield Finding(
            "device",
            where,
            "warning",
            f"{device}; importing its all-to-all library fails: {site.import_error}",
        )
    else:
        yield Finding("device", where, "ok", device)

    if site.rdma_ports:
        yield Finding("rdma", where, "ok", ", ".join(site.rdma_ports))
    elif on_gpus and nodes > 1:
        yield Finding(
            "rdma", where, "warning", "no active port in reach, so KV and tokens will cross nodes over TCP"
        )
    else:
        yield Finding(
            "rdma", where, "ok", f"none, and none is needed {'on one node' if on_gpus else 'for CPUs'}"
        )

    if site.locks_memory:
        yield Finding("memory_locking", where, "ok", "unlimited")
    elif site.rdma_ports:
        advice = "limited, so RDMA cannot register the KV cache. Add the capability IPC_LOCK, or `ulimit -l unlimited`"
        yield Finding("memory_locking", where, "failed", advice)
    else:
        yield Finding("memory_locking", where, "ok", "limited, which matters only with RDMA")

    if on_gpus and (shortfall := shared_memory_shortfall(site.free_shared_memory, ranks)):
        yield Finding("shared_memory", where, "failed", shortfall)
    else:
        yield Finding(
            "shared_memory", where, "ok", f"{format_bytes(site.free_shared_memory)} free in /dev/shm"
        )


def judge_link(where: str, probe: Probe, on_gpus: bool) -> Finding:
    speed = probe.byte_count / probe.seconds
    detail = f"{speed / 1e9:.2f} GB/s over {format_bytes(probe.byte_count)}, every byte right"
    if on_gpus and speed < _SLOW_FOR_A_GPU:
        return Finding(
            "nixl",
            where,
            "warning",
            f"{detail}. That is too slow for RDMA or NVLink: check UCX_TLS and UCX_NET_DEVICES",
        )
    return Finding("nixl", where, "ok", detail)


def judge_contract(where: str, answers: Sequence[tuple[str, list[str]]]) -> Finding:
    """Takes each rank's back end and failed cases."""
    backend = answers[0][0]
    wrong = [f"rank {rank}: {'; '.join(cases)}" for rank, (_, cases) in enumerate(answers) if cases]
    if wrong:
        return Finding("all_to_all", where, "failed", f"{backend} returns wrong tokens. {'. '.join(wrong)}")
    return Finding("all_to_all", where, "ok", f"{backend} keeps the contract")
