"""Straggler detection: the ranks, replicas and groups that are slow for their load. Pure.

A step's time is a fixed cost plus a cost for each kind of work, so k times the work takes at most k times as long.
That bounds one rank's slowdown against another's steps, with no cost model. Where the bounds do not settle it,
there is no verdict.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import median_low
from typing import NamedTuple

from crossfeed.core.layout import Layout
from crossfeed.core.protocol.heartbeat import StepTotals

WINDOW_SECONDS = 3.0
_MIN_STEPS = 4  # a window stays open until it has these
_WARM_UP_WINDOWS = 2
_STREAK_WINDOWS = 4  # in a row, to name a straggler and to clear it
_STREAK_SECONDS = 60.0  # without a slow window, after which a count starts again
_PROBE_SECONDS = 30.0  # without a verdict, after which a straggler gets its full load until the next
_FORGET_SECONDS = 600.0
_HISTORY_WINDOWS = 20
_MAX_PEERS = 5
_MIN_BUSY = 0.1  # of a window. Sparse steps run on cold caches and lowered clocks
_MAX_RUN_QUEUE = 0.25  # of the step time. Above it, the host's cores are oversubscribed
# Of the step time, for a rank's own time to hold its group back. On a GPU, less may hide behind the device's work.
_MIN_OWN, _MIN_OWN_ON_HOST = 0.05, 0.5
# Added to each kind of work in `_work`: amounts whose cost is lost in a step's fixed cost.
_NEGLIGIBLE = (0.02, 0.1, 4, 4096, 2, 1024)


class TimedGroup(NamedTuple):
    name: str
    build: Hashable  # equal for groups that should be equally fast
    layout: Layout
    in_lockstep: bool  # its replicas share experts
    times_collectives: bool  # its ranks' hosts block in every collective, as on the CPU
    expert_imbalance: float = 1.0
    has_own_devices: bool = True  # ranks that share a GPU slow each other down


class Straggler(NamedTuple):
    group: str
    replicas: range  # that it holds back
    rank: int | None  # None if no one rank of theirs stands out
    slowdown: float
    slow_seconds: float  # from its naming to its last slow window
    probing: bool  # it has had too little work for a verdict, so routers treat it as healthy


class StepTime(NamedTuple):
    """A rank's means over its last window."""

    seconds: float
    peer_wait_seconds: float


class _Sample(NamedTuple):
    """A window's means for a step."""

    work: tuple[float, ...]
    seconds: float
    min_seconds: float  # less all that may be no fault of the hardware


@dataclass(eq=False)
class _Series:
    """The windows of a rank's own time, or of the step time of ranks in lockstep, and the verdicts on them."""

    cohort: Hashable  # equal for series that are compared
    samples: deque[_Sample] = field(default_factory=lambda: deque(maxlen=_HISTORY_WINDOWS))
    baseline: deque[_Sample] = field(default_factory=lambda: deque(maxlen=_HISTORY_WINDOWS))  # not slow
    streak: int = 0  # slow windows in a row, or healthy ones if negative
    slowdown: float = 1.0
    slow_at: float = 0.0
    named_at: float | None = None

    def judge(self, now: float, slowdown: float | None, may_be_slow: bool) -> None:
        """Takes the verdict on the last sample: a slowdown, 1 if it is healthy, or None."""
        if now - self.slow_at > _FORGET_SECONDS:
            self.named_at = None
        if slowdown is not None and slowdown > 1:
            if not may_be_slow:
                return
            self.streak = max(self.streak, 0) + 1 if now - self.slow_at < _STREAK_SECONDS else 1
            self.slowdown, self.slow_at = slowdown, now
            if self.streak >= _STREAK_WINDOWS and self.named_at is None:
                self.named_at = now
            return
        if slowdown is not None:
            self.streak = min(self.streak, 0) - 1
            if self.streak <= -_STREAK_WINDOWS:
                self.named_at = None
        if self.named_at is None:
            self.baseline.append(self.samples[-1])

    def is_named(self, now: float) -> bool:
        return self.named_at is not None and now - self.slow_at <= _FORGET_SECONDS


