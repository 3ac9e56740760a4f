"""Turns the doctor's measurements into findings. Pure."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from crossfeed.cluster.planning.published_speeds import PUBLISHED_SPEEDS
from crossfeed.core.errors import format_bytes
from crossfeed.models.parallel.node_capabilities import NodeCapabilities, shared_memory_shortfall
from crossfeed.workers.diagnostic_worker import AllToAllResult, AllToAllTimes, GemmResult
from crossfeed.workers.worker import Probe

_MIN_GPU_LINK_SPEED = 2e9  # bytes a second; UCX gives less over TCP, or when it copies through the host
_SLOW_GPU = 0.7  # of the median speed of its model: every step waits for the slowest rank

Check = Literal[
    "device", "rdma", "memory_locking", "shared_memory", "gpu", "nixl", "all_to_all", "all_to_all_time"
]


class Finding(NamedTuple):
    check: Check
    where: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str
    measured: Mapping[str, float | str] | None = None  # the timings that `simulate` and `plan` read


def judge_node(where: str, node: NodeCapabilities, ranks: int, nodes: int) -> Iterator[Finding]:
    on_gpus = node.vendor != "cpu"
    device = f"{ranks} rank(s) on {node.device_name}"
    if node.import_error:
        detail = f"{device}; importing its all-to-all library fails: {node.import_error}"
        yield Finding("device", where, "warning", detail)
    else:
        yield Finding("device", where, "ok", device)

    if node.rdma_ports:
        ibgda = f"; IBGDA is {'enabled' if node.has_ibgda else 'not enabled'}" * (node.vendor == "nvidia")
        yield Finding("rdma", where, "ok", ", ".join(node.rdma_ports) + ibgda)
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


def judge_gpus(where: str, results: Mapping[str, GemmResult], peers: Sequence[GemmResult]) -> Finding:
    """Judges a node's GPUs, by their names. `peers` are all the cluster's GPUs of that model."""
    if wrong := [name for name, result in results.items() if not result.is_right]:
        return Finding("gpu", where, "failed", f"a matrix product is wrong on {', '.join(wrong)}")
    slowest, median = (
        min(results, key=lambda name: results[name].tflops),
        statistics.median(each.tflops for each in peers),
    )
    speed = f"{results[slowest].tflops:.0f} TFLOP/s in bfloat16"
    if results[slowest].tflops < _SLOW_GPU * median:
        return Finding("gpu", where, "warning", f"{slowest} reaches {speed}, and the median GPU {median:.0f}")
    return Finding("gpu", where, "ok", f"{len(results)} right, and the slowest reaches {speed}")


def judge_links(where: str, probes: Mapping[str, Probe | str], on_gpus: bool) -> Finding:
    """Judges the links between two nodes or within one, by their names. A failed link has its error."""
    if errors := [f"{name}: {probe}" for name, probe in probes.items() if isinstance(probe, str)]:
        return Finding("nixl", where, "failed", "; ".join(errors))
    speeds = {
        name: probe.byte_count / probe.seconds for name, probe in probes.items() if isinstance(probe, Probe)
    }
    slowest = min(speeds, key=speeds.__getitem__)
    detail = f"{len(speeds)} link(s), every byte right; the slowest, {slowest}, has {speeds[slowest] / 1e9:.2f} GB/s"
    measured = {"bytes_per_second": speeds[slowest]}
    if on_gpus and speeds[slowest] < _MIN_GPU_LINK_SPEED:
        advice = "That is too slow for RDMA or NVLink: check UCX_TLS and UCX_NET_DEVICES"
        return Finding("nixl", where, "warning", f"{detail}. {advice}", measured)
    return Finding("nixl", where, "ok", detail, measured)


def judge_all_to_all(where: str, results: Sequence[AllToAllResult]) -> Finding:
    backend, _, warning = results[0]
    wrong = [
        f"rank {rank}: {'; '.join(each.failed_cases)}"
        for rank, each in enumerate(results)
        if each.failed_cases
    ]
    if wrong:
        return Finding("all_to_all", where, "failed", f"{backend} returns wrong tokens. {'. '.join(wrong)}")
    return Finding("all_to_all", where, "warning" if warning else "ok", f"{backend} keeps the contract")


def describe_times(where: str, backend: str, times: Sequence[AllToAllTimes], nodes: int) -> Finding:
    """States the slowest rank's times beside the library's. Bandwidth counts a token once for each node that gets it,
    or within a node for each rank, as the libraries do.
    """
    config, ranks = times[0].config, len(times)
    decode, prefill = max(each.decode_seconds for each in times), max(each.prefill_seconds for each in times)
    places = nodes if nodes > 1 else ranks
    copies = config.max_tokens * places * (1 - (1 - 1 / places) ** config.top_k)
    row_bytes = config.hidden * (config.dtype.itemsize + (1 if config.fp8 else config.dtype.itemsize))
    round_trip_bytes = copies * row_bytes
    detail = (
        f"dispatch and combine take {decode * 1e6:,.0f} µs for {config.max_decodes} tokens a rank, and "
        f"{prefill * 1e3:,.1f} ms for {config.max_tokens:,}, which is {round_trip_bytes / prefill / 1e9:.1f} GB/s"
    )
    for library, (hardware, microseconds, gbs) in PUBLISHED_SPEEDS.items():
        figures = [
            f"{table[ranks]} {unit}"
            for table, unit in ((microseconds, "µs"), (gbs, "GB/s"))
            if ranks in table
        ]
        if backend.startswith(library) and figures:
            detail += f". Published, on {hardware} with FP8 dispatch: {' and '.join(figures)}"
    measured: dict[str, float | str] = {
        "backend": backend,
        "ranks": ranks,
        "nodes": nodes,
        "decode_bytes": config.max_decodes * config.top_k * row_bytes,
        "decode_seconds": decode,
        "prefill_bytes_per_second": round_trip_bytes / prefill,
    }
    return Finding("all_to_all_time", where, "ok", detail, measured)
