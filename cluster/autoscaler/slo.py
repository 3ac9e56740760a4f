"""The `slo` policy: replays recent arrivals against the fitted step costs, to find the size that meets the SLOs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from crossfeed.cluster.autoscaler.costs import Floats, StepModel
from crossfeed.cluster.autoscaler.demand import Demand
from crossfeed.cluster.autoscaler.gauges import Occupancy
from crossfeed.cluster.autoscaler.members import ReplicaSize, RoleNeed
from crossfeed.cluster.deployment.autoscaling import SloTargets
from crossfeed.core.errors import format_seconds
from crossfeed.core.layout import Layout

ALLOWED_MISSES = 0.05  # the targets are 95th percentiles
_PLANNED_MISSES, _MIN_PLANNED_MISSES = 0.03, 0.01  # for each role
_MAX_BUSY = 0.95  # utilisation
_NEAR_BEST = 1.25  # a target that cannot be met is replaced by this factor of an idle replica's latency
_HARMLESS_STALL = 0.25  # of the time that the ITL target gives an output
_MIN_WINDOW_PROMPTS = 100  # for a mean that says more about drift than about single prompts
_QUANTILES = 64  # that stand for all the prompts
_MAX_LOCKSTEP_FACTOR = 4  # over the groups that independent replicas would need


class ReplicaModel(NamedTuple):
    """The cost model and limits of one layout's replicas."""

    costs: StepModel
    size: ReplicaSize
    largest_batch: int  # that the costs were fitted to
    steps_together: bool = False  # a group's replicas share experts, and so wait for each other


class SloInputs(NamedTuple):
    demand: Demand  # as forecast
    growth: float  # of the forecast rate over the present rate
    targets: SloTargets
    start_seconds: float
    window: float
    spill_tokens: float  # the backlog of a prefill replica at which routers have decode prefill locally


def prefill_need(
    inputs: SloInputs, gauges: Occupancy, layout: Layout, models: Mapping[Layout, ReplicaModel]
) -> RoleNeed:
    demand, model, target = inputs.demand, models[layout], inputs.targets.ttft_p95
    speeds = {
        other: other.dp_size / prompt_seconds(demand, known)[0].mean() for other, known in models.items()
    }
    work, alone = prompt_seconds(demand, model)
    uncached = demand.prompt_tokens.sum() * (1 - demand.cache_hit_rate)
    # Prompts that spill to decode stall its batches. If ITL cannot take that, the backlog must stay below the limit.
    max_wait = (
        inputs.spill_tokens * work.sum() / max(uncached, 1) if _stalls_matter(inputs, alone) else math.inf
    )
    steady, margin = _without_drift(demand, work, inputs.window)
    replicas = _replicas_for_queue(demand, steady, alone, target, max_wait) + margin
    if target and model.steps_together and layout.dp_size > 1:
        replicas = layout.dp_size * _groups_in_lockstep(
            demand, model, alone, target, replicas / layout.dp_size
        )
    queued = (gauges.waiting_tokens + demand.held_tokens) * work.sum() / max(uncached, 1)
    overdue = max(queued - replicas * (target or 0), 0)
    catching_up = overdue / max(inputs.start_seconds, target or 0)
    # A queue shows no misses until it overflows, so the correction factor must not remove this headroom.
    min_groups = (work.sum() / demand.seconds / _MAX_BUSY + catching_up) / layout.dp_size

    reason = f"{uncached / demand.seconds:,.0f} uncached prompt tokens a second{_rising(inputs.growth)}"
    if overdue:
        reason += f", and {format_seconds(queued)} of work waiting"
    misses, warnings = _unavoidable_misses(alone, target)
    capacity = {other: speed / speeds[layout] for other, speed in speeds.items()}
    groups = (replicas + catching_up) / layout.dp_size
    return RoleNeed(groups, reason, capacity, warnings, min_groups, misses, inputs.growth)


def within_budget(need: RoleNeed, allowed_misses: float) -> RoleNeed:
    """Lowers prefill's utilisation if it may miss less than was planned: its queue then must not overflow at all."""
    idle = (1 - _MAX_BUSY) * _PLANNED_MISSES / min(max(allowed_misses, _MIN_PLANNED_MISSES), _PLANNED_MISSES)
    min_groups = need.min_groups * _MAX_BUSY / (1 - idle)
    return need._replace(groups=max(need.groups, min_groups), min_groups=min_groups)


