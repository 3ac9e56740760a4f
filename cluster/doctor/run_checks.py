"""Starts a DiagnosticWorker on each free device, and runs the checks. Import it only once Ray is joined."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray._private import state
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from crossfeed.cluster.doctor.findings import Finding, judge_all_to_all, judge_link, judge_node
from crossfeed.cluster.ray_utils import describe_actor_error
from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import AllToAllBackend
from crossfeed.models.platform import built_for_gpu
from crossfeed.workers.diagnostic_worker import DiagnosticWorker
from crossfeed.workers.worker import RankConfig


class DoctorOptions(NamedTuple):
    device: str
    all_to_all: AllToAllBackend
    fp8_dispatch: bool
    ranks: int | None
    seconds: float  # for each check


def examine(options: DoctorOptions) -> Iterator[Finding]:
    free = state.available_resources_per_node()  # type: ignore[no-untyped-call]
    has_gpus = built_for_gpu() and "GPU" in ray.cluster_resources()
    kind = options.device if options.device != "auto" else "cuda" if has_gpus else "cpu"
    nodes, gpus_per_rank = choose_nodes(free, kind, options.ranks)
    actors: list[Any] = [
        ray.remote(DiagnosticWorker)
        .options(
            num_cpus=0,
            num_gpus=gpus_per_rank,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        .remote(kind, options.all_to_all)
        for node in nodes
    ]
    try:
        yield from _Checks(actors, nodes, options).findings()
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
        self._actors, self._nodes, self._options = actors, nodes, options
        self._first_ranks = [nodes.index(node) for node in dict.fromkeys(nodes)]  # a rank of each node

    def findings(self) -> Iterator[Finding]:
        self._devices, self._capabilities = zip(
            *self._wait([actor.device_info.remote() for actor in self._actors]), strict=True
        )
        for rank in self._first_ranks:
            ranks_there = self._nodes.count(self._nodes[rank])
            yield from judge_node(
                self._devices[rank].host, self._capabilities[rank], ranks_there, len(self._first_ranks)
            )
        yield from self._links()
        yield self._all_to_all()

    def _links(self) -> Iterator[Finding]:
        """Probes NIXL in a ring: each node reads from the one before. On one node, two ranks read from each other."""
        ring = self._first_ranks if len(self._first_ranks) > 1 else [0, 1]
        try:
            offers = self._wait([self._actors[rank].offer_probe.remote() for rank in ring])
        except SetupError as error:
            yield Finding("nixl", "every node", "failed", str(error))
            return
        for index, reader in enumerate(ring):
            where = " to ".join(self._devices[rank].host for rank in (ring[index - 1], reader))
            try:
                [probe] = self._wait(
                    [self._actors[reader].read_probe.remote(offers[index - 1], self._options.seconds / 2)]
                )
            except SetupError as error:
                yield Finding("nixl", where, "failed", str(error))
            else:
                yield judge_link(where, probe, on_gpus=self._capabilities[reader].vendor != "cpu")

    def _all_to_all(self) -> Finding:
        layout, where = Layout(dp_size=len(self._actors)), f"{len(self._actors)} ranks"
        try:
            [rendezvous] = self._wait([self._actors[0].open_rendezvous.remote()])
            configs = [
                RankConfig(rank, layout, self._devices, rendezvous, threads=1, sharers=1)
                for rank in range(layout.ranks)
            ]
            calls = [
                actor.check_all_to_all.remote(config, self._options.fp8_dispatch)
                for actor, config in zip(self._actors, configs, strict=True)
            ]
            return judge_all_to_all(where, self._wait(calls))
        except SetupError as error:
            return Finding("all_to_all", where, "failed", str(error))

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
