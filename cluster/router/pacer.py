"""Keeps the router's messages to clients at a rate that one core can send."""

import asyncio

# A message costs the same whether it has one token or ten.
_MESSAGES_PER_SECOND = 10_000


class Pacer:
    """Wakes the streams that have new tokens, all together, and no sooner than the last round allows.

    A few streams get each token at once. Hundreds get several per message, where otherwise the replicas'
    updates would queue up unread and every stream would fall behind.
    """

    def __init__(self) -> None:
        self._due: set[asyncio.Event] = set()
        self._next_round = 0.0

    def wake_soon(self, stream: asyncio.Event) -> None:
        if not self._due:
            loop = asyncio.get_running_loop()
            loop.call_later(max(self._next_round - loop.time(), 0), self._wake_all)
        self._due.add(stream)

    def _wake_all(self) -> None:
        self._next_round = asyncio.get_running_loop().time() + len(self._due) / _MESSAGES_PER_SECOND
        for stream in self._due:
            stream.set()
        self._due.clear()
