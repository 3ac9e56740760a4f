"""The order in which requests that wait in the router are started."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum, auto

from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.core.scheduler.fair_queue import FairQueue, TenantAccount


class StartResult(Enum):
    STARTED = auto()
    TENANT_MUST_WAIT = auto()  # a tenant that has had no more tokens may still overfill a replica
    ALL_MUST_WAIT = auto()


class RequestQueue:
    """Fair among tenants. Within a tenant it is by priority and arrival, so a failed-over request keeps its place."""

    def __init__(self) -> None:
        # So that a model without groups blocks no other.
        self._by_model: dict[str, FairQueue[ChildRequest]] = defaultdict(FairQueue)

    def __len__(self) -> int:
        return sum(map(len, self._by_model.values()))

    def __iter__(self) -> Iterator[ChildRequest]:
        return (request for queue in self._by_model.values() for request in queue)

    def open_account(self, request: ChildRequest) -> None:
        request.account = self._by_model[request.model_id].open(request.tenant)

    def close_account(self, request: ChildRequest) -> None:
        queue = self._by_model[request.model_id]
        queue.close(request.tenant)
        if not queue.accounts:
            del self._by_model[request.model_id]

    def add(self, request: ChildRequest, now: float) -> None:
        request.queued_at = now
        self._by_model[request.model_id].add(request)

    def remove(self, request: ChildRequest) -> None:
        if request.queued_at is not None:
            request.queued_at = None
            self._by_model[request.model_id].remove(request)

    def schedule(self, try_start: Callable[[ChildRequest, int], StartResult]) -> None:
        """Offers each model's requests in order, until none can start. `try_start` removes those that do.

        A poison candidate that must wait is skipped, and `try_start` is told how many to leave room for.
        """
        for queue in filter(None, self._by_model.values()):
            skipped = 0
            blocked_needs: set[object] = set()  # for all tenants, or paired with one
            blocked_tenants: set[TenantAccount] = set()
            first_blocked = None
            for request in queue.in_order(blocked_tenants):
                turn = -request.level, request.account.virtual_tokens
                if first_blocked and turn > first_blocked:
                    break
                needs = request.needs_isolation, request.needs_colocation  # hundreds may wait for the same
                if not request.lost_groups:
                    if (result := try_start(request, skipped)) is StartResult.ALL_MUST_WAIT:
                        break
                    if result is StartResult.TENANT_MUST_WAIT:
                        blocked_tenants.add(request.account)
                        first_blocked = turn
                elif needs in blocked_needs or (needs, request.account) in blocked_needs:
                    skipped += 1
                elif (result := try_start(request, 0)) is not StartResult.STARTED:
                    blocked_needs.add(
                        needs if result is StartResult.ALL_MUST_WAIT else (needs, request.account)
                    )
                    skipped += 1

    def to_drop(self) -> ChildRequest | None:
        """The request to drop under overload: the last of the tenant that has most waiting, for its weight.

        A lower level is dropped first. A request that has had an attempt is never dropped.
        """
        lasts = (
            next((request for request in reversed(account.waiting) if not request.num_attempts), None)
            for queue in self._by_model.values()
            for account in queue.backlogged
        )
        return max(
            filter(None, lasts),
            key=lambda last: (-last.level, len(last.account.waiting) / last.account.weight, last.sort_key[1]),
            default=None,
        )

    def longest_wait(self, now: float) -> float:
        """The longest wait so far among the requests that are next for their model and tenant."""
        starts = (head.queued_at for queue in self._by_model.values() for head in queue.heads())
        return now - min((start for start in starts if start is not None), default=now)
