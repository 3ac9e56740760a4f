"""The periodic reports of ranks and routers to the controller, and the timeout for missed heartbeats."""

from collections.abc import Sequence
from typing import NamedTuple

from crossfeed.core.protocol.events import ReplicaLoad


class StepCost(NamedTuple):
    """The time and the work of one step on one replica."""

    # Includes scheduling and DP sync, but no idle time. For a decode-only step this is the ITL, which with
    # speculative decoding is less than the step took.
    seconds: float
    prefill_tokens: int
    decodes: int
    context_tokens: int  # that the decodes attended to, in all
    prefill_pairs: int = 0  # of a query and a key, that the prompts' chunks attended to
    busiest: bool = True  # no DP peer had more tokens, so this replica set the step's time


class StepTotals(NamedTuple):
    """Sums over some steps of one rank. Only a replica's driver rank counts the work."""

    steps: int = 0
    seconds: float = 0.0  # without idle time
    peer_wait_seconds: float = 0.0  # blocked in DP sync or a collective
    device_wait_seconds: float = 0.0  # blocked on the GPU, whose kernels may be waiting for peers too
    sampling_seconds: float = 0.0  # on the host, grammars included. It depends on the requests' options
    cpu_seconds: float = 0.0  # of the step thread
    run_queue_seconds: float = 0.0  # runnable, but without a core
    steps_with_tokens: int = 0
    prefill_steps: int = 0
    prefill_tokens: int = 0
    prefill_pairs: int = 0
    decode_tokens: int = 0
    context_tokens: int = 0
    longest_seconds: float = 0.0  # a maximum, not a sum: of one step's own time

    @property
    def own_seconds(self) -> float:
        return self.seconds - self.peer_wait_seconds - self.device_wait_seconds

    @classmethod
    def of(cls, parts: Sequence["StepTotals"]) -> "StepTotals":
        *summed, longest = zip(cls(), *parts, strict=True)
        return cls._make([*map(sum, summed), max(longest)])


class Heartbeat(NamedTuple):
    load: ReplicaLoad = ReplicaLoad()  # zero on all but a replica's driver rank
    step_seconds: float = 0.0  # for how long the present step has run; 0 between steps
    waits_for_peers: bool = False  # the step has not begun, since it waits in DP sync
    waiting_tokens: int = 0  # of prompts, submitted and not yet computed
    step_costs: Sequence[StepCost] = ()  # since the last heartbeat
    step_totals: StepTotals = StepTotals()  # likewise


class ExpertReport(NamedTuple):
    """A group's recent expert load."""

    tokens: Sequence[Sequence[int]]  # [layers, experts]
    imbalance: float  # the busiest rank's work over the mean


TICK_SECONDS = 0.1


class HeartbeatTimer:
    """Counts the time since a peer's last message, leaving out stalls of its owner's own loop.

    After a stall, the peer's messages may be waiting unread, so a late tick counts for little more than a
    punctual one.
    """

    def __init__(self) -> None:
        self.seconds = 0.0

    def end(self) -> None:
        """Restarts the count, when a message arrives."""
        self.seconds = 0.0

    def tick(self, elapsed: float) -> float:
        self.seconds += min(elapsed, 3 * TICK_SECONDS)
        return self.seconds


class TrafficReport(NamedTuple):
    """One router's recent traffic, for the autoscaler."""

    seconds: float  # the time that it covers
    prompt_tokens: Sequence[int] = ()  # of each request that arrived
    cached_tokens: Sequence[int] = ()  # of each request that got its first token
    output_tokens: Sequence[int] = ()  # of each request that ended
    first_token_seconds: Sequence[float] = ()  # TTFT
    inter_token_seconds: Sequence[
        float
    ] = ()  # the mean ITL of each request that ended with two tokens or more
    rejected: int = 0  # for overload
    # These three are as they stood at the end.
    active: int = 0  # unfinished requests, held ones included
    held: int = 0  # requests that wait in the router for a replica
    held_tokens: int = 0  # their prompts
