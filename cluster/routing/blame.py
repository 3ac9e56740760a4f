"""Finds a request that kills workers, without failing those that were only beside it.

A request that a lost group was computing is a suspect until it decodes again. A second loss convicts it only
if no other suspect was there. If several were, each is isolated: tried again as the one suspect in its group.
"""

from collections.abc import Sequence

from crossfeed.cluster.routing.fleet import Group
from crossfeed.cluster.routing.flight import Flight

# Prompts in progress are the likeliest cause, so a few are isolated at once. Many would wait too long in turn.
_MOST_ISOLATED_AT_ONCE = 4
# Routers can each isolate a suspect on the same group at the same moment, and then neither is ever alone.
_MOST_LOSSES = 5


def blame(group: Group, computed: Sequence[Flight]) -> list[Flight]:
    """Notes a group's loss on the flights that it was computing, and returns those to fail."""
    suspects = sum(flight.losses > 0 for flight in computed)
    alone = suspects == 1 and not any(replica.others.suspects for replica in group.replicas)
    prompts = [
        f for f in computed if f.attempt and f.attempt.admitted_at is not None and not f.attempt.tokens
    ]
    convicted = []
    for flight in computed:
        # One token between losses earns one more try: it comes from the prompt, and decoding may be what kills.
        stuck = flight.losses > 1 or (flight.losses == 1 and len(flight.answer) == flight.length_at_loss)
        flight.losses += 1
        flight.length_at_loss = len(flight.answer)
        flight.isolated = flight.losses > 1 or (len(prompts) <= _MOST_ISOLATED_AT_ONCE and flight in prompts)
        if (alone and stuck) or flight.losses >= _MOST_LOSSES:
            convicted.append(flight)
    return convicted


def admits(group: Group, suspect: Flight) -> bool:
    if suspect.isolated:
        return not any(replica.own.suspects or replica.others.suspects for replica in group.replicas)
    return not any(replica.isolated for replica in group.replicas)
