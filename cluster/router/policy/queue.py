"""The requests that wait in the router."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from operator import attrgetter

from crossfeed.cluster.router.policy.flight import Flight

_rank = attrgetter("rank")


class Queue:
    """By priority and then by arrival, so a stream that lost its replica is ahead of those that came later."""

    def __init__(self) -> None:
        self._lines: dict[str, list[Flight]] = {}  # by model, so that one without groups blocks no other

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def __iter__(self) -> Iterator[Flight]:
        return iter([flight for line in self._lines.values() for flight in line])

    def add(self, flight: Flight, now: float) -> None:
        flight.held_since = now
        insort(self._lines.setdefault(flight.order.model_id, []), flight, key=_rank)

    def remove(self, flight: Flight) -> None:
        if flight.held_since is not None:
            flight.held_since = None
            line = self._lines[flight.order.model_id]
            del line[bisect_left(line, flight.rank, key=_rank)]
            if not line:
                del self._lines[flight.order.model_id]

    def serve(self, start: Callable[[Flight, int], bool]) -> None:
        """Offers each line's flights in turn, up to a new one that cannot start.

        It may pass suspects that wait to be isolated, but must leave room for as many as `start` is told.
        """
        for line in list(self._lines.values()):
            passed, blocked = 0, set()
            while passed < len(line):
                flight = line[passed]
                kind = flight.isolated, flight.must_stay_whole  # hundreds may wait for the same thing
                if flight.losses and (kind in blocked or not start(flight, 0)):
                    blocked.add(kind)
                    passed += 1
                elif flight.losses or start(flight, passed):
                    self.remove(flight)
                else:
                    break

    def least_deserving(self) -> Flight | None:
        """Of those that never started. One that has is never dropped for overload."""
        lasts = (next((f for f in reversed(line) if not f.attempts), None) for line in self._lines.values())
        return max(filter(None, lasts), key=_rank, default=None)

    def longest_wait(self, now: float) -> float:
        """Of the flights that are next in line."""
        starts = (line[0].held_since for line in self._lines.values())
        return now - min((start for start in starts if start is not None), default=now)
