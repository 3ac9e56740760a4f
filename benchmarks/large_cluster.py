"""The CPU time that the router's and the controller's decisions take, as a simulated cluster grows.

python -m benchmarks.large_cluster TRACE

gRPC, Ray and streaming are left out, so each figure is a lower bound. A GPU gets half a request a second.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.autoscaling_day import published
from crossfeed.cluster.autoscaler import Autoscaler
from crossfeed.cluster.controller.groups.group import Group, GroupRecord, RankRecord
from crossfeed.cluster.controller.groups.link_probe import LINKS_PER_GROUP, LinkProber
from crossfeed.cluster.controller.state import reconcile
from crossfeed.cluster.controller.state.desired_state import DesiredState
from crossfeed.cluster.controller.state.release import Release
from crossfeed.cluster.controller.view import build_view, describe_links
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engines import resolve_spec
from crossfeed.cluster.planning.gpus import find_gpu
from crossfeed.cluster.router.policy.router_core import RouterCore
from crossfeed.cluster.simulator.cost_model.estimated import Estimated
from crossfeed.cluster.simulator.simulation import Simulation
from crossfeed.cluster.traces.files import read_trace
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.protocol.roles import GroupState, Role
from crossfeed.proto.admin_pb2 import GetStatusResponse
from crossfeed.workers.worker import EngineInfo

SECONDS = 8
CLUSTERS = [(16, 8), (128, 8), (1000, 8), (1000, 1)]  # GPUs, and ranks in a group
spent: Counter[str] = Counter()


def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def run(*arguments: Any) -> Any:
        start = time.thread_time()
        try:
            return function(*arguments)
        finally:
            spent[part] += time.thread_time() - start

    return run


def simulate(deployment: Deployment, trace: Trace) -> float:
    parts = {
        "router": (RouterCore, "add_request", "on_update", "tick", "take_traffic"),
        "autoscaler": (Autoscaler, "observe_traffic", "observe_heartbeat", "advise"),
    }
    hardware = Estimated(deployment, find_gpu("h200"))
    router, autoscaler = (
        patch.multiple(owner, **{name: timed(part, getattr(owner, name)) for name in names})
        for part, (owner, *names) in parts.items()
    )
    with router, autoscaler:
        return Simulation(deployment, trace, hardware).run().seconds


def controller_round(deployment: Deployment) -> int:
    """Reconciles, and builds a view in which all the links that will be timed have been. Returns the view's size."""
    release = Release(
        deployment=deployment,
        facts=resolve_spec(deployment).facts,
        revision="0",
        kind="cuda",
        devices_per_rank=1,
    )
    intent, links, groups = DesiredState.first(release), LinkProber(), []
    names = {role: [f"{role}-{n}" for n in range(intent.groups[role])] for role in Role}
    for role in Role:
        ranks = [RankRecord(node="node", address="127.0.0.1:50000")] * release.deployment.section(role).ranks
        shared = {"release": release, "ranks": ranks, "started": EngineInfo(4096, 32, 256, {})}
        records = (
            GroupRecord(name=n, built_for=role, role=role, state=GroupState.READY, **shared)
            for n in names[role]
        )
        groups += [Group(record, "cluster") for record in records]
    links.speeds = {
        (source, target): 4e10
        for source in names[Role.PREFILL]
        for target in names[Role.DECODE][:LINKS_PER_GROUP]
    }

    def decide() -> int:
        members = [
            reconcile.ObservedGroup(g.name, g.record.role, reconcile.GroupPhase.READY, release.model_id)
            for g in groups
        ]
        reconcile.reconcile(members, reconcile.Goal(intent.groups, release.model_id))
        status = GetStatusResponse()
        describe_links(links, {group.name for group in groups}, 1e9, status)
        return len(build_view(intent, [], groups, status).SerializeToString())

    return int(timed("round", decide)())


def main() -> None:
    source = read_trace(Path(sys.argv[1]))
    print(
        "| GPUs | Groups | Router, ms a request | Autoscaler, ms a second | Reconcile and view, ms | View, kB |"
    )
    print("|---|---|---|---|---|---|")
    for gpus, ranks in CLUSTERS:
        prefill, count = max(gpus // ranks // 4, 1), SECONDS * gpus // 2
        requests = [r._replace(time=n * SECONDS / count) for n, r in enumerate(source.requests[:count])]
        settings = [
            f"prefill={{groups: {prefill}, ranks: {ranks}}}",
            f"decode={{groups: {gpus // ranks - prefill}, ranks: {ranks}}}",
            f"autoscaling={{policy: slo, max_gpus: {gpus}, targets: {{ttft_p95: 2s, itl_p95: 50ms}}}}",
        ]
        spent.clear()
        with tempfile.TemporaryDirectory() as folder:
            deployment = published("deepseek-v2-lite", Path(folder), settings)
            seconds = simulate(deployment, source._replace(requests=requests))
            size = controller_round(deployment)
        figures = [spent["router"] / len(requests), spent["autoscaler"] / seconds, spent["round"]]
        cells = " | ".join(f"{1000 * figure:.1f}" for figure in figures)
        print(f"| {gpus:,} | {gpus // ranks:,} | {cells} | {size / 1000:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
