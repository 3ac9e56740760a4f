"""Where an attempt starts: on a prefill replica, or wholly on a decode replica."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

from crossfeed.cluster.deployment.routing import RouterSection
from crossfeed.cluster.router.policy import poison_requests
from crossfeed.cluster.router.policy.cache_index import Prefix
from crossfeed.cluster.router.policy.flight import Flight
from crossfeed.cluster.router.policy.peer_prefix import PrefixPeer, find_prefix_peer
from crossfeed.cluster.router.policy.pick import COMPUTE, PULL, Pick, pick
from crossfeed.cluster.router.policy.replica_registry import Pool, ReplicaEntry, ReplicaRegistry
from crossfeed.core.protocol.request import DisaggMode
from crossfeed.core.protocol.roles import GroupState, Role

# A prompt on decode slows every answer there, so decode helps out only if it would be this much quicker.
_LOCAL_ADVANTAGE = 4
_MAX_FAILED_TRANSFERS = 2


class RoutingDecision(NamedTuple):
    pick: Pick
    part: DisaggMode


class RoutingPolicy:
    def __init__(self, fleet: ReplicaRegistry) -> None:
        self._fleet = fleet
        self.settings = RouterSection()
        self.newest_model = ""
        self.undecided: Counter[str] = Counter()  # attempts that have yet to get a decode replica, by model

    def place(self, flight: Flight, ready_only: bool = False, ahead: int = 0) -> RoutingDecision | None:
        """None if it must wait. It leaves room for `ahead` others."""
        # A new request waits for a draining group's successor. An old model, or half an answer, may get none.
        last_resort = not ready_only and (bool(flight.answer) or flight.order.model_id != self.newest_model)
        decoders = self._pool(flight, Role.DECODE, last_resort)
        replicas = list(chain.from_iterable(decoders.values()))
        if not _has_room(replicas, self.undecided[flight.order.model_id] + ahead + 1):
            return None

        prefix, policy = flight.prefix(), self.settings.remote_prefill
        sources = self._sources(flight, decoders, last_resort and policy == "always")
        remote = pick(_admitting(sources, flight), prefix, COMPUTE)
        if (
            policy == "always"
            and self._may_split(flight)
            and (sources or not (flight.attempts or flight.answer))
        ):
            return RoutingDecision(remote, DisaggMode.PREFILL) if remote else None
        if remote and not self._might_be_better_locally(replicas, remote, prefix):
            return RoutingDecision(remote, DisaggMode.PREFILL)
        local = pick(_admitting(replicas, flight), prefix, COMPUTE)
        if local and (remote is None or self._is_better_locally(local, remote, len(prefix.tokens))):
            return RoutingDecision(local, DisaggMode.WHOLE)
        return RoutingDecision(remote, DisaggMode.PREFILL) if remote else None

    def place_decode(self, source: ReplicaEntry, prefix: Prefix) -> Pick | None:
        """Its room was counted when the attempt began, so even a full replica takes it."""
        spec = source.group.spec
        for state in (GroupState.READY, GroupState.DRAINING):
            replicas = self._fleet.pool(spec.model_id, Role.DECODE, state).get(spec.transfer_format, [])
            if spec.role is Role.DECODE:  # it has switched since
                replicas = [replica for replica in replicas if replica is not source]
            if replicas:
                return pick(replicas, prefix, PULL) or pick(replicas, prefix, PULL, overfill=True)
        return None

    def place_peer_fetch(self, flight: Flight, chosen: Pick) -> PrefixPeer | None:
        """After a failure that may have been a lender's, the prompt is computed."""
        if flight.setbacks:
            return None
        return find_prefix_peer(self._fleet, chosen, flight.prefix(), self.settings.peer_pull)

    def _pool(self, flight: Flight, role: Role, last_resort: bool) -> Pool:
        ready = self._fleet.pool(flight.order.model_id, role)
        if ready or not last_resort:
            return ready
        return self._fleet.pool(flight.order.model_id, role, GroupState.DRAINING)

    def _may_split(self, flight: Flight) -> bool:
        return (
            self.settings.remote_prefill != "never"
            and not flight.lacks
            and flight.setbacks < _MAX_FAILED_TRANSFERS
            and not flight.must_stay_whole
        )

    def _sources(self, flight: Flight, decoders: Pool, last_resort: bool) -> list[ReplicaEntry]:
        if not self._may_split(flight):
            return []
        pool = self._pool(flight, Role.PREFILL, last_resort)
        sources = list(chain.from_iterable(pool[form] for form in pool if form in decoders))
        if flight.failed_source:
            return [replica for replica in sources if replica.group.spec.name != flight.failed_source]
        return sources

    def _might_be_better_locally(self, replicas: list[ReplicaEntry], remote: Pick, prefix: Prefix) -> bool:
        """One look at each cache, which usually spares a second choice."""
        if remote.replica.backlog > self.settings.max_prefill_backlog:
            return True
        last_needed = max(len(prefix.tokens) - self.settings.local_prefill_tokens - 1, 0)
        for replica in replicas:
            if replica.cache.keys and (keys := prefix[replica.paging]):
                page = last_needed // replica.page_size
                if page < len(keys) and keys[page] in replica.cache.keys:
                    return True
        return False

    def _is_better_locally(self, local: Pick, remote: Pick, length: int) -> bool:
        uncached = length - local.cached_tokens
        if local.cached_tokens and uncached <= self.settings.local_prefill_tokens:
            return True
        backlog = remote.replica.backlog
        return (
            backlog > self.settings.max_prefill_backlog
            and _LOCAL_ADVANTAGE * (local.replica.backlog + uncached)
            < backlog + length - remote.cached_tokens
        )


def _has_room(replicas: list[ReplicaEntry], requests: int) -> bool:
    for replica in replicas:
        requests -= max(replica.limit - replica.requests, 0)
        if requests <= 0:
            return True
    return False


def _admitting(replicas: list[ReplicaEntry], flight: Flight) -> list[ReplicaEntry]:
    if not flight.losses:
        return replicas
    groups = {
        group for group in {replica.group for replica in replicas} if poison_requests.admits(group, flight)
    }
    return [replica for replica in replicas if replica.group in groups]
