"""Migrates requests off draining groups, a few at a time, so that the groups that take them keep their ITL."""

from crossfeed.cluster.router.policy.replica_registry import GroupEntry, ReplicaRegistry
from crossfeed.cluster.router.policy.request import AttemptStatus, ChildRequest
from crossfeed.cluster.router.policy.request_table import RequestTable
from crossfeed.cluster.router.policy.routing_policy import RoutingPolicy
from crossfeed.core.protocol.roles import GroupState, Role

_MIGRATIONS_PER_REPLICA = 4  # in progress at once, for each ready decode replica


class Migrator:
    def __init__(self, registry: ReplicaRegistry, policy: RoutingPolicy, table: RequestTable) -> None:
        self._registry, self._policy, self._table = registry, policy, table
        self._in_progress: list[int] = []  # the ids of the new attempts, until they decode

    def step(self) -> None:
        registry, table = self._registry, self._table
        requests = filter(None, map(table.get, self._in_progress))
        self._in_progress = [
            r.id for r in requests if r.attempt and r.attempt.status < AttemptStatus.DECODING
        ]
        draining = {
            group
            for group in registry.groups.values()
            if group.spec.state is GroupState.DRAINING and registry.pool(group.spec.model_id, group.spec.role)
        }
        if not draining:
            return
        full_models: set[str] = set()
        for request in [request for request in table if _migratable_from(request) in draining]:
            model_id = request.model_id
            limit = _MIGRATIONS_PER_REPLICA * registry.count(model_id, Role.DECODE)
            if model_id in full_models or len(self._in_progress) >= limit:
                continue
            if decision := self._policy.route(request, table.awaiting_decode[model_id], ready_only=True):
                table.withdraw(request)
                table.start(request, decision)
                self._in_progress.append(request.id)
            elif not request.lost_groups:
                full_models.add(model_id)


def _migratable_from(request: ChildRequest) -> GroupEntry | None:
    """The group that a request could leave now. Moving a prefill or a KV transfer in progress would waste it."""
    attempt = request.attempt
    if (
        attempt is None
        or attempt.status is AttemptStatus.PREFILLING
        or (replica := attempt.computing_on) is None
    ):
        return None
    would_be_cut_short = request.max_tokens < attempt.max_tokens
    return None if would_be_cut_short or not request.can_restart or request.check_stop() else replica.group
