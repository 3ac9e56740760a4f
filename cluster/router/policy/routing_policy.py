"""Where an attempt runs: disaggregated, on a prefill replica and then a decode replica, or colocated on decode."""

from itertools import chain
from typing import NamedTuple

from crossfeed.cluster.router.policy.cache_index import Prefix
from crossfeed.cluster.router.policy.peer_prefix import PrefixPeer, find_prefix_peer
from crossfeed.cluster.router.policy.poison_requests import PoisonDetector
from crossfeed.cluster.router.policy.replica_registry import Pool, ReplicaEntry, ReplicaRegistry
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.cluster.router.policy.scoring import COMPUTE_WEIGHT, TRANSFER_WEIGHT, Pick, pick
from crossfeed.core.protocol.request import DisaggMode
from crossfeed.core.protocol.roles import GroupState, Role

# A prompt on decode slows every stream there, so decode helps out only if it would be this much quicker.
_LOCAL_ADVANTAGE = 4
# About one step's worth. More would slow decode until it fills, which holds prefill's pages and so its backlog.
_MAX_LOCAL_BACKLOG = 8192
_MAX_FAILED_TRANSFERS = 2


class RoutingDecision(NamedTuple):
    pick: Pick
    mode: DisaggMode
    peer: PrefixPeer | None


