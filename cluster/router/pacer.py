"""Joins a stream's tokens into one message when, and only when, the router falls behind."""

import asyncio
from itertools import islice

_STREAMS_PER_TURN = 16
_MOST_JOINED = 8  # on average: beyond that, reading the replicas would crowd out the clients


class Pacer:
    """Wakes the streams that have new tokens in order, a few on each turn of the event loop.

    A message costs the same whether it has one token or ten. If all were woken at once, the replicas' updates
    would queue up unread behind them, and each would still cost a message per token. This way the loop reads
    the replicas between turns, and a stream that is still in line gains tokens for free.
    """

    def __init__(self) -> None:
        self._due: dict[asyncio.Event, None] = {}
        self._arrivals = 0  # since the last turn

    def wake_soon(self, stream: asyncio.Event) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._due[stream] = None
        self._arrivals += 1

    def _take_turn(self) -> None:
        count, self._arrivals = max(_STREAMS_PER_TURN, self._arrivals // _MOST_JOINED), 0
        for stream in list(islice(self._due, count)):
            del self._due[stream]
            stream.set()
        if self._due:
            asyncio.get_running_loop().call_soon(self._take_turn)
