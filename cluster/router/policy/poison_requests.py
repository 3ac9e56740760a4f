"""Finds and fails a poison request, which crashes workers, without failing the requests that ran beside it.

When a group is lost, each request that it was computing becomes a poison candidate until it decodes again. If the
engine reported non-finite logits, only the requests that had them do. The likely candidates are retried in isolation,
each as the only candidate in its group: those with such logits, those that the crashed replica had admitted, the
group's prompts in progress, and any that has lost two groups. A request fails when a group crashes while it is the
only candidate there, or when it has lost five groups in a row.
"""

import random
from collections.abc import Collection, Mapping

from crossfeed.cluster.router.policy.replica_registry import GroupEntry, ReplicaEntry, ReplicaRegistry
from crossfeed.cluster.router.policy.request import Attempt, AttemptStatus, ChildRequest

_MAX_LOST_GROUPS = 5
_JITTER_TICKS = 2, 5  # a single tick may pass at once
# Groups that fail together, as with a node, are noticed this far apart. A request may be sent to one in between.
_SAME_FAILURE_SECONDS = 2.0


class PoisonDetector:
    def __init__(self, registry: ReplicaRegistry, seed: int) -> None:
        self._registry, self._random = registry, random.Random(seed)
        self._has_other_routers = False  # at the last loss
        self._delays: dict[GroupEntry, int] = {}  # ticks until a request may be isolated there

    def on_group_lost(
        self,
        group: GroupEntry,
        crashed: Collection[ReplicaEntry],
        computing: Mapping[ChildRequest, Attempt],
        now: float,
    ) -> list[ChildRequest]:
        """Marks the requests that a lost group was computing, and returns those to fail.

        The failure began on one of `crashed`, which is empty if the group fell silent: no request causes that.
        """
        self._has_other_routers = any(replica.others.requests for replica in group.replicas)
        for each in self._registry.groups.values():
            self.delay_isolation(each)

        computing = {r: attempt for r, attempt in computing.items() if attempt.non_finite_logits} or computing
        candidates = sum(attempt.poison_candidate for attempt in computing.values())
        candidates += max(replica.others.poison_candidates for replica in group.replicas)
        poison = []
        for request, attempt in computing.items():
            admitted = attempt.status > AttemptStatus.SUBMITTED or attempt.non_finite_logits
            if not admitted and request.lost_groups and now - request.lost_at <= _SAME_FAILURE_SECONDS:
                continue
            request.lost_groups, request.lost_at = request.lost_groups + 1, now
            # A prompt's chunk may be too much for any rank that has its experts.
            in_prefill = attempt.status is AttemptStatus.PREFILLING
            likely = attempt.non_finite_logits or (
                bool(crashed) and admitted and (in_prefill or attempt.first_replica in crashed)
            )
            request.needs_isolation = likely or request.lost_groups > 1
            # Isolation holds only where an attempt starts, so it must start where it may have done harm.
            request.needs_colocation = request.lost_groups > 1 or (likely and attempt.prefill is None)
            # A replica may die before it reports the admission, which earns the request one more try.
            alone = attempt.poison_candidate and candidates == 1 and (admitted or request.lost_groups > 2)
            if (crashed and alone) or request.lost_groups >= _MAX_LOST_GROUPS:
                poison.append(request)
        return poison

    def allows(self, request: ChildRequest, group: GroupEntry) -> bool:
        """Whether a poison candidate may start on the group now."""
        if not request.needs_isolation:
            return not any(replica.isolated for replica in group.replicas)
        return group not in self._delays and not any(
            r.own.poison_candidates or r.others.poison_candidates for r in group.replicas
        )

    def delay_isolation(self, group: GroupEntry) -> None:
        """Adds jitter, since routers that see a group free at the same moment would each isolate a request on it."""
        if self._has_other_routers:
            self._delays[group] = self._random.randint(*_JITTER_TICKS)

    def tick(self) -> None:
        self._delays = {group: ticks - 1 for group, ticks in self._delays.items() if ticks > 1}
