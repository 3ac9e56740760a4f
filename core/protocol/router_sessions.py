"""A replica's side of its routers' streams: which router owns each request, and what each has yet to be sent."""

from crossfeed.core.protocol.events import (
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
    """One connected router. Its backlog is bounded by its requests' outputs and by the size of the cache."""

    def __init__(self) -> None:
        self.load = RouterLoad()
        self.events: list[Event] = []
        self.sequence_number = 0
        self.kv_events: dict[int, CacheTier] | None = None  # None: a snapshot is due


class RouterSessions:
    def __init__(self) -> None:
        self._load = ReplicaLoad()
        self._cache: dict[int, CacheTier] = {}
        self._sessions: list[RouterSession] = []
        self._owners: dict[int, RouterSession] = {}

    def join(self) -> RouterSession:
        self._sessions.append(session := RouterSession())
        return session

    def leave(self, session: RouterSession) -> list[int]:
        """Removes a session, and returns its requests, which must be cancelled."""
        self._sessions.remove(session)
        request_ids = [request_id for request_id, owner in self._owners.items() if owner is session]
        for request_id in request_ids:
            del self._owners[request_id]
        return request_ids

    def own(self, request_id: int, session: RouterSession) -> None:
        self._owners[request_id] = session

    def disown(self, request_id: int) -> bool:
        """Forgets a request's owner. False if the request has ended already."""
        return self._owners.pop(request_id, None) is not None

    def resend_cache(self, session: RouterSession) -> None:
        session.kv_events = None

    def record(self, outputs: EngineOutputs) -> None:
        self._load = outputs.load or self._load
        for event in outputs.events:
            if owner := self._owners.get(event.request_id):
                owner.events.append(event)
                if isinstance(event, (Finished, Failed)):
                    del self._owners[event.request_id]
        if outputs.cache_changes:
            self._record_cache(dict(outputs.cache_changes))

    def take_update(self, session: RouterSession) -> ReplicaUpdate:
        events, session.events = session.events, []
        loads = [other.load for other in self._sessions if other is not session]
        others = RouterLoad(*map(sum, zip(*loads, strict=True)))
        return ReplicaUpdate(events, self._load, others, self._take_kv_events(session))

    def _record_cache(self, changes: dict[int, CacheTier]) -> None:
        for key, tier in changes.items():
            if tier:
                self._cache[key] = tier
            else:
                self._cache.pop(key, None)
        for session in self._sessions:
            if session.kv_events is not None:
                session.kv_events.update(changes)
                if len(session.kv_events) > 2 * len(self._cache):
                    self.resend_cache(session)  # a snapshot is now shorter

    def _take_kv_events(self, session: RouterSession) -> KVEvents:
        changes, session.kv_events = session.kv_events, {}
        if changes == {}:
            return KVEvents(session.sequence_number)
        session.sequence_number += 1
        if changes is None:
            return KVEvents.of(session.sequence_number, self._cache, snapshot=True)
        return KVEvents.of(session.sequence_number, changes)
