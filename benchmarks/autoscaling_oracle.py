"""An oracle for a simulated day: a size for each window, chosen in hindsight, with each start paid for.

Each round simulates a schedule, and notes the misses of each role, window and size. The next schedule is the cheapest
whose noted misses fit the error budget. This is a local search, so a cheaper schedule may exist.
"""

import logging
import math
from datetime import time
from functools import cache

import numpy as np

from crossfeed.cluster.autoscaler.costs import Floats
from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES
from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.deployment.autoscaling import RoleScaling, SchedulePeriod, Setpoints, ShrinkSection
from crossfeed.cluster.simulator.hardware import Hardware, roles_in_use
from crossfeed.cluster.simulator.simulation import Outcome, Simulation
from crossfeed.cluster.traces.trace import Trace
from crossfeed.core.protocol.roles import Role

log = logging.getLogger(__name__)

Schedule = dict[Role, list[int]]  # groups, by window
Misses = dict[int, float]  # of one role and window, by its groups

_WINDOWS = 30
_ROUNDS = 4
_NEIGHBOURS = 5  # the tried sizes, nearest in load per group, that an untried one is guessed from
_MAX_EXTRAPOLATION = 1.1  # of the highest load per group that was tried
_BUDGET = 0.96 * ALLOWED_MISSES  # a backlog crosses windows, so a schedule misses a little more than noted


