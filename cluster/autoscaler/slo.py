"""The `slo` policy: replays the window's arrivals against the fitted step costs, to find the size that copes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from crossfeed.cluster.autoscaler.costs import Floats, StepModel
from crossfeed.cluster.autoscaler.demand import Demand
from crossfeed.cluster.autoscaler.gauges import Occupancy
from crossfeed.cluster.autoscaler.members import Need, ReplicaSize
from crossfeed.cluster.deployment.autoscaling import Targets
from crossfeed.core.layout import Layout
from crossfeed.core.units import format_seconds

ALLOWED_MISSES = 0.05  # the targets are 95th percentiles
_PLANNED_MISSES = 0.03  # for each role
_MOST_BUSY = 0.95
_NEAR_BEST = 1.25  # a target that cannot be met is replaced by this much of the best that can be had
_MOST_GROWTH = 1.5  # that a trend may foretell
_TREND_BINS = 10


class Machine(NamedTuple):
    """What is known of one layout's replicas."""

    costs: StepModel
    size: ReplicaSize
    largest_batch: int  # that the costs were fitted to


class Outlook(NamedTuple):
    demand: Demand
    targets: Targets
    start_seconds: float
    spill_tokens: float  # the queue of a prefill replica at which routers give its prompts to decode


def prefill_need(
    outlook: Outlook, seen: Occupancy, layout: Layout, machines: Mapping[Layout, Machine]
) -> Need:
    demand, machine, target = outlook.demand, machines[layout], outlook.targets.ttft_p95
    speeds = {
        other: other.replicas / _prompt_seconds(demand, known)[0].mean() for other, known in machines.items()
    }
    work, alone = _prompt_seconds(demand, machine)
    growth = _growth(outlook, work)
    uncached = demand.prompt_tokens.sum() * (1 - demand.hit_share)
    # Prompts that spill stall the answers on decode, so the queue must stay short of that too.
    longest_wait = outlook.spill_tokens * work.sum() / max(uncached, 1)
    replicas = _replicas_for_queue(demand, work * growth, alone, target, longest_wait)
    queued = (seen.waiting_tokens + demand.held_tokens) * work.sum() / max(uncached, 1)
    overdue = max(queued - replicas * (target or 0), 0)
    catching_up = overdue / max(outlook.start_seconds, target or 0)
    floor = work.sum() * growth / demand.seconds / _MOST_BUSY + catching_up

    reason = f"{uncached / demand.seconds:,.0f} uncached prompt tokens a second{_rising(growth)}"
    if overdue:
        reason += f", and {format_seconds(queued)} of work waiting"
    warnings = []
    if target and (best := float(np.quantile(alone, 1 - ALLOWED_MISSES))) > target:
        warnings.append(_unreachable("ttft_p95", target, best))
    worth = {other: speed / speeds[layout] for other, speed in speeds.items()}
    return Need(
        (replicas + catching_up) / layout.replicas, reason, worth, tuple(warnings), floor / layout.replicas
    )


def decode_need(
    outlook: Outlook, seen: Occupancy, local_share: float, layout: Layout, machines: Mapping[Layout, Machine]
) -> Need:
    """`local_share` is the share of the prompt tokens that decode groups compute themselves."""
    demand, target = outlook.demand, outlook.targets.itl_p95
    outputs = demand.output_tokens if len(demand.output_tokens) else np.ones(1)
    # A long answer stays in the batch for longer, so it weighs more in the batch's mean context.
    context = demand.prompt_tokens.mean() + (outputs**2).sum() / max(2 * outputs.sum(), 1)
    growth = _growth(outlook, np.ones_like(demand.arrivals))

    def replicas_of(machine: Machine, at_peak: bool = True) -> float:
        batches, steps = _decode_steps(machine, context)
        limit = max(target or math.inf, _NEAR_BEST * steps[0])
        batches, steps = batches[steps < limit], steps[steps < limit]
        life = max(outputs.mean() * steps[-1], 1.0)
        span = life if at_peak else demand.seconds
        tokens = _peak_rate(demand, np.ones_like(demand.arrivals), span) * outputs.mean() * growth
        work, alone = _prompt_seconds(demand, machine)
        own = work + machine.costs.per_prompt_step
        prompts = _peak_rate(demand, own, span) * local_share * growth
        # For each size of batch: replicas enough for the tokens, and enough that prompts leave steps their time.
        needed = np.maximum(prompts + tokens * steps / batches, prompts / (1 - steps / limit))
        # Answers that outlast the window are not among its lengths, but they are in the batches.
        replicas = max(needed.min() / _MOST_BUSY, seen.running / batches[-1])
        if local_share > 0.5 and at_peak:
            first_tokens = _replicas_for_queue(demand, own * growth, alone, outlook.targets.ttft_p95)
            replicas = max(replicas, first_tokens * local_share)
        waiting = seen.waiting + demand.held
        return float(replicas + waiting / batches[-1] * min(life / outlook.start_seconds, 1))

    groups = {other: replicas_of(machine) / other.replicas for other, machine in machines.items()}
    reason = (
        f"{len(demand.arrivals) / demand.seconds:,.2f} requests a second{_rising(growth)}, "
        f"with answers of {outputs.mean():,.0f} tokens, {seen.running:,.0f} running "
        f"and {seen.waiting + demand.held:,.0f} waiting"
    )
    warnings = []
    if target and (best := machines[layout].costs.seconds(0, 0, 1, context)) > target:
        warnings.append(_unreachable("itl_p95", target, best))
    if local_share > 0.5 and (first := outlook.targets.ttft_p95):
        best = float(np.quantile(_prompt_seconds(demand, machines[layout])[1], 1 - ALLOWED_MISSES))
        warnings += [_unreachable("ttft_p95", first, best)] * (best > first)
    worth = {other: groups[layout] / needed for other, needed in groups.items()}
    floor = replicas_of(machines[layout], at_peak=False) / layout.replicas
    return Need(groups[layout], reason, worth, tuple(warnings), floor)


