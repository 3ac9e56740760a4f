"""Carries an engine's news from its thread to the server's."""

import asyncio
from collections import deque
from collections.abc import Callable

from crossfeed.core.protocol.events import EngineOutputs, TokenOutput

_GATHER_SECONDS = 0.003


class Outbox:
    """Sending takes the GIL from the engine's thread, so the tokens of very short steps go out together.

    Changes of load and cache wait with them. Any other event goes at once, and so does all news after a pause.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        send: Callable[[EngineOutputs], None],
        gather_seconds: float = _GATHER_SECONDS,
    ) -> None:
        self._loop, self._send, self._gather_seconds = loop, send, gather_seconds
        self._waiting: deque[EngineOutputs] = deque()
        self._gathering = False  # a timer will come for what waits

    def put(self, news: EngineOutputs) -> None:
        """On any thread."""
        self._waiting.append(news)
        if not self._gathering or not all(isinstance(event, TokenOutput) for event in news.events):
            self._loop.call_soon_threadsafe(self.flush)

    def flush(self) -> None:
        """On the loop's thread."""
        if self._waiting and not self._gathering:
            self._gathering = True
            self._loop.call_later(self._gather_seconds, self._end_gathering)
        while self._waiting:
            self._send(self._waiting.popleft())

    def _end_gathering(self) -> None:
        self._gathering = False  # first, so that news which comes too late for this flush wakes the loop
        self.flush()