class RoutingPolicy:
    def __init__(self, registry: ReplicaRegistry, poison: PoisonDetector) -> None:
        self._registry, self._poison = registry, poison

    def route(
        self, request: ChildRequest, reserved: int, ready_only: bool = False, overfill: bool = False
    ) -> RoutingDecision | None:
        """Chooses where an attempt starts, or None if it must wait. It leaves decode room for `reserved` others."""
        # A new request waits for a draining group's successor. An old model, or a partial output, may get none.
        allow_draining = not ready_only and (
            request.has_token or not self._registry.is_newest(request.model_id)
        )
        decode_pool = self._pool(request, Role.DECODE, allow_draining)
        decodes = list(chain.from_iterable(decode_pool.values()))
        if not _has_room(decodes, reserved + 1, overfill):
            return None

        prefix, always = request.prefix(), Role.PREFILL in self._registry.settings.required_roles
        prefills = self._prefill_replicas(request, decode_pool, allow_draining and always)
        remote, local = self._pick(request, prefills, overfill), None
        is_new = not (request.num_attempts or request.has_token)
        must_disaggregate = always and self._may_disaggregate(request) and (prefills or is_new)
        if not must_disaggregate and (
            remote is None or self._might_be_better_locally(decodes, remote, prefix)
        ):
            local = self._pick(request, decodes, overfill)
        # A stream that must move does not wait for a full prefill, even at the cost of eager steps.
        if local and (remote or (is_new and prefills)) and not _may_run_locally(local, len(prefix.tokens)):
            local = self._pick(request, [r for r in decodes if r.group.spec.has_prompt_graphs], overfill)
        if local and (remote is None or self._is_better_locally(local, remote, len(prefix.tokens))):
            return RoutingDecision(local, DisaggMode.WHOLE, self._peer(request, local))
        return remote and RoutingDecision(remote, DisaggMode.PREFILL, self._peer(request, remote))

    def route_decode(self, source: ReplicaEntry, prefix: Prefix) -> Pick | None:
        """Chooses a prefill's decode replica. Room was reserved when the attempt began, so even a full one takes it."""
        spec = source.group.spec
        for state in (GroupState.READY, GroupState.DRAINING):
            replicas = self._registry.pool(spec.model_id, Role.DECODE, state).get(spec.transfer_format, [])
            if spec.role is Role.DECODE:  # it has switched since
                replicas = [replica for replica in replicas if replica is not source]
            if replicas:
                return pick(replicas, prefix, TRANSFER_WEIGHT) or pick(
                    replicas, prefix, TRANSFER_WEIGHT, overfill=True
                )
        return None

    def _peer(self, request: ChildRequest, chosen: Pick) -> PrefixPeer | None:
        """The peer to fetch a prefix from. After a failure, which may have been a peer's, there is none."""
        if request.retries:
            return None
        return find_prefix_peer(self._registry, chosen, request.prefix(), self._registry.settings.peer_pull)

    def _pick(self, request: ChildRequest, replicas: list[ReplicaEntry], overfill: bool) -> Pick | None:
        if overfill:
            replicas = [replica for replica in replicas if replica.room(overfill)]
        return pick(self._allowed(request, replicas), request.prefix(), COMPUTE_WEIGHT, overfill)

    def _allowed(self, request: ChildRequest, replicas: list[ReplicaEntry]) -> list[ReplicaEntry]:
        if not request.lost_groups:
            return replicas
        groups = {group for group in {r.group for r in replicas} if self._poison.allows(request, group)}
        return [replica for replica in replicas if replica.group in groups]

    def _pool(self, request: ChildRequest, role: Role, allow_draining: bool) -> Pool:
        ready = self._registry.pool(request.model_id, role)
        if ready or not allow_draining:
            return ready
        return self._registry.pool(request.model_id, role, GroupState.DRAINING)

    def _may_disaggregate(self, request: ChildRequest) -> bool:
        return (
            self._registry.settings.remote_prefill != "never"
            and not request.missing_to_resume
            and request.retries < _MAX_FAILED_TRANSFERS
            and not request.needs_colocation
        )

    def _prefill_replicas(
        self, request: ChildRequest, decode_pool: Pool, allow_draining: bool
    ) -> list[ReplicaEntry]:
        if not self._may_disaggregate(request):
            return []
        pool = self._pool(request, Role.PREFILL, allow_draining)
        prefills = list(
            chain.from_iterable(
                pool[transfer_format] for transfer_format in pool if transfer_format in decode_pool
            )
        )
        if request.failed_prefill:
            return [replica for replica in prefills if replica.group.spec.name != request.failed_prefill]
        return prefills

    def _might_be_better_locally(self, replicas: list[ReplicaEntry], remote: Pick, prefix: Prefix) -> bool:
        """A quick test with one lookup in each cache, which usually spares scoring the decode replicas."""
        if remote.replica.backlog > self._registry.settings.spill_tokens:
            return True
        last_needed = max(len(prefix.tokens) - self._registry.settings.local_prefill_tokens - 1, 0)
        for replica in replicas:
            if replica.cache.keys and (keys := prefix[replica.paging]):
                page = last_needed // replica.page_size
                if page < len(keys) and keys[page] in replica.cache.keys:
                    return True
        return False

    def _is_better_locally(self, local: Pick, remote: Pick, length: int) -> bool:
        cached = _reusable_tokens(local)
        uncached = length - cached
        is_short = uncached <= self._registry.settings.local_prefill_tokens
        if cached and is_short and local.replica.stays_in_graph(cached, uncached):
            return True
        backlog, local_backlog = remote.replica.backlog, local.replica.backlog + uncached
        return (
            backlog > self._registry.settings.spill_tokens
            and local_backlog <= _MAX_LOCAL_BACKLOG
            and _LOCAL_ADVANTAGE * local_backlog < backlog + length - remote.cached_tokens
        )


def _reusable_tokens(local: Pick) -> int:
    """Pages that decode pulled come without a state snapshot, so with ring buffers it might compute them all."""
    return 0 if local.replica.group.spec.has_ring_buffers else local.cached_tokens


def _may_run_locally(local: Pick, length: int) -> bool:
    cached = _reusable_tokens(local)
    return local.replica.group.spec.has_prompt_graphs or local.replica.stays_in_graph(cached, length - cached)


def _has_room(replicas: list[ReplicaEntry], requests: int, overfill: bool) -> bool:
    for replica in replicas:
        requests -= replica.room(overfill)
        if requests <= 0:
            return True
    return False
