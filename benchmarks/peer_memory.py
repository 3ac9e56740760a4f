"""Whether stopped prefill groups' KV pools leave the GPU while the decode rank that read from them lives.

    python -m benchmarks.peer_memory [--stops 10] [--at-once 5] [--step-tokens 512]
    UCX_CUDA_IPC_CACHE=y python -m benchmarks.peer_memory   # with UCX's own cache of mappings, to compare

One prefill and one decode group stay. More prefill groups come, hand a prompt to decode, and are drained or killed.
The model has Granite's KV bytes per token in three layers, and each pool takes 1.5 GiB.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Container, Iterator
from pathlib import Path

import psutil

from benchmarks.load import random_prompts
from benchmarks.shapes import SHAPES, write_shape
from crossfeed import Route
from crossfeed.models.platform import CPU
from tests.support.parts import Cluster, Head
from tests.support.serving import wait_for

_CONFIG = SHAPES["granite-1b"] | {"num_hidden_layers": 3, "hidden_size": 4096, "vocab_size": 1024}
_CONFIG |= {"num_attention_heads": 64, "num_key_value_heads": 64, "num_local_experts": 8}
_CONFIG |= {"intermediate_size": 64}
_PROMPT_TOKENS = 4096
_DEPLOYMENT = {
    "device": "cuda",
    "prefill": {"groups": 1},
    "placement": {"devices_per_rank": 0.05},
    "router": {"remote_prefill": "always"},
    "cache": {"max_tokens": 2**15},
    "failures": {"timeout": "30s"},
}


def _query(option: str) -> Iterator[list[int]]:
    lines = subprocess.check_output(["nvidia-smi", option, "--format=csv,noheader,nounits"], text=True)
    return ([*map(int, line.split(","))] for line in lines.splitlines())


def used_mib(pids: Container[int]) -> int:
    """The card's used memory, less that of other processes. So it counts what no live process owns."""
    others = sum(used for pid, used in _query("--query-compute-apps=pid,used_memory") if pid not in pids)
    return sum(used for (used,) in _query("--query-gpu=memory.used")) - others


def report_memory(when: str, cluster: Cluster) -> None:
    ranks = {rank.pid for group in cluster.groups() for rank in group.ranks}
    print(f"| {when} | {used_mib(ranks):,} MiB |", flush=True)


def hand_off(cluster: Cluster) -> Route:
    (prompt,) = random_prompts(1, _PROMPT_TOKENS, _CONFIG["vocab_size"])
    return cluster.client.generate(prompt, max_tokens=2, ignore_eos=True).summary.route


def transfer_rate(cluster: Cluster) -> str:
    routes = [hand_off(cluster) for _ in range(11)][1:]
    rate = statistics.median(route.kv_transfer_bytes / route.kv_transfer_seconds for route in routes)
    return f"{routes[0].kv_transfer_bytes / 1e6:.0f} MB at {rate / 1e9:.0f} GB/s"


def add_and_stop(cluster: Cluster, count: int, kill: bool) -> None:
    client, staying = cluster.client, {group.name for group in cluster.groups()}
    client.wait_until_settled(client.scale(prefill=1 + count))
    added = [group for group in cluster.groups() if group.name not in staying]
    senders: set[str] = set()
    wait_for(lambda: senders.add(hand_off(cluster).prefill_replica) or len(senders) > count, 120, "handoffs")
    report_memory(f"With {count} more prefill groups", cluster)
    processes = [psutil.Process(group.ranks[0].pid) for group in added]
    for group, process in zip(added, processes, strict=True):
        process.kill() if kill else client.drain(group.name, shrink=True)
    client.wait_until_settled(client.scale(prefill=1))
    wait_for(lambda: not any(process.is_running() for process in processes), what="the ranks to exit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stops", type=int, default=10, help="so many drains, and as many kills")
    parser.add_argument("--at-once", type=int, default=5)
    parser.add_argument("--step-tokens", type=int, default=512)
    arguments = parser.parse_args()
    limits = {"max_context": _PROMPT_TOKENS + 64, "max_running": 2, "max_step_tokens": arguments.step_tokens}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, Head(cpus=4 + arguments.at_once) as head:
        write_shape(_CONFIG, Path(folder), CPU.device)
        with Cluster(head, _DEPLOYMENT | {"model": folder, "limits": limits}) as cluster, cluster.diagnosed():
            hand_off(cluster.start())
            report_memory("At first", cluster)
            for kill in (False, True):
                for done in range(0, arguments.stops, arguments.at_once):
                    add_and_stop(cluster, min(arguments.at_once, arguments.stops - done), kill)
                time.sleep(3)  # until decode has noticed
                report_memory(f"After {arguments.stops} {'kills' if kill else 'drains'}", cluster)
            print(f"| A transfer | {transfer_rate(cluster)} |", flush=True)


if __name__ == "__main__":
    main()