def _prompt_seconds(demand: Demand, machine: Machine) -> tuple[Floats, Floats]:
    """Each prompt's share of a busy replica's time, and its time on an idle one."""
    tokens = np.maximum(demand.prompt_tokens * (1 - demand.hit_share), 1)
    own = machine.costs.prompt_work(tokens, tokens * (demand.prompt_tokens - tokens / 2))
    steps = np.maximum(tokens / machine.size.max_step_tokens, 1 / machine.size.max_running)
    overhead = max(machine.costs.prompt_overhead, 1e-6)  # a fit to decoding alone may have none
    return own + steps * overhead, own + np.ceil(steps) * overhead


def _replicas_for_queue(
    demand: Demand, work: Floats, alone: Floats, target: float | None, longest_wait: float = math.inf
) -> float:
    """The fewest replicas with which the window's prompts would have begun in time."""
    patience = np.maximum(target - alone, (_NEAR_BEST - 1) * alone) if target else 10 * alone
    patience = np.minimum(patience, np.maximum(longest_wait, (_NEAR_BEST - 1) * alone))
    arrived = work.cumsum() - work
    in_progress = (work**2).sum() / (2 * work.sum())  # what a busy replica has left, on average

    def copes(replicas: float) -> bool:
        surplus = arrived - replicas * demand.arrivals
        backlog = surplus - np.minimum.accumulate(surplus)
        late = backlog - max(replicas - 1, 0) * in_progress > replicas * patience
        return bool(late.mean() <= _PLANNED_MISSES)

    low = high = float(work.sum() / demand.seconds / _MOST_BUSY)
    while not copes(high):
        low, high = high, 2 * high
    while high - low > 0.02 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if copes(middle) else (middle, high)
    return high


def _decode_steps(machine: Machine, context: float) -> tuple[Floats, Floats]:
    """Sizes of batch that fit a replica, and their steps. The fit is not trusted far beyond what it has seen."""
    size = machine.size
    largest = max(min(size.max_running, size.pool_tokens / context, 2 * machine.largest_batch + 2), 1)
    batches = np.geomspace(1, largest, 48)
    return batches, np.array(
        [machine.costs.seconds(0, 0, batch, batch * context) for batch in batches.tolist()]
    )


def _peak_rate(demand: Demand, amounts: Floats, span: float) -> float:
    """The rate over `span` seconds that all but a few of the arrivals saw, or less."""
    if span >= demand.seconds:
        return float(amounts.sum()) / demand.seconds
    totals = amounts.cumsum()
    first = np.searchsorted(demand.arrivals, demand.arrivals - span)
    return float(np.quantile(totals - (totals - amounts)[first], 1 - ALLOWED_MISSES)) / span


def _growth(outlook: Outlook, amounts: Floats) -> float:
    """By how much the load will have risen when a new group is ready, as far as the trend is beyond doubt."""
    demand = outlook.demand
    totals, edges = np.histogram(demand.arrivals, _TREND_BINS, (0, demand.seconds), weights=amounts)
    times = edges[1:] - edges[1:].mean()
    slope = times @ totals / (times @ times)
    scatter = ((totals - totals.mean() - slope * times) ** 2).sum() / (_TREND_BINS - 2)
    certain = slope - 2 * math.sqrt(scatter / (times @ times))
    if certain <= 0:
        return 1.0
    return float(min(1 + certain * outlook.start_seconds / (totals.mean() + slope * times[-1]), _MOST_GROWTH))


def _rising(growth: float) -> str:
    return f", rising by {growth - 1:.0%} within a start" if growth >= 1.01 else ""


def _unreachable(name: str, target: float, best: float) -> str:
    return (
        f"no size can meet {name} of {format_seconds(target)}: an idle replica takes {format_seconds(best)}, "
        "so the aim is to stay near that"
    )
