"""What the replicas of each role hold, now and over the last while."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from crossfeed.cluster.autoscaler.demand import SILENCE
from crossfeed.cluster.autoscaler.members import ScalableGroup
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.roles import GroupState, Role

_NEAR_SPILLING = 0.75  # of the limit, on average: some replicas are then over it


class Occupancy(NamedTuple):
    """Summed over a role's ready replicas."""

    running: float = 0
    waiting: float = 0
    waiting_tokens: float = 0
    full_pools: float = 0  # KV held, in whole pools
    full_batches: float = 0  # requests, in whole batches
    prefilling: float = 0  # replicas that have a prompt to compute
    prefill_tokens: float = 0  # computed since the sample before


class Gauges:
    def __init__(self) -> None:
        self._pulses: dict[str, dict[int, Heartbeat]] = {}
        self._heard_at: dict[str, float] = {}
        self._prefilled: dict[str, int] = {}
        self._samples: dict[Role, deque[tuple[float, Occupancy]]] = {role: deque() for role in Role}

    def add(self, now: float, group: str, replica: int, pulse: Heartbeat) -> None:
        self._pulses.setdefault(group, {})[replica] = pulse
        self._heard_at[group] = now

    def sample(self, now: float, members: Sequence[ScalableGroup], window: float) -> list[str]:
        """Returns the ready groups that have not been heard from."""
        ready = [member for member in members if member.state is GroupState.READY]
        self._heard_at = {member.name: self._heard_at.get(member.name, now) for member in ready}
        self._pulses = {member.name: self._pulses.get(member.name, {}) for member in ready}
        before, self._prefilled = self._prefilled, {}
        rows: dict[Role, list[tuple[float, ...]]] = {role: [] for role in Role}
        for member in ready:
            pulses = self._pulses[member.name].values()
            total = self._prefilled[member.name] = sum(pulse.load.prefill_tokens for pulse in pulses)
            rows[member.role].append(Occupancy(prefill_tokens=max(total - before.get(member.name, total), 0)))
            rows[member.role] += (_occupancy(member, pulse) for pulse in pulses)
        for role, samples in self._samples.items():
            samples.append((now, Occupancy(*map(sum, zip(*rows[role], strict=True)))))
            while samples[0][0] < now - window:
                samples.popleft()
        return [name for name, heard_at in self._heard_at.items() if now - heard_at > SILENCE]

    def mean(self, role: Role, seconds: float) -> Occupancy:
        recent = self._recent(role, seconds)
        return Occupancy(*(sum(column) / len(recent) for column in zip(*recent, strict=True)))

    def spilling(self, seconds: float, spill_tokens: float) -> bool:
        """Whether prefill's queues have lately been so long that routers gave prompts to decode."""
        return any(_is_backed_up(seen, spill_tokens) for seen in self._recent(Role.PREFILL, seconds))

    def local_share(self, seconds: float, spill_tokens: float) -> float:
        """Of prompt tokens, those that decode computed while prefill kept up."""
        pairs = zip(self._recent(Role.PREFILL, seconds), self._recent(Role.DECODE, seconds), strict=True)
        calm = [(prefill, decode) for prefill, decode in pairs if not _is_backed_up(prefill, spill_tokens)]
        local = sum(decode.prefill_tokens for _, decode in calm)
        return local / (local + sum(prefill.prefill_tokens for prefill, _ in calm)) if local else 0.0

    def _recent(self, role: Role, seconds: float) -> list[Occupancy]:
        samples = self._samples[role]
        since = samples[-1][0] - seconds
        return [occupancy for at, occupancy in samples if at >= since]


def _is_backed_up(prefill: Occupancy, spill_tokens: float) -> bool:
    return prefill.waiting_tokens > _NEAR_SPILLING * spill_tokens * max(prefill.prefilling, 1)


def _occupancy(member: ScalableGroup, pulse: Heartbeat) -> tuple[float, ...]:
    load = pulse.load
    return (
        load.running,
        load.waiting,
        pulse.waiting_tokens,
        load.pages_held / max(load.pages_held + load.pages_cached + load.pages_free, 1),
        (load.running + load.waiting) / member.size.max_running if member.size else 0,
        pulse.waiting_tokens > 0,
        0,
    )
