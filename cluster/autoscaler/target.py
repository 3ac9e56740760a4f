"""The `target` policy: enough replicas to hold a gauge at its target, as Kubernetes' HPA does."""

from collections.abc import Iterable

from crossfeed.cluster.autoscaler.gauges import Occupancy
from crossfeed.cluster.autoscaler.members import RoleNeed
from crossfeed.cluster.deployment.autoscaling import Setpoints
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import Role

_DEFAULT_PREFILL_CONCURRENCY = 2.0
_DEFAULT_DECODE_USE = 0.7
_MAX_UTILISATION = 0.9  # the utilisation above which a role does not shrink


def target_need(
    role: Role,
    hold: Setpoints,
    occupancy: Occupancy,
    held: int,
    replicas: int,
    layout: Layout,
    layouts: Iterable[Layout],
) -> RoleNeed:
    """Returns a role's need. `replicas` counts its ready replicas, and `held` the requests queued in the routers."""
    waiting = occupancy.waiting + held
    gauges = [
        ("queue depth", waiting, hold.queue_depth),
        ("KV use", occupancy.kv_use, hold.kv_use),
        ("concurrency", occupancy.running + waiting, hold.concurrency),
    ]
    if hold == Setpoints() and role is Role.PREFILL:
        gauges = [("concurrency", occupancy.running + waiting, _DEFAULT_PREFILL_CONCURRENCY)]
    elif hold == Setpoints():
        gauges = [
            ("KV use", occupancy.kv_use, _DEFAULT_DECODE_USE),
            ("share of max_running", occupancy.full_batches, _DEFAULT_DECODE_USE),
        ]
    needed, reason = max(
        (total / target, f"{name} is {total / max(replicas, 1):.2f} a replica, and the target {target:g}")
        for name, total, target in gauges
        if target
    )
    # A queue is empty until its replicas are full, so it cannot tell whether fewer would cope.
    in_use = occupancy.prefilling if role is Role.PREFILL else max(occupancy.kv_use, occupancy.full_batches)
    if needed < (min_replicas := min(in_use / _MAX_UTILISATION, replicas)):
        needed, reason = min_replicas, f"{reason}, but fewer replicas would be full"
    return RoleNeed(
        needed / layout.dp_size, reason, {other: other.dp_size / layout.dp_size for other in layouts}
    )
