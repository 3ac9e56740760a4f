"""Starts a DiagnosticWorker on each free device, and runs the checks. Import it only once Ray is joined."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import ray
from ray._private import state
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from crossfeed.cluster.doctor.findings import (
    Check,
    Finding,
    describe_times,
    judge_all_to_all,
    judge_gpus,
    judge_links,
    judge_node,
)
from crossfeed.cluster.planning.rank_placement import number_ranks
from crossfeed.cluster.ray_utils import ONE_VISIBLE_GPU, describe_actor_error
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import AllToAllBackend
from crossfeed.models.platform import built_for_gpu
from crossfeed.workers.diagnostic_worker import DiagnosticWorker
from crossfeed.workers.worker import Probe, RankConfig


class DoctorOptions(NamedTuple):
    device: str
    all_to_all: AllToAllBackend
    fp8_dispatch: bool
    ranks: int | None
    seconds: float  # for each check


def examine(options: DoctorOptions, topology: list[dict[str, object]]) -> Iterator[Finding]:
    """Yields the findings as they come. It first adds each rank's hardware and software to `topology`."""
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # a check reads only the first rank's error
    free = state.available_resources_per_node()  # type: ignore[no-untyped-call]
    has_gpus = built_for_gpu() and "GPU" in ray.cluster_resources()
    kind = options.device if options.device != "auto" else "cuda" if has_gpus else "cpu"
    nodes, gpus_per_rank = choose_nodes(free, kind, options.ranks)
    actors: list[Any] = [
        ray.remote(DiagnosticWorker)
        .options(
            num_cpus=0,
            num_gpus=gpus_per_rank,
            runtime_env={"env_vars": ONE_VISIBLE_GPU},
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        .remote(kind, options.all_to_all)
        for node in nodes
    ]
    try:
        checks = _Checks(actors, nodes, options)
        topology += checks.topology()
        yield from checks.findings()
    finally:
        for actor in actors:
            ray.kill(actor)


def choose_nodes(
    free: Mapping[str, Mapping[str, float]], kind: str, ranks: int | None
) -> tuple[list[str], float]:
    """Returns each rank's node and the GPUs per rank: a rank for each free GPU or CPU node, and at least two."""
    resource = "GPU" if kind == "cuda" else "CPU"
    room = {node: amounts.get(resource, 0) for node, amounts in free.items()}
    counts = {node: int(amount) if kind == "cuda" else int(amount > 0) for node, amount in room.items()}
    nodes = [
        node for node in sorted(counts, key=lambda node: (-counts[node], node)) for _ in range(counts[node])
    ]
    if not nodes:
        raise SetupError(f"Ray has no free {resource} to check")
    ranks = ranks or max(2, len(nodes))
    per_device = -(-ranks // len(nodes))
    return [node for node in nodes for _ in range(per_device)][
        :ranks
    ], 1000 // per_device / 1000 if kind == "cuda" else 0


class _Checks:
    def __init__(self, actors: Sequence[Any], nodes: Sequence[str], options: DoctorOptions) -> None:
        self._options, self._layout = options, Layout(dp_size=len(actors))
        found = self._wait([actor.device_info.remote() for actor in actors])
        gpus = [(node, info.bus_id) for node, (info, _) in zip(nodes, found, strict=True)]
        order = number_ranks(self._layout, gpus, has_experts=True)
        self._actors = [actors[index] for index in order]
        self._devices, self._capabilities = zip(*(found[index] for index in order), strict=True)
        self._by_node = [
            [rank for rank, index in enumerate(order) if nodes[index] == node]
            for node in dict.fromkeys(nodes)
        ]
        self._on_gpus = self._capabilities[0].vendor != "cpu"

    def topology(self) -> list[dict[str, object]]:
        software = self._wait([actor.software.remote() for actor in self._actors])
        return [
            {
                "address": info.host,
                "bus_id": info.bus_id,
                **node._asdict(),
                "libraries": sorted(node.libraries),
                **own,
            }
            for info, node, own in zip(self._devices, self._capabilities, software, strict=True)
        ]

    def findings(self) -> Iterator[Finding]:
        for ranks in self._by_node:
            yield from judge_node(
                self._host(ranks), self._capabilities[ranks[0]], len(ranks), len(self._by_node)
            )
        for check, findings in (("gpu", self._gpus), ("nixl", self._links), ("all_to_all", self._all_to_all)):
            try:
                yield from findings()
            except SetupError as error:
                yield Finding(cast(Check, check), f"{len(self._actors)} ranks", "failed", str(error))

    def _gpus(self) -> Iterator[Finding]:
        if not self._on_gpus:
            return
        ranks = list(
            {info.device: rank for rank, info in enumerate(self._devices)}.values()
        )  # one on each GPU
        results = dict(
            zip(ranks, self._wait([self._actors[rank].check_gemm.remote() for rank in ranks]), strict=True)
        )
        for node in self._by_node:
            model = self._capabilities[node[0]].device_name
            peers = [
                result for rank, result in results.items() if self._capabilities[rank].device_name == model
            ]
            if own := {self._name(rank): results[rank] for rank in node if rank in results}:
                yield judge_gpus(self._host(node), own, peers)

    def _links(self) -> Iterator[Finding]:
        """Probes NIXL in rings: a rank reads from its neighbour on the node, and from its rail on the node before."""
        offers = self._wait([actor.offer_probe.remote() for actor in self._actors])
        for index, node in enumerate(self._by_node):
            if len(node) > 1:
                pairs = zip([node[-1], *node[:-1]], node, strict=True)
                yield self._probe(f"within {self._host(node)}", list(pairs), offers)
            if (before := self._by_node[index - 1]) is not node:
                rails = range(max(len(before), len(node)))
                across = [(before[rail % len(before)], node[rail % len(node)]) for rail in rails]
                yield self._probe(f"{self._host(before)} to {self._host(node)}", across, offers)

    def _probe(self, where: str, links: Sequence[tuple[int, int]], offers: Sequence[bytes]) -> Finding:
        seconds, probes = self._options.seconds / 2, dict[str, Probe | str]()
        calls = [self._actors[reader].read_probe.remote(offers[source], seconds) for source, reader in links]
        for link, call in zip(links, calls, strict=True):
            name = " to ".join(map(self._name, link))
            try:
                [probes[name]] = self._wait([call])
            except SetupError as error:
                probes[name] = str(error)
        return judge_links(where, probes, self._on_gpus)

    def _all_to_all(self) -> Iterator[Finding]:
        where, fp8 = f"{len(self._actors)} ranks", self._options.fp8_dispatch
        [rendezvous] = self._wait([self._actors[0].open_rendezvous.remote()])
        config = RankConfig(0, self._layout, self._devices, rendezvous, threads=1, sharers=1)
        results = self._wait(
            [
                actor.check_all_to_all.remote(config._replace(rank=rank), fp8)
                for rank, actor in enumerate(self._actors)
            ]
        )
        yield judge_all_to_all(where, results)
        times = self._wait([actor.time_all_to_all.remote() for actor in self._actors])
        yield describe_times(where, results[0].backend, times, len(self._by_node))

    def _host(self, ranks: Sequence[int]) -> str:
        return str(self._devices[ranks[0]].host)

    def _name(self, rank: int) -> str:
        return f"rank {rank}" + (f" ({bus_id})" if (bus_id := self._devices[rank].bus_id) else "")

    def _wait(self, calls: list[Any]) -> list[Any]:
        """Returns the calls' results. Raises at the first error, since the other ranks may block forever."""
        deadline, pending = time.monotonic() + self._options.seconds, calls
        try:
            while pending:
                done, pending = ray.wait(pending, timeout=max(0, deadline - time.monotonic()))
                if not done:
                    raise SetupError(
                        f"{len(pending)} rank(s) did not respond within {self._options.seconds:g} s"
                    )
                ray.get(done)
            return ray.get(calls)
        except RayError as error:
            raise SetupError(describe_actor_error(error)) from None