def decode_need(
    inputs: SloInputs,
    gauges: Occupancy,
    local_fraction: float,
    layout: Layout,
    models: Mapping[Layout, ReplicaModel],
) -> RoleNeed:
    """Returns decode's need. `local_fraction` is the fraction of prompt tokens that decode prefills locally."""
    demand, target = inputs.demand, inputs.targets.itl_p95
    outputs = demand.output_tokens if len(demand.output_tokens) else np.ones(1)
    # A long output stays in the batch for longer, so it weighs more in the batch's mean context.
    context = demand.prompt_tokens.mean() + (outputs**2).sum() / max(2 * outputs.sum(), 1)

    def replicas_of(model: ReplicaModel) -> tuple[float, float]:
        """Returns the replicas that meet the SLOs at peak load, and the replicas that sustain the mean load."""
        batches, steps = _decode_steps(model, context)
        limit = max(target or math.inf, _NEAR_BEST * steps[0])
        batches, steps = batches[steps < limit], steps[steps < limit]
        lifetime = max(outputs.mean() * steps[-1], 1.0)
        work, alone = prompt_seconds(demand, model)
        chunks = _chunks(demand, model)
        own = work + model.costs.per_prompt_step * (-chunks % 1)  # for the last, partial chunk
        decode_time = outputs.mean() * steps / batches  # a request's replica time, at each batch size
        sustained = (own.sum() * local_fraction + len(own) * decode_time.min()) / demand.seconds

        # For each batch size: enough replicas for the tokens, and enough that local prefills keep ITL in bounds.
        # A chunk runs in a mixed batch, whose fixed cost is already in `steps`.
        shared = np.array([model.costs.fixed_seconds(batch) for batch in batches.tolist()]) * chunks.sum()
        prompts = _peak_rate(demand, own, lifetime) * local_fraction * (1 - shared / own.sum())
        decodes = _peak_rate(demand, np.ones_like(own), lifetime) * decode_time
        in_time = np.maximum(prompts + decodes, prompts / (1 - steps / limit)).min() / _MAX_BUSY
        if local_fraction > 0.5:
            for_ttft = _replicas_for_queue(demand, own, alone, inputs.targets.ttft_p95)
            in_time = max(in_time, for_ttft * local_fraction)

        # Outputs that outlast the window are not among its lengths, but they are in the batches.
        running = gauges.running / batches[-1]
        waiting = (gauges.waiting + demand.held) / batches[-1] * min(lifetime / inputs.start_seconds, 1)
        return float(max(in_time, running) + waiting), float(max(sustained, running) + waiting)

    replicas = {other: replicas_of(model) for other, model in models.items()}
    groups = {other: needed / other.dp_size for other, (needed, _) in replicas.items()}
    reason = (
        f"{len(demand.arrivals) / demand.seconds:,.2f} requests a second{_rising(inputs.growth)}, "
        f"with outputs of {outputs.mean():,.0f} tokens, {gauges.running:,.0f} running "
        f"and {gauges.waiting + demand.held:,.0f} waiting"
    )
    ttft_target = inputs.targets.ttft_p95 if local_fraction > 0.5 else None
    misses, warnings = _unavoidable_misses(prompt_seconds(demand, models[layout])[1], ttft_target)
    if target and (best := models[layout].costs.seconds(0, 0, 1, context)) > target:
        misses, warnings = 1.0, (*warnings, _unreachable("itl_p95", target, best))
    capacity = {other: groups[layout] / needed for other, needed in groups.items()}
    min_groups = replicas[layout][1] / layout.dp_size
    return RoleNeed(groups[layout], reason, capacity, warnings, min_groups, misses, inputs.growth)


def prompt_seconds(demand: Demand, model: ReplicaModel) -> tuple[Floats, Floats]:
    """Returns each prompt's prefill time, amortised on a busy replica and alone on an idle one."""
    tokens, steps = _uncached_tokens(demand), _chunks(demand, model)
    own = model.costs.prompt_work(tokens, tokens * (demand.prompt_tokens - tokens / 2))
    overhead = max(model.costs.prompt_overhead, 1e-6)  # a fit to decoding alone may have none
    return own + steps * overhead, own + np.ceil(steps) * overhead


def _uncached_tokens(demand: Demand) -> Floats:
    return np.maximum(demand.prompt_tokens * (1 - demand.cache_hit_rate), 1)


def _chunks(demand: Demand, model: ReplicaModel) -> Floats:
    """Returns how many full prefill steps each prompt amounts to."""
    return np.maximum(_uncached_tokens(demand) / model.size.max_step_tokens, 1 / model.size.max_running)


