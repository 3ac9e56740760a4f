"""Thousands of requests through random faults and operations, on a tiny model in float32.

    python -m benchmarks.soak [--requests 5000] [--events 30] [--seed 0]

It fails on any client error, wrong token or held page.
"""

import argparse
import os
import random
import re
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from tests.support.parts import Cluster, Head
from tests.support.serving import wait_for, with_python_path
from tests.support.throttle import throttled
from tests.support.tiny import with_other_weights
from tests.support.workload import Traffic, write_byte_checkpoint

PULL_FAULTS = Path(__file__).parents[1] / "tests/system/pull_faults"


class TimedTraffic(Traffic):
    """Keeps the longest wait for a token of each request that failed over."""

    def __init__(self, *arguments, **options):
        self.pauses = []
        super().__init__(*arguments, **options)

    def watch(self, chunks):
        last, longest = time.monotonic(), 0
        for chunk in chunks:
            longest, last = max(longest, time.monotonic() - last), time.monotonic()
            if chunk.summary and chunk.summary.route.failovers:
                self.pauses.append(longest)
            yield chunk


class Events:
    def __init__(self, cluster, folders, rng):
        self.cluster, self.client, self.folders, self.rng = cluster, cluster.client, folders, rng
        self.noticed = defaultdict(list)

    def kill_decode(self):
        self._signal_a_rank("decode", signal.SIGKILL)

    def freeze_decode(self):
        self._signal_a_rank("decode", signal.SIGSTOP)

    def kill_prefill(self):
        self._signal_a_rank("prefill", signal.SIGKILL)

    def freeze_prefill(self):
        self._signal_a_rank("prefill", signal.SIGSTOP)

    def kill_decode_without_files(self):
        folder = Path(self.cluster.deployment["model"])
        moved = folder.rename(folder.with_name("moved"))
        self.kill_decode()
        self.cluster.wait_until_settled()
        moved.rename(folder)

    def kill_lender(self):
        """While a new group loads, and so before, during or after its pull."""
        lender, seen = self.rng.choice(self.cluster.groups("decode")), len(self.cluster.controller.log)
        self.client.scale(decode=3)
        wait_for(lambda: "starting its processes" in self.cluster.controller.log[seen:])
        wait_for(lambda: all(rank.pid for group in self.client.status().groups for rank in group.ranks), 240)
        self._signal(self.rng.choice(lender.ranks), signal.SIGKILL)
        self.cluster.wait_until_settled()
        self.client.wait_until_settled(self.client.scale(decode=2))

    def corrupt_pull(self):
        seen = len(self.cluster.controller.log)
        self.folders[0].with_name("fault").write_text("corrupt")
        self.kill_decode()
        wait_for(lambda: "do not match their digests" in self.cluster.controller.log[seen:], 240)

    def throttle_decode(self):
        pid = self.rng.choice(self.rng.choice(self.cluster.groups("decode")).ranks).pid
        with throttled(pid):
            wait_for(
                lambda: any(
                    rank.slowdown
                    for group in self.cluster.groups()
                    for rank in group.ranks
                    if rank.pid == pid
                ),
                120,
            )

    def update_in_place(self):
        (other,) = {*map(str, self.folders)} - {self.cluster.deployment["model"]}
        self.client.wait_until_settled(self.cluster.apply(model=other, in_place=True))

    def drain(self):
        self.client.wait_until_settled(self.client.drain(self.rng.choice(self.cluster.groups()).name))

    def switch_and_back(self):
        name = self.rng.choice(self.cluster.groups("decode")).name
        for role in ("prefill", "decode"):
            self.client.wait_until_settled(self.client.switch(name, role))

    def grow_and_shrink(self):
        for groups in (2, 1):
            self.client.wait_until_settled(self.client.scale(prefill=groups))

    def roll_out(self):
        page_size = 24 - self.cluster.deployment["cache"]["page_size"]
        self.client.wait_until_settled(self.cluster.apply(cache={"page_size": page_size}))

    def kill_controller(self):
        self.cluster.restart_controller()

    def kill_router(self):
        """Always the first, so that the second's memory can be followed."""
        router = self.cluster.routers.pop(0)
        router.process.kill()
        router.wait_for_exit()
        self.cluster.start_router(port=router.address.split(":")[1]).wait_until_ready()
        self.cluster.routers.reverse()

    def _signal_a_rank(self, role, number):
        self._signal(self.rng.choice(self.rng.choice(self.cluster.groups(role)).ranks), number)

    def _signal(self, rank, number):
        failed = self.client.status().controller.failed_groups
        start = time.monotonic()
        os.kill(rank.pid, number)
        wait_for(lambda: self.client.status().controller.failed_groups > failed)
        self.noticed[number.name].append(time.monotonic() - start)


def memory(cluster):
    """MiB of the router that is never killed, and of the largest rank."""
    ranks = [rank.pid for group in cluster.groups() for rank in group.ranks]
    sizes = [
        psutil.Process(pid).memory_info().rss / 2**20 for pid in (cluster.routers[1].process.pid, *ranks)
    ]
    return f"router {sizes[0]:.0f} MiB, largest rank {max(sizes[1:]):.0f} MiB"


def spread(seconds):
    return f"median {statistics.median(seconds):.2f} s, max {max(seconds):.2f} s (n={len(seconds)})"


def soak(cluster, folders, requests, count, rng):
    events = Events(cluster, folders, rng)
    kinds = [name for name in vars(Events) if not name.startswith("_")]
    order = rng.sample(kinds * -(-count // len(kinds)), count)
    pauses, switches = defaultdict(list), []
    traffic = TimedTraffic(cluster.client, folders[0], streams=40, max_tokens=10, prompts=4, pause=0.3)
    events.update_in_place()
    traffic.expect_current_weights()
    with traffic:
        for number, kind in enumerate([*order, None]):
            due = requests * (number + 1) // (count + 1)
            wait_for(lambda: traffic.finished >= due, 3600)  # noqa: B023
            print(f"{traffic.finished:5} requests, {memory(cluster)}; next: {kind}", flush=True)
            if kind:
                traffic.pauses = pauses[kind]
                seen = len(cluster.controller.log)
                getattr(events, kind)()
                cluster.wait_until_settled()
                switches += [
                    int(ms) / 1000 for ms in re.findall(r"switch took (\d+)", cluster.controller.log[seen:])
                ]
    cluster.wait_until_idle()
    print(f"{traffic.finished} requests, {count} events: no error, no wrong token, no page held")
    for name, seconds in events.noticed.items():
        print(f"{name} shown in the status after: {spread(seconds)}")
    for kind, seconds in pauses.items():
        if seconds:
            print(f"longest wait of a request that failed over, {kind}: {spread(seconds)}")
    if switches:
        print(f"a switch, once the work had moved: {spread(switches)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--events", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = write_byte_checkpoint(Path(name, "first"))
        folders = folder, with_other_weights(folder, Path(name, "second"))
        deployment = {
            "model": str(folder),
            "served_names": ["tiny"],
            "device": "cpu",
            "cache": {"page_size": 8, "max_tokens": 2048},
            "decode": {"groups": 2, "ranks": 2},
            "router": {"local_prefill_tokens": 0},
            "failures": {"max_backoff": "2s"},
        }
        faults = with_python_path(PULL_FAULTS) | {"PULL_FAULT": str(folder.with_name("fault"))}
        with Head(env=faults) as head, Cluster(head, deployment) as cluster:
            soak(
                cluster.start(routers=2),
                folders,
                arguments.requests,
                arguments.events,
                random.Random(arguments.seed),
            )


if __name__ == "__main__":
    main()
