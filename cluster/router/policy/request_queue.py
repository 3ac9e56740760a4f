"""The order in which requests that wait in the router are started."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from operator import attrgetter

from crossfeed.cluster.router.policy.request import ChildRequest

_sort_key = attrgetter("sort_key")


class RequestQueue:
    """Sorted by priority and then by arrival, so a request that lost its replica is ahead of later ones."""

    def __init__(self) -> None:
        self._by_model: dict[str, list[ChildRequest]] = {}  # so that a model without groups blocks no other

    def __len__(self) -> int:
        return sum(map(len, self._by_model.values()))

    def __iter__(self) -> Iterator[ChildRequest]:
        return (request for waiting in self._by_model.values() for request in waiting)

    def add(self, request: ChildRequest, now: float) -> None:
        request.queued_at = now
        insort(self._by_model.setdefault(request.model_id, []), request, key=_sort_key)

    def remove(self, request: ChildRequest) -> None:
        if request.queued_at is not None:
            request.queued_at = None
            waiting = self._by_model[request.model_id]
            del waiting[bisect_left(waiting, request.sort_key, key=_sort_key)]
            if not waiting:
                del self._by_model[request.model_id]

    def schedule(self, try_start: Callable[[ChildRequest, int], bool]) -> None:
        """Offers each model's requests in order, until one cannot start. `try_start` removes those that do.

        A poison candidate that must wait is skipped, and `try_start` is told how many to leave room for.
        """
        for waiting in list(self._by_model.values()):
            skipped, blocked = 0, set()
            while skipped < len(waiting):
                request = waiting[skipped]
                needs = request.needs_isolation, request.needs_colocation  # hundreds may wait for the same
                if not request.lost_groups:
                    if not try_start(request, skipped):
                        break
                elif needs in blocked or not try_start(request, 0):
                    blocked.add(needs)
                    skipped += 1

    def last_unstarted(self) -> ChildRequest | None:
        """The request to drop under overload. One that has had an attempt is never dropped."""
        lasts = (
            next((request for request in reversed(waiting) if not request.num_attempts), None)
            for waiting in self._by_model.values()
        )
        return max(filter(None, lasts), key=_sort_key, default=None)

    def longest_wait(self, now: float) -> float:
        """The longest wait so far among the requests that are next for their model."""
        starts = (waiting[0].queued_at for waiting in self._by_model.values())
        return now - min((start for start in starts if start is not None), default=now)
