"""Gauges of each role's replicas: queue depth, batch size and KV use, sampled over a window."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from crossfeed.cluster.autoscaler.demand import STALE_SECONDS
from crossfeed.cluster.autoscaler.members import ScalableGroup
from crossfeed.core.protocol.heartbeat import Heartbeat
from crossfeed.core.protocol.roles import GroupState, Role

_BACKLOG_THRESHOLD = 0.75  # of the limit, on average: some replicas are then over it


class Occupancy(NamedTuple):
    """A sample of the gauges, summed over a role's ready replicas."""

    running: float = 0
    waiting: float = 0
    waiting_tokens: float = 0
    kv_use: float = 0  # KV use, in whole caches
    full_batches: float = 0  # requests, in whole batches
    prefilling: float = 0  # replicas that have a prompt to compute
    prefill_tokens: float = 0  # computed since the sample before


class Gauges:
    def __init__(self) -> None:
        self._heartbeats: dict[str, dict[int, Heartbeat]] = {}
        self._reported_at: dict[str, float] = {}
        self._prefilled: dict[str, int] = {}
        self._samples: dict[Role, deque[tuple[float, Occupancy]]] = {role: deque() for role in Role}

    def add(self, now: float, group: str, replica: int, heartbeat: Heartbeat) -> None:
        self._heartbeats.setdefault(group, {})[replica] = heartbeat
        self._reported_at[group] = now

    def sample(self, now: float, groups: Sequence[ScalableGroup], window: float) -> list[str]:
        """Takes a sample, and returns the ready groups whose metrics are stale."""
        ready = [group for group in groups if group.state is GroupState.READY]
        self._reported_at = {group.name: self._reported_at.get(group.name, now) for group in ready}
        self._heartbeats = {group.name: self._heartbeats.get(group.name, {}) for group in ready}
        before, self._prefilled = self._prefilled, {}
        rows: dict[Role, list[tuple[float, ...]]] = {role: [] for role in Role}
        for group in ready:
            heartbeats = self._heartbeats[group.name].values()
            total = self._prefilled[group.name] = sum(
                heartbeat.load.prefill_tokens for heartbeat in heartbeats
            )
            rows[group.role].append(Occupancy(prefill_tokens=max(total - before.get(group.name, total), 0)))
            rows[group.role] += (_occupancy(group, heartbeat) for heartbeat in heartbeats)
        for role, samples in self._samples.items():
            samples.append((now, Occupancy(*map(sum, zip(*rows[role], strict=True)))))
            while samples[0][0] < now - window:
                samples.popleft()
        return [name for name, reported_at in self._reported_at.items() if now - reported_at > STALE_SECONDS]

    def add_idle(self, now: float, seconds: int, window: float) -> None:
        """Equals an empty sample for each second after `now`, less those that would have left the window."""
        idle = Occupancy()
        for samples in self._samples.values():
            samples += ((now + second, idle) for second in range(max(seconds - int(window), 1), seconds + 1))

    def mean(self, role: Role, seconds: float) -> Occupancy:
        recent = self._recent(role, seconds)
        return Occupancy(*(sum(column) / len(recent) for column in zip(*recent, strict=True)))

    def spilling(self, seconds: float, spill_tokens: float) -> bool:
        """Whether prefill's backlog has lately been so long that routers had decode prefill locally."""
        return any(_is_backed_up(sample, spill_tokens) for sample in self._recent(Role.PREFILL, seconds))

    def local_fraction(self, seconds: float, spill_tokens: float) -> float:
        """Returns the fraction of prompt tokens that decode prefilled locally while prefill had no backlog."""
        pairs = zip(self._recent(Role.PREFILL, seconds), self._recent(Role.DECODE, seconds), strict=True)
        unloaded = [
            (prefill, decode) for prefill, decode in pairs if not _is_backed_up(prefill, spill_tokens)
        ]
        local = sum(decode.prefill_tokens for _, decode in unloaded)
        return local / (local + sum(prefill.prefill_tokens for prefill, _ in unloaded)) if local else 0.0

    def _recent(self, role: Role, seconds: float) -> list[Occupancy]:
        samples = self._samples[role]
        since = samples[-1][0] - seconds
        return [occupancy for at, occupancy in samples if at >= since]


def _is_backed_up(prefill: Occupancy, spill_tokens: float) -> bool:
    return prefill.waiting_tokens > _BACKLOG_THRESHOLD * spill_tokens * max(prefill.prefilling, 1)


def _occupancy(group: ScalableGroup, heartbeat: Heartbeat) -> tuple[float, ...]:
    load = heartbeat.load
    return (
        load.running,
        load.waiting,
        heartbeat.waiting_tokens,
        load.pages_held / max(load.pages_held + load.pages_cached + load.pages_free, 1),
        (load.running + load.waiting) / group.size.max_running if group.size else 0,
        heartbeat.waiting_tokens > 0,
        0,
    )
