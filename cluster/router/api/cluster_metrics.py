"""What `/metrics` shows: each deployment's metrics, with those that follow from its status."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from crossfeed.cluster.router.frontend.deployments import Deployments, RoutedDeployment
from crossfeed.cluster.router.metrics import REGISTRY
from crossfeed.proto.admin_pb2 import AutoscalingStatus, ControllerStatus, GetStatusResponse

# A series that exists at 0 can be compared and alerted on. One that is absent cannot.
_ROLES = ("prefill", "decode")
_STATES = ("starting", "ready", "draining", "failed")
_ACTIONS = ("grow", "shrink", "switch")
_ROUTER_WIDE = ("crossfeed_requests", "crossfeed_rejected_requests", "crossfeed_tenant_")


class RouterCollector(Collector):
    """With several deployments, it adds the label `model` to each one's series."""

    def __init__(self, deployments: Deployments) -> None:
        self._deployments = deployments
        self._process = ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        yield from self._process.collect()
        if len(self._deployments) == 1:
            yield from _collect(*self._deployments)
            return
        merged = {
            family.name: family for family in REGISTRY.collect() if family.name.startswith(_ROUTER_WIDE)
        }
        for name, deployment in self._deployments.by_name().items():
            for family in _collect(deployment):
                samples = [each._replace(labels={"model": name, **each.labels}) for each in family.samples]
                family.samples = []
                merged.setdefault(family.name, family).samples += samples
        yield from merged.values()


def _collect(deployment: RoutedDeployment) -> Iterator[Metric]:
    yield from deployment.metrics.registry.collect()
    status = deployment.backend.status()
    yield _flag("ready", "Whether this router would serve a request now", status.ready)
    yield from _controller(status.controller)
    yield from _groups(status)
    yield from _ranks(status)
    yield from _autoscaling(status.autoscaling)


def _controller(controller: ControllerStatus) -> Iterator[Metric]:
    yield _flag("controller_connected", "Whether this router hears from the controller", controller.connected)
    yield _flag("controller_settled", "Whether the groups are as the newest change asks", controller.settled)
    yield _flag("change_reverted", "Whether the newest change was undone", bool(controller.reverted))
    yield _gauge("wanted_groups", "Groups that the controller aims for", ["role"], _by_role(controller))
    yield CounterMetricFamily(
        "crossfeed_group_failures_total", "Groups that failed", controller.failed_groups
    )


def _groups(status: GetStatusResponse) -> Iterator[Metric]:
    counts: Counter[tuple[str, ...]] = Counter({(role, state): 0 for role in _ROLES for state in _STATES})
    counts.update((group.role, group.state) for group in status.groups)
    yield _gauge("groups", "Groups", ["role", "state"], counts)
    yield _gauge(
        "expert_imbalance",
        "Recent expert work of a group's busiest rank, over the mean",
        ["group"],
        {(group.name,): group.expert_imbalance for group in status.groups if group.expert_imbalance},
    )
    yield _gauge(
        "kv_link_bytes_per_second",
        "The speed of the checked transfer between two groups",
        ["source", "destination"],
        {(link.source, link.destination): link.bytes_per_second for link in status.links},
    )
    yield _gauge(
        "kv_link_slow",
        "Whether that speed is below failures.slow_link",
        ["source", "destination"],
        {(link.source, link.destination): link.slow for link in status.links},
    )


def _ranks(status: GetStatusResponse) -> Iterator[Metric]:
    labels = ["group", "rank"]
    ranks = {
        (group.name, str(index)): rank for group in status.groups for index, rank in enumerate(group.ranks)
    }
    timed = {key: rank for key, rank in ranks.items() if rank.step_seconds}
    for field, meaning in (
        ("step_seconds", "A rank's recent mean step time"),
        ("peer_wait_seconds", "The part of a step for which it was blocked on its peers"),
    ):
        yield _gauge(
            f"rank_{field}", meaning, labels, {key: getattr(rank, field) for key, rank in timed.items()}
        )
    slowdowns: dict[tuple[str, ...], float] = {
        key: rank.slowdown for key, rank in ranks.items() if rank.slowdown
    }
    named = {group for group, _ in slowdowns}
    slowdowns |= {(g.name, "all"): 0 if g.name in named else g.slowdown for g in status.groups}
    yield _gauge("straggler_slowdown", "How many times slower than its load explains", labels, slowdowns)


def _autoscaling(scaling: AutoscalingStatus) -> Iterator[Metric]:
    wishes = _by_role(scaling) if scaling.policy else {}
    yield _gauge("autoscaling_wanted_groups", "Groups that the policy wants", ["role"], wishes)
    decisions = CounterMetricFamily("crossfeed_autoscaling_decisions_total", "Decisions", labels=["action"])
    if scaling.policy:
        for action, count in (dict.fromkeys(_ACTIONS, 0) | dict(scaling.decision_counts)).items():
            decisions.add_metric([action], count)
    yield decisions


def _by_role(wish: ControllerStatus | AutoscalingStatus) -> dict[tuple[str, ...], float]:
    return {("prefill",): wish.prefill_groups, ("decode",): wish.decode_groups}


def _flag(name: str, meaning: str, value: bool) -> Metric:
    return _gauge(name, meaning, [], {(): value})


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(f"crossfeed_{name}", meaning, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family
