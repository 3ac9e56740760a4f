"""Moves work off draining groups, a little at a time, so that the groups that take it keep their pace."""

from crossfeed.cluster.router.policy.attempts import Attempts
from crossfeed.cluster.router.policy.flight import Attempt, Flight
from crossfeed.cluster.router.policy.replica_registry import GroupEntry, ReplicaRegistry
from crossfeed.cluster.router.policy.routing_policy import RoutingPolicy
from crossfeed.core.protocol.roles import GroupState, Role

_MOVES_PER_REPLICA = 4  # under way at once, for each ready decode replica


class Migrator:
    def __init__(self, fleet: ReplicaRegistry, placer: RoutingPolicy, attempts: Attempts) -> None:
        self._fleet, self._placer, self._attempts = fleet, placer, attempts
        self._under_way: list[tuple[Flight, Attempt | None]] = []

    def move_some(self) -> None:
        fleet = self._fleet
        self._under_way = [(f, a) for f, a in self._under_way if a and f.attempt is a and a.tokens < 2]
        draining = {
            group
            for group in fleet.groups.values()
            if group.spec.state is GroupState.DRAINING and fleet.pool(group.spec.model_id, group.spec.role)
        }
        if not draining:
            return
        full: set[str] = set()  # models
        for flight in [f for f in self._attempts.flights.values() if _movable_from(f) in draining]:
            model_id = flight.order.model_id
            most = _MOVES_PER_REPLICA * fleet.count(model_id, Role.DECODE)
            if model_id in full or len(self._under_way) >= most:
                continue
            if placement := self._placer.place(flight, ready_only=True):
                self._attempts.withdraw(flight)
                self._attempts.start(flight, placement)
                self._under_way.append((flight, flight.attempt))
            elif not flight.losses:
                full.add(model_id)


def _movable_from(flight: Flight) -> GroupEntry | None:
    """A prompt that has begun, and a transfer, end where they are: moving them would only waste the work."""
    attempt = flight.attempt
    if attempt is None or not flight.can_restart or flight.complete or (leg := attempt.computing) is None:
        return None
    if flight.max_tokens < attempt.max_tokens:  # it would be cut short elsewhere
        return None
    return leg.replica.group if attempt.tokens or attempt.admitted_at is None else None
