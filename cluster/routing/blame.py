"""Finds a request that kills workers, without failing those that were only beside it.

A request that a lost group was computing is a suspect until it decodes again, unless the group accused others.
A second loss convicts it only if no other suspect was there. So the likeliest are isolated after the first, and all
after the second: each is tried again as the one suspect in its group.
"""

from collections.abc import Sequence

from crossfeed.cluster.routing.fleet import Group
from crossfeed.cluster.routing.flight import Flight

# More would wait too long in turn, after a loss that is nearly always the hardware's. A prompt has no reader yet.
_MOST_STREAMS_IN_TURN, _MOST_PROMPTS_IN_TURN = 4, 32
# Routers can each isolate a suspect on the same group at the same moment, and then neither is ever alone.
_MOST_LOSSES = 5
# Groups that go together, as with a node, are noticed this far apart. A request may be sent to one in between.
_SAME_FAILURE_SECONDS = 2.0


def blame(group: Group, computed: Sequence[Flight], now: float) -> list[Flight]:
    """Notes a group's loss on the flights that it was computing, and returns those to fail."""
    accused = [flight for flight in computed if flight.attempt and flight.attempt.accused]
    computed = accused or [
        f for f in computed if _had_begun(f) or not f.losses or now - f.lost_at > _SAME_FAILURE_SECONDS
    ]
    suspects = sum(flight.losses > 0 for flight in computed)
    alone = suspects == 1 and (accused or not any(replica.others.suspects for replica in group.replicas))
    likeliest = _likeliest(computed)
    convicted = []
    for flight in computed:
        # One token between losses earns one more try: it comes from the prompt, and decoding may be what kills.
        # So does an attempt that the replica was not heard to begin.
        second = flight.losses == 1 and _had_begun(flight) and len(flight.answer) == flight.length_at_loss
        stuck = flight.losses > 1 or second
        flight.losses += 1
        flight.length_at_loss, flight.lost_at = len(flight.answer), now
        flight.isolated = flight.losses > 1 or flight in likeliest
        if (alone and stuck) or flight.losses >= _MOST_LOSSES:
            convicted.append(flight)
    return convicted


def _likeliest(suspects: Sequence[Flight]) -> Sequence[Flight]:
    if len(suspects) <= _MOST_STREAMS_IN_TURN:
        return suspects
    prompts = [f for f in suspects if _had_begun(f) and f.attempt and not f.attempt.tokens]
    return prompts if len(prompts) <= _MOST_PROMPTS_IN_TURN else []


def _had_begun(flight: Flight) -> bool:
    attempt = flight.attempt
    return attempt is not None and (attempt.admitted_at is not None or attempt.tokens > 0 or attempt.accused)


def admits(group: Group, suspect: Flight) -> bool:
    if suspect.isolated:
        return not any(replica.own.suspects or replica.others.suspects for replica in group.replicas)
    return not any(replica.isolated for replica in group.replicas)