class Oracle:
    def __init__(self, deployment: Deployment, day: Trace, hardware: Hardware) -> None:
        self._deployment, self._day, self._hardware = deployment, day, hardware
        self._window = 60 * math.ceil(day.requests[-1].time / _WINDOWS / 60)  # a schedule counts in minutes
        self._windows = math.ceil(day.requests[-1].time / self._window)
        self._misses: dict[Role, list[Misses]] = {
            role: [{} for _ in range(self._windows)] for role in roles_in_use(deployment)
        }
        self._requests = np.bincount([int(request.time // self._window) for request in day.requests])
        self._loads = {role: self._load(role) for role in self._misses}

    def cheapest(self, start: Outcome) -> Outcome | None:
        """Returns the cheapest run that met the targets, searching from the sizes of `start`."""
        schedule, met = self._sizes_of(start), []
        for _ in range(_ROUNDS):
            outcome = Simulation(self._scheduled(schedule), self._day, self._hardware).run()
            log.info(
                "%.1f%%, %.1f GPU-hours: %s",
                100 * outcome.slo_attainment,
                outcome.gpu_hours,
                [*schedule.values()],
            )
            met += [outcome] * outcome.meets_targets
            self._note(schedule, outcome)
            schedule = self._within_budget()
        return min(met, key=lambda outcome: outcome.gpu_hours, default=None)

    def _load(self, role: Role) -> Floats:
        """Each window's work: the seconds of its prompts, or for disaggregated decode the KV that it reads."""
        model = self._hardware.group(self._deployment, role)

        @cache
        def prompt_seconds(tokens: int) -> float:
            steps = math.ceil(tokens / model.size.max_step_tokens)
            return steps * model.step_seconds([(tokens // steps, tokens * tokens // (2 * steps), 0, 0)])

        only_decodes = role is Role.DECODE and Role.PREFILL in self._misses
        loads = np.zeros(self._windows)
        for each in self._day.requests:
            loads[int(each.time // self._window)] += (
                each.prompt_tokens * each.output_tokens
                if only_decodes
                else prompt_seconds(each.prompt_tokens)
            )
        return loads

    def _sizes_of(self, outcome: Outcome) -> Schedule:
        """Each window's fewest groups."""
        times, *ranks = np.array(outcome.sizes).T
        rows = np.searchsorted(times, np.arange(self._windows * self._window), "right") - 1
        fewest = {
            role: each[rows].reshape(self._windows, -1).min(1) for role, each in zip(Role, ranks, strict=True)
        }
        return {
            role: [max(int(each) // self._deployment.section(role).ranks, 1) for each in fewest[role]]
            for role in self._misses
        }

    def _scheduled(self, schedule: Schedule) -> Deployment:
        """A `target` policy whose setpoint is never reached follows the scheduled minimums alone."""
        edges = [time(*divmod(n * self._window // 60 % 1440, 60)) for n in range(self._windows + 1)]
        periods = [
            SchedulePeriod(
                start=edges[n], end=edges[n + 1], **{role.value: schedule[role][n] for role in schedule}
            )
            for n in range(self._windows)
        ]
        policy = {
            "policy": "target",
            "schedule": tuple(periods),
            "switch_roles": False,
            "shrink": ShrinkSection(after=0, cooldown=0, step=1000),
            **{role.value: RoleScaling(hold=Setpoints(concurrency=1e9)) for role in schedule},
        }
        keys = {
            role.value: self._deployment.section(role).model_copy(update={"groups": groups[0]})
            for role, groups in schedule.items()
        }
        autoscaling = self._deployment.autoscaling.model_copy(update=policy)
        return self._deployment.model_copy(update={**keys, "autoscaling": autoscaling})

    def _note(self, schedule: Schedule, outcome: Outcome) -> None:
        targets = self._deployment.autoscaling.targets
        late = ~(outcome.first_token <= (targets.ttft_p95 or math.inf))
        slow = outcome.inter_token > (targets.itl_p95 or math.inf)
        missed = {Role.PREFILL: late & ~slow, Role.DECODE: slow if Role.PREFILL in schedule else late | slow}
        windows = (outcome.arrivals // self._window).astype(int)
        for role, sizes in schedule.items():
            counts = np.bincount(windows, missed[role], self._windows)
            for noted, groups, count in zip(self._misses[role], sizes, counts, strict=True):
                noted[groups] = count

    def _with_guesses(self, role: Role) -> list[Misses]:
        """Adds the sizes next to those tried, with the miss rate of other windows at such a load per group."""
        windows = list(zip(self._misses[role], self._loads[role], self._requests, strict=True))
        loads, rates = np.array(
            [
                (load / groups, count / total)
                for noted, load, total in windows
                for groups, count in noted.items()
            ]
        ).T
        return [
            {
                groups: total * rates[np.abs(loads - load / groups).argsort()[:_NEIGHBOURS]].mean()
                for groups in range(max(min(noted) - 2, 1), max(noted) + 2)
                if load / groups <= _MAX_EXTRAPOLATION * loads.max()
            }
            | noted
            for noted, load, total in windows
        ]

    def _within_budget(self) -> Schedule:
        """Bisects for the lowest price of a miss, in GPU-seconds, at which the misses fit the error budget."""
        options = {role: self._with_guesses(role) for role in self._misses}
        low, high = 1e-3, 1e6
        while high > 1.001 * low:
            price = math.sqrt(low * high)
            misses = sum(
                window[groups]
                for role, windows in options.items()
                for window, groups in zip(windows, self._cheapest_path(role, windows, price), strict=True)
            )
            low, high = (low, price) if misses <= _BUDGET * len(self._day.requests) else (price, high)
        return {role: self._cheapest_path(role, windows, high) for role, windows in options.items()}

    def _cheapest_path(self, role: Role, windows: list[Misses], price: float) -> list[int]:
        """Dynamic programming over the windows, since growing costs a start."""
        ranks = self._deployment.section(role).ranks
        start = self._deployment.autoscaling.start_time or self._hardware.start_seconds
        paths: list[tuple[float, list[int]]] = [(0.0, [])]
        for window in windows:
            paths = [
                min(
                    (
                        cost
                        + ranks * (groups * self._window + start * max(groups - (path or [groups])[-1], 0))
                        + price * misses,
                        [*path, groups],
                    )
                    for cost, path in paths
                )
                for groups, misses in window.items()
            ]
        return min(paths)[1]
