"""The `slo` policy: replays recent arrivals against the fitted step costs, to find the size that copes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from crossfeed.cluster.autoscaler.costs import Floats, StepModel
from crossfeed.cluster.autoscaler.demand import Demand
from crossfeed.cluster.autoscaler.gauges import Occupancy
from crossfeed.cluster.autoscaler.members import Need, ReplicaSize
from crossfeed.cluster.deployment.autoscaling import Targets
from crossfeed.core.errors import format_seconds
from crossfeed.core.layout import Layout

ALLOWED_MISSES = 0.05  # the targets are 95th percentiles
_PLANNED_MISSES = 0.03  # for each role
_MAX_BUSY = 0.95
_NEAR_BEST = 1.25  # a target that cannot be met is replaced by this much of the best that can be had


class Machine(NamedTuple):
    """What is known of one layout's replicas."""

    costs: StepModel
    size: ReplicaSize
    largest_batch: int  # that the costs were fitted to


class Outlook(NamedTuple):
    demand: Demand  # as forecast
    growth: float  # that the forecast has in it
    targets: Targets
    start_seconds: float
    spill_tokens: float  # the queue of a prefill replica at which routers give its prompts to decode


def prefill_need(
    outlook: Outlook, seen: Occupancy, layout: Layout, machines: Mapping[Layout, Machine]
) -> Need:
    demand, machine, target = outlook.demand, machines[layout], outlook.targets.ttft_p95
    speeds = {
        other: other.dp_size / _prompt_seconds(demand, known)[0].mean() for other, known in machines.items()
    }
    work, alone = _prompt_seconds(demand, machine)
    uncached = demand.prompt_tokens.sum() * (1 - demand.hit_share)
    # Prompts that spill stall the answers on decode, so the queue must stay short of that too.
    longest_wait = outlook.spill_tokens * work.sum() / max(uncached, 1)
    replicas = _replicas_for_queue(demand, work, alone, target, longest_wait)
    queued = (seen.waiting_tokens + demand.held_tokens) * work.sum() / max(uncached, 1)
    overdue = max(queued - replicas * (target or 0), 0)
    catching_up = overdue / max(outlook.start_seconds, target or 0)
    # A queue shows no misses until it overflows, so that their absence must not wear this headroom away.
    floor = work.sum() / demand.seconds / _MAX_BUSY + catching_up

    reason = f"{uncached / demand.seconds:,.0f} uncached prompt tokens a second{_rising(outlook.growth)}"
    if overdue:
        reason += f", and {format_seconds(queued)} of work waiting"
    hopeless, warnings = _beyond_reach(alone, target)
    worth = {other: speed / speeds[layout] for other, speed in speeds.items()}
    groups = (replicas + catching_up) / layout.dp_size
    return Need(groups, reason, worth, warnings, floor / layout.dp_size, hopeless, outlook.growth)


def decode_need(
    outlook: Outlook, seen: Occupancy, local_share: float, layout: Layout, machines: Mapping[Layout, Machine]
) -> Need:
    """`local_share` is the share of the prompt tokens that decode groups compute themselves."""
    demand, target = outlook.demand, outlook.targets.itl_p95
    outputs = demand.output_tokens if len(demand.output_tokens) else np.ones(1)
    # A long answer stays in the batch for longer, so it weighs more in the batch's mean context.
    context = demand.prompt_tokens.mean() + (outputs**2).sum() / max(2 * outputs.sum(), 1)

    def replicas_of(machine: Machine) -> tuple[float, float]:
        """Those that meet the targets at the peaks, and those that merely keep up."""
        batches, steps = _decode_steps(machine, context)
        limit = max(target or math.inf, _NEAR_BEST * steps[0])
        batches, steps = batches[steps < limit], steps[steps < limit]
        life = max(outputs.mean() * steps[-1], 1.0)
        work, alone = _prompt_seconds(demand, machine)
        own = work + machine.costs.per_prompt_step
        answer = outputs.mean() * steps / batches  # its share of a replica's time, in each size of batch
        keeping_up = (own.sum() * local_share + len(own) * answer.min()) / demand.seconds

        # For each size of batch: replicas enough for the tokens, and enough that prompts leave steps their time.
        prompts = _peak_rate(demand, own, life) * local_share
        answers = _peak_rate(demand, np.ones_like(own), life) * answer
        in_time = np.maximum(prompts + answers, prompts / (1 - steps / limit)).min() / _MAX_BUSY
        if local_share > 0.5:
            first_tokens = _replicas_for_queue(demand, own, alone, outlook.targets.ttft_p95)
            in_time = max(in_time, first_tokens * local_share)

        # Answers that outlast the window are not among its lengths, but they are in the batches.
        running = seen.running / batches[-1]
        waiting = (seen.waiting + demand.held) / batches[-1] * min(life / outlook.start_seconds, 1)
        return float(max(in_time, running) + waiting), float(max(keeping_up, running) + waiting)

    replicas = {other: replicas_of(machine) for other, machine in machines.items()}
    groups = {other: needed / other.dp_size for other, (needed, _) in replicas.items()}
    reason = (
        f"{len(demand.arrivals) / demand.seconds:,.2f} requests a second{_rising(outlook.growth)}, "
        f"with answers of {outputs.mean():,.0f} tokens, {seen.running:,.0f} running "
        f"and {seen.waiting + demand.held:,.0f} waiting"
    )
    first_target = outlook.targets.ttft_p95 if local_share > 0.5 else None
    hopeless, warnings = _beyond_reach(_prompt_seconds(demand, machines[layout])[1], first_target)
    if target and (best := machines[layout].costs.seconds(0, 0, 1, context)) > target:
        warnings += (_unreachable("itl_p95", target, best),)
    worth = {other: groups[layout] / needed for other, needed in groups.items()}
    floor = replicas[layout][1] / layout.dp_size
    return Need(groups[layout], reason, worth, warnings, floor, hopeless, outlook.growth)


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
    """The fewest replicas with which the prompts would have begun in time."""
    patience = np.maximum(target - alone, (_NEAR_BEST - 1) * alone) if target else 10 * alone
    patience = np.minimum(patience, np.maximum(longest_wait, (_NEAR_BEST - 1) * alone))
    arrived = work.cumsum() - work
    in_progress = (work**2).sum() / (2 * work.sum())  # what a busy replica has left, on average

    def copes(replicas: float) -> bool:
        surplus = arrived - replicas * demand.arrivals
        backlog = surplus - np.minimum.accumulate(surplus)
        late = backlog - max(replicas - 1, 0) * in_progress > replicas * patience
        return bool(late.mean() <= _PLANNED_MISSES)

    low = high = float(work.sum() / demand.seconds / _MAX_BUSY)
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


def _rising(growth: float) -> str:
    return f" (a start ahead, rising by {growth - 1:.0%})" if growth >= 1.01 else ""


def _beyond_reach(alone: Floats, target: float | None) -> tuple[float, tuple[str, ...]]:
    """The share of prompts that even an idle replica computes too slowly, and a warning if it is too large."""
    if not target:
        return 0.0, ()
    if (share := float((alone > target).mean())) <= ALLOWED_MISSES:
        return share, ()
    best = float(np.quantile(alone, 1 - ALLOWED_MISSES, method="higher"))
    return share, (_unreachable("ttft_p95", target, best),)


def _unreachable(name: str, target: float, best: float) -> str:
    return (
        f"no size can meet {name} of {format_seconds(target)}: an idle replica takes {format_seconds(best)}, "
        "so the aim is to stay near that"
    )