class _Lockstep:
    """Ranks that step together: a group that shares experts, or else one replica."""

    def __init__(self, group: TimedGroup, replicas: range, now: float) -> None:
        size, self.group, self.replicas = group.layout.replica_ranks, group, replicas
        coords = {
            rank: group.layout.coords(rank) for rank in range(replicas.start * size, replicas.stop * size)
        }
        self.whole = _Series(group.build)
        self.ranks = {rank: _Series((group.build, at.pp_rank, at.is_driver)) for rank, at in coords.items()}
        self.totals = dict.fromkeys(self.ranks, StepTotals())  # of the open window
        self.step_times: dict[int, StepTime] = {}
        self.busy = 0.0  # the fraction of the last window
        self._closed = self.totals
        self._windows, self._opened_at = 0, now

    def close_window(self, now: float) -> bool:
        """Adds the open window to each series. Returns False if it has too few steps yet."""
        size, totals = self.group.layout.replica_ranks, self.totals
        drivers = [totals[replica * size] for replica in self.replicas]
        if min(each.steps for each in totals.values()) < _MIN_STEPS:
            if not any(each.steps for each in drivers):
                self._opened_at = now
            return False
        works = [_work(each) for each in drivers]
        summed = tuple(sum(each) for each in zip(*works, strict=True))
        peak = tuple(max(each) for each in zip(*works, strict=True))
        for rank, own in totals.items():
            # A follower of vLLM's counts each of its driver's calls.
            steps = own.steps if self.group.times_collectives else drivers[0].steps
            excused = own.sampling_seconds + own.run_queue_seconds + own.longest_seconds
            work = works[rank // size - self.replicas.start] + summed
            # Its own time as if it had a core to itself. Some of the run queue's time fell into its waits.
            alone = min(own.own_seconds, max(own.own_seconds - own.run_queue_seconds, own.cpu_seconds))
            self.ranks[rank].samples.append(_Sample(work, alone / steps, (own.own_seconds - excused) / steps))
            self.step_times[rank] = StepTime(own.seconds / steps, own.peer_wait_seconds / steps)
        first, worst = drivers[0], StepTotals._make(map(max, zip(*totals.values(), strict=True)))
        excused = worst.sampling_seconds + worst.run_queue_seconds + worst.longest_seconds
        self.whole.samples.append(
            _Sample(peak + summed, first.seconds / first.steps, (first.seconds - excused) / first.steps)
        )
        self.busy = first.seconds / max(now - self._opened_at, WINDOW_SECONDS)
        self._closed, self.totals = totals, dict.fromkeys(totals, StepTotals())
        self._windows, self._opened_at = self._windows + 1, now
        return True

    def judge(self, now: float, cohorts: Mapping[Hashable, Sequence[_Series]], threshold: float) -> None:
        """Judges the window that has just closed: first the step time, and then each rank's own part of it."""
        group, totals = self.group, self._closed
        may_be_slow = (
            group.has_own_devices
            and self._windows > _WARM_UP_WINDOWS
            and (self.busy >= _MIN_BUSY or bool(self.stragglers(now)))
        )
        has_cores = {
            rank: each.run_queue_seconds <= _MAX_RUN_QUEUE * each.seconds for rank, each in totals.items()
        }
        self.whole.judge(
            now,
            _slowdown(self.whole, cohorts[self.whole.cohort], True, threshold),
            may_be_slow and all(has_cores.values()),
        )
        if len(self.ranks) == 1:
            return
        min_own = _MIN_OWN if group.times_collectives or self.whole.streak > 0 else _MIN_OWN_ON_HOST
        for rank, series in self.ranks.items():
            step_seconds = max(totals[min(totals)].seconds, totals[rank].seconds)
            if series.named_at is None and totals[rank].own_seconds < min_own * step_seconds:
                series.judge(now, 1.0, may_be_slow)
            else:
                limit = threshold * max(group.expert_imbalance, 1)
                # Where collectives are not timed, a rank's own time may have grown by its wait for a slow peer.
                slowdown = _slowdown(series, cohorts[series.cohort], group.times_collectives, limit)
                series.judge(now, slowdown, may_be_slow and has_cores[rank])

    def stragglers(self, now: float) -> list[Straggler]:
        named: dict[int | None, _Series] = {
            rank: series for rank, series in self.ranks.items() if series.is_named(now)
        }
        if not named or 2 * len(named) > len(self.ranks):  # no rank stands out
            only = min(self.ranks) if len(self.ranks) == 1 else None
            named = {only: self.whole} if self.whole.is_named(now) else {}
        return [
            Straggler(
                self.group.name,
                self.replicas,
                rank,
                series.slowdown,
                slow_seconds=series.slow_at - (series.named_at or 0),
                probing=now - series.slow_at > _PROBE_SECONDS,
            )
            for rank, series in named.items()
        ]


class StragglerDetector:
    def __init__(self) -> None:
        self.stragglers: list[Straggler] = []
        self._groups: dict[str, list[_Lockstep]] = {}

    def observe(self, group: str, rank: int, totals: StepTotals) -> None:
        """Takes the steps of a rank's heartbeat."""
        for lockstep in self._groups.get(group, ()):
            if rank in lockstep.totals:
                lockstep.totals[rank] = StepTotals.of([lockstep.totals[rank], totals])

    def update(self, now: float, groups: Iterable[TimedGroup], threshold: float | None) -> None:
        """Closes and judges the windows of the serving groups. Call it every `WINDOW_SECONDS`."""
        known, self._groups = self._groups, {}
        for group in groups:
            self._groups[group.name] = known.get(group.name) or _locksteps(group, now)
            for lockstep in self._groups[group.name]:
                lockstep.group = group
        locksteps = [lockstep for each in self._groups.values() for lockstep in each]
        closed = [lockstep for lockstep in locksteps if lockstep.close_window(now)]
        if threshold is None:
            self.stragglers = []
            return
        cohorts: dict[Hashable, list[_Series]] = defaultdict(list)
        for lockstep in dict.fromkeys([*closed, *locksteps]):  # those with a new window first
            for series in (lockstep.whole, *lockstep.ranks.values()):
                cohorts[series.cohort] += [series] * bool(series.samples)
        for lockstep in closed:
            lockstep.judge(now, cohorts, threshold)
        self.stragglers = [straggler for lockstep in locksteps for straggler in lockstep.stragglers(now)]

    def step_times(self, group: str) -> dict[int, StepTime]:
        return {rank: time for each in self._groups.get(group, ()) for rank, time in each.step_times.items()}


def _locksteps(group: TimedGroup, now: float) -> list[_Lockstep]:
    replicas = group.layout.dp_size
    size = replicas if group.in_lockstep else 1
    return [_Lockstep(group, range(first, first + size), now) for first in range(0, replicas, size)]


def _work(totals: StepTotals) -> tuple[float, ...]:
    amounts = (
        *(totals.steps_with_tokens, totals.prefill_steps, totals.prefill_tokens, totals.prefill_pairs),
        *(totals.decode_tokens, totals.context_tokens),
    )
    return tuple(amount / totals.steps + floor for amount, floor in zip(amounts, _NEGLIGIBLE, strict=True))


def _slowdown(series: _Series, cohort: Sequence[_Series], use_baseline: bool, limit: float) -> float | None:
    """The median of the peers' latest verdicts on the last sample or, if they have none, of its own past's."""
    peers = (peer for peer in cohort[: 4 * _MAX_PEERS] if peer is not series)
    latest = (next(_verdicts(series, reversed(peer.samples), limit), None) for peer in peers)
    verdicts = list(islice(filter(None, latest), _MAX_PEERS))
    if not verdicts and use_baseline:
        verdicts = list(_verdicts(series, series.baseline, limit))
    return median_low(verdicts) if verdicts else None


def _verdicts(series: _Series, references: Iterable[_Sample], limit: float) -> Iterator[float]:
    """For each reference that settles it: a lower bound of the slowdown if that reaches `limit`, or 1 if healthy."""
    sample = series.samples[-1]
    healthy = limit if series.named_at is None else (1 + limit) / 2  # hysteresis
    for reference in references:
        if reference.seconds > 0:
            ratios = [own / other for own, other in zip(sample.work, reference.work, strict=True)]
            if (at_least := sample.min_seconds / (reference.seconds * max(1, *ratios))) >= limit:
                yield at_least
            elif sample.seconds / (reference.seconds * min(1, *ratios)) < healthy:
                yield 1.0
