"""A queueing model of a role's groups. It is rough, and only picks the layouts that are worth simulating."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES
from crossfeed.cluster.deployment.autoscaling import SloTargets
from crossfeed.cluster.simulator.hardware import GroupModel, StepWork
from crossfeed.cluster.traces.trace import Trace

_MAX_ROUNDS, _TOLERANCE = 12, 0.02  # of the fixed point


class Latencies(NamedTuple):
    """95th percentiles, in seconds. Both are infinite under overload."""

    ttft: float
    itl: float

    def over(self, targets: SloTargets) -> float:
        """The larger ratio to its target."""
        if math.isinf(self.ttft):
            return math.inf
        return max(self.ttft / (targets.ttft_p95 or math.inf), self.itl / (targets.itl_p95 or math.inf))


_OVERLOADED = Latencies(math.inf, math.inf)


class TrafficSummary:
    """A trace's rate and lengths, with the prefix hits of an unlimited cache."""

    def __init__(self, trace: Trace) -> None:
        seen: set[int] = set()
        cached = []
        for request in trace.requests:
            hits = next(
                (n for n, block in enumerate(request.blocks) if block not in seen), len(request.blocks)
            )
            cached.append(min(hits * trace.block_tokens, request.prompt_tokens - 1))
            seen.update(request.blocks)
        prompts, outputs = np.array([request[1:3] for request in trace.requests]).T
        self._uncached = uncached = prompts - np.array(cached)
        self.rate = len(prompts) / max(trace.requests[-1].time, 1)
        self.output_tokens = float(outputs.mean())
        self.decode_context = int(np.average(prompts + outputs / 2, weights=outputs))
        self.prompt_context = int(np.average(prompts - uncached / 2, weights=uncached))  # of a computed token
        self.long_prompt = int(np.quantile(uncached, 1 - ALLOWED_MISSES))
        self.chunks = cache(self._chunks)

    def _chunks(self, budget: int) -> tuple[list[int], float, float]:
        """The chunks' lengths in rising order, their mean, and their number for each request."""
        whole, rest = np.divmod(self._uncached, budget)
        chunks = np.concatenate([np.sort(rest[rest > 0]), np.full(whole.sum(), budget)])
        return chunks.tolist(), float(chunks.mean()), len(chunks) / len(whole)


def steady_state(
    group: GroupModel, groups: float, traffic: TrafficSummary, prefills: bool, decodes: bool
) -> Latencies:
    """Longer steps gather more prompts and decodes, which makes them longer still. This finds the fixed point."""
    size, replicas, rate = group.size, group.layout.dp_size, traffic.rate / groups
    chunks, mean_chunk, chunks_each = traffic.chunks(size.max_step_tokens)
    step = itl = with_prompts = use = 0.0
    batch = 0

    def work(tokens: float, context: int = traffic.prompt_context) -> StepWork:
        return int(tokens), int(tokens) * context, batch, batch * traffic.decode_context

    for _ in range(_MAX_ROUNDS):
        before = step + itl
        if decodes:
            mean = rate * traffic.output_tokens * itl / replicas  # Little's law
            batch = math.ceil(mean + math.sqrt(mean / replicas)) or 1
            if batch > min(size.max_running, size.max_step_tokens, size.pool_tokens / traffic.decode_context):
                return _OVERLOADED
            itl = group.step_seconds([work(0)] * replicas)
        if prefills:
            due = rate * chunks_each * step
            with_prompts = -math.expm1(-due)
            count = due / with_prompts if due > 1e-9 else 1.0  # the chunks in a step that has any
            total, busy = count * mean_chunk, min(math.ceil(count), replicas)
            if (use := due * mean_chunk / (replicas * (size.max_step_tokens - batch) or 1)) >= 1:
                return _OVERLOADED
            largest = max(
                chunks[int(len(chunks) * count / (count + 1))], total / busy + mean_chunk / 2 * (count > busy)
            )
            largest = min(largest, size.max_step_tokens)
            others = [work(max(total - largest, 0) / max(busy - 1, 1))] * (busy - 1)
            step = group.step_seconds([work(largest), *others, *[work(0)] * (replicas - busy) * decodes])
            with_prompts = min(rate * chunks_each * step / count, 1)  # of the time
            itl = decodes and 1 / (with_prompts / step + (1 - with_prompts) / itl)
        if step + itl < before * (1 + _TOLERANCE):
            break
    if not prefills:
        return Latencies(0, itl)
    steps = -(-traffic.long_prompt // size.max_step_tokens)
    own = group.step_seconds([work(traffic.long_prompt / steps, traffic.long_prompt // 2 + 1)])
    servers = min(replicas * groups, 1e4)
    queue = (
        chunks_each * step * use ** math.sqrt(2 * servers + 2) / (servers * (1 - use))
    )  # Sakasegawa's M/G/c
    return Latencies(with_prompts * step + 2 * queue + steps * max(own, with_prompts * step), itl)
