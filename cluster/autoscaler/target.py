"""The `target` policy: as many replicas as hold a gauge at its target, as Kubernetes' HPA does."""

from collections.abc import Iterable

from crossfeed.cluster.autoscaler.gauges import Occupancy
from crossfeed.cluster.autoscaler.members import Need
from crossfeed.cluster.deployment.autoscaling import Hold
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import Role

_DEFAULT_PREFILL_CONCURRENCY = 2.0
_DEFAULT_DECODE_USE = 0.7
_MAX_INHERITED = 0.9


def target_need(
    role: Role,
    hold: Hold,
    seen: Occupancy,
    held: int,
    replicas: int,
    layout: Layout,
    layouts: Iterable[Layout],
) -> Need:
    """`replicas` are the role's ready ones, and `held` the requests that wait for it in the routers."""
    waiting = seen.waiting + held
    gauges = [
        ("queue depth", waiting, hold.queue_depth),
        ("KV use", seen.full_pools, hold.kv_use),
        ("concurrency", seen.running + waiting, hold.concurrency),
    ]
    if hold == Hold() and role is Role.PREFILL:
        gauges = [("concurrency", seen.running + waiting, _DEFAULT_PREFILL_CONCURRENCY)]
    elif hold == Hold():
        gauges = [
            ("KV use", seen.full_pools, _DEFAULT_DECODE_USE),
            ("share of max_running", seen.full_batches, _DEFAULT_DECODE_USE),
        ]
    needed, reason = max(
        (total / target, f"{name} is {total / max(replicas, 1):.2f} a replica, and the target {target:g}")
        for name, total, target in gauges
        if target
    )
    # A queue is empty until its replicas are full, so it cannot tell whether fewer would cope.
    in_use = seen.prefilling if role is Role.PREFILL else max(seen.full_pools, seen.full_batches)
    if needed < (inherited := min(in_use / _MAX_INHERITED, replicas)):
        needed, reason = inherited, f"{reason}, but fewer replicas would be full"
    return Need(needed / layout.dp_size, reason, {other: other.dp_size / layout.dp_size for other in layouts})
