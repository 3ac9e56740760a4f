"""A flight as its reader sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence

from crossfeed.cluster.router import metrics
from crossfeed.cluster.router.frontend.backend import TokenDelta, TTFTBreakdown
from crossfeed.cluster.router.policy.flight import Flight
from crossfeed.core.protocol.events import FinishReason, Logprobs
from crossfeed.proto.inference_pb2 import Route


class Stream:
    def __init__(self, flight: Flight, resume: Callable[[Flight], None]) -> None:
        self._flight = flight
        self._resume = resume
        self.news = asyncio.Event()
        self.read = len(flight.order.answer)  # tokens of the answer
        self.begun = False  # it has given the reader a token
        self.paused = False  # until the reader catches up

    @property
    def route(self) -> Route:
        flight = self._flight
        return Route(
            prefill_replica=flight.prefill_replica,
            decode_replica=flight.decode_replica,
            kv_transfer_bytes=flight.transfer_bytes,
            kv_transfer_seconds=flight.transfer_seconds,
        )

    @property
    def cached_tokens(self) -> int:
        return self._flight.cached_tokens or 0

    @property
    def prompt_logprobs(self) -> Sequence[Logprobs]:
        return self._flight.prompt_logprobs or ()

    @property
    def first_token(self) -> TTFTBreakdown:
        return self._flight.first_token

    @property
    def failovers(self) -> int:
        return self._flight.failovers

    async def __aiter__(self) -> AsyncIterator[TokenDelta]:
        flight, previous_at = self._flight, None
        while True:
            await self.news.wait()
            self.news.clear()
            ending = flight.ending
            token_ids, self.read = flight.answer[self.read :], len(flight.answer)
            logprobs, flight.logprobs = flight.logprobs, []
            if token_ids:
                if previous_at is not None:
                    metrics.INTER_TOKEN.observe((flight.last_token_at - previous_at) / len(token_ids))
                self.begun, previous_at = True, flight.last_token_at
            if isinstance(ending, FinishReason):
                yield TokenDelta(token_ids, logprobs, ending)
                return
            if token_ids:
                yield TokenDelta(token_ids, logprobs, None)
            if ending:
                raise ending
            if self.paused and self.read == len(flight.answer):
                self.paused = False
                self._resume(flight)
