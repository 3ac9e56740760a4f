"""Finds a request that kills workers, without failing those that were only beside it.

A request that a lost group was computing is a suspect until it decodes again, unless the group accused others.
A second loss convicts it only if no other suspect was there. So those that can have caused the first are isolated:
each is tried again as the one suspect in its group. After a second loss all are.
"""

import random
from collections.abc import Collection, Mapping

from crossfeed.cluster.router.policy.flight import Flight, Leg
from crossfeed.cluster.router.policy.replica_registry import GroupEntry, ReplicaEntry, ReplicaRegistry

_FEW = 4  # so few wait little in turn, and are isolated whatever the loss was
_MAX_LOSSES = 5  # alone or not
_HESITATION_TICKS = 2, 5  # a single one may pass at once
# Groups that go together, as with a node, are noticed this far apart. A request may be sent to one in between.
_SAME_FAILURE_SECONDS = 2.0


def blame(
    group: GroupEntry, crashed: Collection[ReplicaEntry], legs: Mapping[Flight, Leg], now: float
) -> list[Flight]:
    """Notes a group's loss on the flights that it was computing, and returns those to fail.

    The fault began on one of `crashed`. None did if the group fell silent, which a request does not cause.
    """
    accused = [flight for flight in legs if flight.attempt and flight.attempt.non_finite_logits]
    computed = accused or [
        f for f in legs if _had_begun(f) or not f.losses or now - f.lost_at > _SAME_FAILURE_SECONDS
    ]
    suspects = [f for f in accused if f.losses] if accused else [f for f in legs if legs[f].suspect]
    only_ours = not any(replica.others.poison_candidates for replica in group.replicas)
    alone = len(suspects) == 1 and (accused or (crashed and only_ours))
    convicted = []
    for flight in computed:
        leg, begun = legs[flight], _had_begun(flight)
        flight.losses += 1
        flight.lost_part, flight.lost_at = leg.part, now
        # A prompt's chunk may be too much for any rank that has its experts.
        likely = begun and (leg.replica in crashed or (bool(crashed) and _is_in_its_prompt(flight)))
        flight.isolated = likely or flight.losses > 1 or len(computed) <= _FEW
        # An attempt that the replica was not heard to begin earns one more try.
        if (alone and flight in suspects and (begun or flight.losses > 2)) or flight.losses >= _MAX_LOSSES:
            convicted.append(flight)
    return convicted


def _had_begun(flight: Flight) -> bool:
    attempt = flight.attempt
    return attempt is not None and (
        attempt.admitted_at is not None or attempt.tokens > 0 or attempt.non_finite_logits
    )


def _is_in_its_prompt(flight: Flight) -> bool:
    return flight.attempt is not None and not flight.attempt.tokens


class Hesitation:
    """Routers that see a group free at the same moment would each isolate a suspect on it. So each waits a little."""

    def __init__(self, fleet: ReplicaRegistry, seed: int) -> None:
        self._fleet, self._random = fleet, random.Random(seed)
        self._has_rivals = False  # at the last loss

    def note_loss(self, lost: GroupEntry) -> None:
        self._has_rivals = any(replica.others.requests for replica in lost.replicas)
        for group in self._fleet.groups.values():
            self.begin(group)

    def begin(self, group: GroupEntry) -> None:
        group.hesitation = self._random.randint(*_HESITATION_TICKS) if self._has_rivals else 0

    def tick(self) -> None:
        for group in self._fleet.groups.values():
            group.hesitation = max(group.hesitation - 1, 0)


def admits(group: GroupEntry, suspect: Flight) -> bool:
    if suspect.isolated:
        return not (
            group.hesitation
            or any(r.own.poison_candidates or r.others.poison_candidates for r in group.replicas)
        )
    return not any(replica.isolated for replica in group.replicas)
