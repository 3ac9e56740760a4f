"""Joins a stream's tokens into one message when, and only when, the router falls behind."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import islice

# Of the event loop. gRPC takes in one new call in two or three turns, so long turns would starve new requests.
_STREAMS_PER_TURN = 4
_LATE_SECONDS = 0.025
_MAX_WAIT_SECONDS = 0.25
_MAX_JOINED = 32  # on average, however late the updates are
_POLL_SECONDS = 0.002
_MAX_SILENCE_SECONDS = 0.05  # few streams earn few turns, and are not what makes the router late


class OutputCoalescer:
    """Wakes the streams that have new tokens, in order, but first lets the router catch up with the replicas.

    A message costs the same whether it has one token or ten. Without this, the replicas' updates would queue up
    unread behind the messages to clients, and each token would still cost a message.
    """

    def __init__(self) -> None:
        self._due: dict[Callable[[], None], None] = {}
        self._arrivals = 0  # that have not yet earned a wake-up
        self._late: set[object] = set()
        self._late_until = 0.0  # a late update may be a replica's last
        self._silent_since = 0.0

    def note_delay(self, sender: object, seconds: float) -> None:
        """Notes how long an update waited to be read."""
        if seconds < _LATE_SECONDS:
            self._late.discard(sender)
        else:
            self._late.add(sender)
            until = asyncio.get_running_loop().time() + min(seconds, _MAX_WAIT_SECONDS)
            self._late_until = max(self._late_until, until)

    def wake_soon(self, wakers: Sequence[Callable[[], None]]) -> None:
        if wakers and not self._due:
            self._silent_since = asyncio.get_running_loop().time()
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._due.update(dict.fromkeys(wakers))
        self._arrivals += len(wakers)

    def _take_turn(self) -> None:
        loop = asyncio.get_running_loop()
        if loop.time() >= self._late_until:
            self._late.clear()
        earned, self._arrivals = divmod(self._arrivals, _MAX_JOINED)
        holds_back = self._late and loop.time() - self._silent_since < _MAX_SILENCE_SECONDS
        for wake in list(islice(self._due, earned if holds_back else max(earned, _STREAMS_PER_TURN))):
            self._silent_since = loop.time()
            del self._due[wake]
            wake()
        if self._due:
            loop.call_later(_POLL_SECONDS if self._late else 0, self._take_turn)
