"""The `slo` policy's default for `router.max_prefill_backlog`, above which prompts spill to decode."""

import sys

import numpy as np

from crossfeed.cluster.autoscaler.demand import Demand
from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES, ReplicaModel, prompt_seconds
from crossfeed.cluster.deployment.autoscaling import SloTargets
from crossfeed.cluster.deployment.operations import DEFAULT_PREFILL_BACKLOG

NO_SPILL = sys.maxsize


def backlog_within_ttft(demand: Demand, targets: SloTargets, prefill: ReplicaModel) -> int:
    """Returns the tokens that a long prompt can wait behind and still meet the TTFT target: at least a step's."""
    if not targets.ttft_p95:
        return DEFAULT_PREFILL_BACKLOG
    work, alone = prompt_seconds(demand, prefill)
    tokens_per_second = demand.prompt_tokens.sum() * (1 - demand.cache_hit_rate) / work.sum()
    slack = targets.ttft_p95 - np.quantile(alone, 1 - ALLOWED_MISSES)
    return max(int(slack * tokens_per_second), prefill.size.max_step_tokens)


def spill_misses_itl(demand: Demand, targets: SloTargets, decode: ReplicaModel) -> bool:
    """Whether a step with a whole chunk misses the target. While prefill is backed up, decode has no other steps."""
    chunk, context = decode.size.max_step_tokens, float(demand.prompt_tokens.mean())
    batch = decode.largest_batch
    step = decode.costs.seconds(chunk, chunk * context / 2, batch, batch * context)
    return targets.itl_p95 is not None and step > targets.itl_p95


def describe_spill(backlog: int) -> str:
    if backlog == NO_SPILL:
        return "no backlog spills to decode, where it could miss itl_p95"
    return f"a backlog above {backlog:,} tokens spills to decode"
