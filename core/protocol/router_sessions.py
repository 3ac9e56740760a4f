"""A replica's side of its routers' streams: whose request is whose, and what each router has yet to hear."""

from collections.abc import Iterable

from crossfeed.core.protocol.request import (
    CacheTier,
    EngineOutputs,
    Event,
    Failed,
    Finished,
    KVEvents,
    ReplicaLoad,
    ReplicaUpdate,
    RouterLoad,
)


class RouterSession:
    """One router. What it has not heard is bounded by its requests' answers and by the size of the cache."""

    def __init__(self) -> None:
        self.share = RouterLoad()
        self.events: list[Event] = []
        self.cache_number = 0
        self.cache_changes: dict[int, CacheTier] | None = None  # None: a snapshot is due


class RouterSessions:
    def __init__(self) -> None:
        self._load = ReplicaLoad()
        self._cache: dict[int, CacheTier] = {}
        self._listeners: list[RouterSession] = []
        self._owners: dict[int, RouterSession] = {}

    def join(self) -> RouterSession:
        self._listeners.append(listener := RouterSession())
        return listener

    def leave(self, listener: RouterSession) -> list[int]:
        """The requests to cancel."""
        self._listeners.remove(listener)
        orphans = [request_id for request_id, owner in self._owners.items() if owner is listener]
        for request_id in orphans:
            del self._owners[request_id]
        return orphans

    def own(self, request_id: int, listener: RouterSession) -> None:
        self._owners[request_id] = listener

    def disown(self, request_id: int) -> bool:
        """False if the request has ended already."""
        return self._owners.pop(request_id, None) is not None

    def resend_cache(self, listener: RouterSession) -> None:
        listener.cache_changes = None

    def record(self, news: EngineOutputs) -> None:
        self._load = news.load or self._load
        for event in news.events:
            if owner := self._owners.get(event.request_id):
                owner.events.append(event)
                if isinstance(event, (Finished, Failed)):
                    del self._owners[event.request_id]
        if news.cache_changes:
            self._record_cache(dict(news.cache_changes))

    def take_update(self, listener: RouterSession) -> ReplicaUpdate:
        events, listener.events = listener.events, []
        others = _total(other.share for other in self._listeners if other is not listener)
        return ReplicaUpdate(events, self._load, others, self._take_cache_news(listener))

    def _record_cache(self, changes: dict[int, CacheTier]) -> None:
        for key, tier in changes.items():
            if tier:
                self._cache[key] = tier
            else:
                self._cache.pop(key, None)
        for listener in self._listeners:
            if listener.cache_changes is not None:
                listener.cache_changes.update(changes)
                if len(listener.cache_changes) > 2 * len(self._cache):
                    self.resend_cache(listener)  # which is now the shorter

    def _take_cache_news(self, listener: RouterSession) -> KVEvents:
        changes, listener.cache_changes = listener.cache_changes, {}
        if changes == {}:
            return KVEvents(listener.cache_number)
        listener.cache_number += 1
        if changes is None:
            return KVEvents.of(listener.cache_number, self._cache, snapshot=True)
        return KVEvents.of(listener.cache_number, changes)


def _total(shares: Iterable[RouterLoad]) -> RouterLoad:
    return RouterLoad(*map(sum, zip(*shares, strict=True)))
