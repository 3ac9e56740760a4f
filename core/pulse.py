"""What the controller hears from each rank, a few times a second."""

from collections.abc import Sequence
from typing import NamedTuple

from crossfeed.core.request import Load


class StepCost(NamedTuple):
    """One replica's share of one step."""

    # With its planning and its vote, and without idle time. If it only decoded, this is for each token that an
    # answer gains, which with speculation is less than the step took.
    seconds: float
    prefill_tokens: int
    decodes: int
    context_tokens: int  # that the decodes attended to, in all
    prefill_pairs: int = 0  # of a query and a key, that the prompts' chunks attended to
    busiest: bool = True  # no replica of its group had more tokens, so the time is this one's


class Pulse(NamedTuple):
    load: Load = Load()  # zero on all but a replica's first rank
    step_seconds: float = 0.0  # for how long the present step has run; 0 between steps
    waits_for_peers: bool = False  # the step has not begun, since another rank has not come to it
    waiting_tokens: int = 0  # of prompts, submitted and not yet computed
    step_costs: Sequence[StepCost] = ()  # since the last pulse


class ExpertReport(NamedTuple):
    """A group's recent routing."""

    tokens: Sequence[Sequence[int]]  # [layers, experts]
    imbalance: float  # the busiest rank's work over the mean