def _without_drift(demand: Demand, work: Floats, window: float) -> tuple[Floats, float]:
    """Scales each window's prompts to the same mean work. Also returns that mean's standard error, in replicas.

    A replay would size for the one heaviest window for as long as it is remembered. The standard error gives the
    same margin on average, without that noise. Bursts of arrivals stay in the replay.
    """
    windows = max(min(int(demand.seconds / window), len(work) // _MIN_WINDOW_PROMPTS), 1)
    indices = np.minimum((demand.arrivals * windows / demand.seconds).astype(int), windows - 1)
    means = np.bincount(indices, work)[indices] / np.bincount(indices)[indices]
    std_error = float(work.std()) * math.sqrt((windows - 1) * len(work)) / demand.seconds
    return work * work.mean() / means, std_error


def _replicas_for_queue(
    demand: Demand, work: Floats, alone: Floats, target: float | None, max_wait: float = math.inf
) -> float:
    """Returns the fewest replicas with which the prompts would have started in time, by bisection."""
    slack = np.maximum(target - alone, (_NEAR_BEST - 1) * alone) if target else 10 * alone
    slack = np.minimum(slack, np.maximum(max_wait, (_NEAR_BEST - 1) * alone))
    arrived = work.cumsum() - work
    in_progress = (work**2).sum() / (2 * work.sum())  # what a busy replica has left, on average

    def suffices(replicas: float) -> bool:
        surplus = arrived - replicas * demand.arrivals
        backlog = surplus - np.minimum.accumulate(surplus)
        late = backlog - max(replicas - 1, 0) * in_progress > replicas * slack
        return bool(late.mean() <= _PLANNED_MISSES)

    low = high = float(work.sum() / demand.seconds / _MAX_BUSY)
    while not suffices(high):
        low, high = high, 2 * high
    while high - low > 0.02 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def _stalls_matter(inputs: SloInputs, alone: Floats) -> bool:
    """Whether a long prompt on decode would take much of the time that the ITL target gives a typical output."""
    outputs, target = inputs.demand.output_tokens, inputs.targets.itl_p95
    if not target:
        return False
    allowed = _HARMLESS_STALL * target * float(np.median(outputs)) if len(outputs) else 0.0
    return float(np.quantile(alone, 1 - ALLOWED_MISSES)) > allowed


def _groups_in_lockstep(
    demand: Demand, model: ReplicaModel, alone: Floats, target: float, least: float
) -> float:
    """Returns the fewest groups, from `least` on, that serve in time the prompts that an idle replica could.

    Even on an idle replica, a prompt waits for its group's step, and then for the longest chunk of each of its own.
    """
    steps = np.ceil(_chunks(demand, model))
    chunks = np.repeat(alone / steps, steps.astype(int))  # the seconds of each
    rate, edges = len(chunks) / demand.seconds, np.linspace(0, 1, _QUANTILES + 1)
    middles = (edges[:-1] + edges[1:]) / 2
    chunks = np.quantile(chunks, middles, method="nearest")
    sample = alone.argsort()[(middles * len(alone)).astype(int)]
    alone, steps = alone[sample], steps[sample]
    limit = np.maximum(target, _NEAR_BEST * alone)

    def suffices(groups: float) -> bool:
        count = 1.0  # the chunks in a step that has any. Longer steps gather more, up to a fixed point
        for _ in range(6):
            weighted = (
                np.diff(edges**count) * chunks
            )  # each chunk's seconds, times its chance of being the longest
            due = rate / groups * (mean := float(weighted.sum()))
            count = due / -math.expm1(-due)
        slack = limit - np.maximum(alone, steps * mean)
        # An arrival meets a step in proportion to its length, and at any point of it.
        late = min(due / count, 1) * np.clip(1 - slack[:, None] / chunks, 0, 1) @ weighted / mean
        return bool((late * (alone <= target)).mean() <= _PLANNED_MISSES)

    low, high = least, _MAX_LOCKSTEP_FACTOR * max(least, 1)
    if suffices(low):
        return low
    while high - low > 0.02 * high:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def _decode_steps(model: ReplicaModel, context: float) -> tuple[Floats, Floats]:
    """Returns batch sizes that fit a replica, and their step times. The fit is not extrapolated far."""
    size = model.size
    largest = max(min(size.max_running, size.pool_tokens / context, 2 * model.largest_batch + 2), 1)
    batches = np.geomspace(1, largest, 48)
    steps = [model.costs.seconds(0, 0, batch, batch * context) for batch in batches.tolist()]
    return batches, np.array(steps)


def _peak_rate(demand: Demand, amounts: Floats, span: float) -> float:
    """Returns the 95th percentile, over arrivals, of the rate in the preceding `span` seconds."""
    if span >= demand.seconds:
        return float(amounts.sum()) / demand.seconds
    totals = amounts.cumsum()
    first = np.searchsorted(demand.arrivals, demand.arrivals - span)
    return float(np.quantile(totals - (totals - amounts)[first], 1 - ALLOWED_MISSES)) / span


def _rising(growth: float) -> str:
    return f" (one startup ahead, rising by {growth - 1:.0%})" if growth >= 1.01 else ""


def _unavoidable_misses(alone: Floats, target: float | None) -> tuple[float, tuple[str, ...]]:
    """Returns the fraction of prompts that miss the TTFT target on an idle replica, and a warning if it is large."""
    if not target:
        return 0.0, ()
    if (fraction := float((alone > target).mean())) <= ALLOWED_MISSES:
        return fraction, ()
    best = float(np.quantile(alone, 1 - ALLOWED_MISSES, method="higher"))
    return fraction, (_unreachable("ttft_p95", target, best),)


def _unreachable(name: str, target: float, best: float) -> str:
    return (
        f"no size can meet {name} of {format_seconds(target)}: an idle replica takes {format_seconds(best)}, "
        "so the aim is to stay near that, and to serve the other requests in time"
    )
