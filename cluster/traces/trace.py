"""A trace: when requests came, how long they were, and which prefixes they shared."""

import hashlib
from array import array
from typing import NamedTuple

import numpy as np


class TraceRequest(NamedTuple):
    time: float  # seconds after the first request
    prompt_tokens: int
    output_tokens: int  # at least 1
    blocks: tuple[int, ...] = ()  # hash ids of the prompt's first blocks; equal ids mean equal prefixes


class Trace(NamedTuple):
    requests: list[TraceRequest]  # in order of time; never empty
    block_tokens: int = 512
    started: float = 0.0  # seconds since 1970, if the trace has dates

    def faster(self, speed: float) -> "Trace":
        return self._replace(
            requests=[request._replace(time=request.time / speed) for request in self.requests]
        )

    def excerpts(self, seconds: float, every: int) -> "Trace":
        """Keeps one in `every` windows of `seconds`, and closes the gaps between them."""
        requests = []
        for request in self.requests:
            span, skipped = divmod(int(request.time // seconds), max(every, 1))
            if not skipped:
                requests.append(request._replace(time=span * seconds + request.time % seconds))
        return self._replace(requests=requests)

    def busiest(self, requests: int, seconds: float) -> "Trace":
        """The span with the most tokens, among those that last `seconds` and on average hold as many `requests`."""
        times = np.array([request.time for request in self.requests])
        span = max(seconds, times[-1] * requests / len(times))
        if span >= times[-1]:
            return self
        tokens = np.cumsum([0, *(request.prompt_tokens + request.output_tokens for request in self.requests)])
        ends = np.searchsorted(times, times + span, side="right")
        first = int((tokens[ends] - tokens[:-1]).argmax())
        start = self.requests[first].time
        chosen = [
            request._replace(time=request.time - start) for request in self.requests[first : ends[first]]
        ]
        return Trace(chosen, self.block_tokens, self.started + start)

    def plain_prompt(self, index: int) -> "array[int]":
        """A cheaper `prompt`, for a caller that only compares prefixes: each block is one token, repeated."""
        request, tokens = self.requests[index], array("i")
        for name in request.blocks:
            tokens += array("i", [hash((name, 1)) % 2**31]) * self.block_tokens
        tokens += array("i", [-1 - index]) * (request.prompt_tokens - len(tokens))
        return tokens[: request.prompt_tokens]

    def prompt(self, index: int, token_ids: range) -> "array[int]":
        """Random tokens for a request, which share prefixes with other requests as the hash ids say."""
        request = self.requests[index]
        named = request.blocks[: -(-request.prompt_tokens // self.block_tokens)]
        own_tokens = max(request.prompt_tokens - len(named) * self.block_tokens, 0)
        noise = [hashlib.shake_128(b"block %d" % name).digest(4 * self.block_tokens) for name in named]
        noise.append(hashlib.shake_128(b"request %d" % index).digest(4 * own_tokens))
        draws = np.frombuffer(b"".join(noise), np.uint32, request.prompt_tokens)
        return array("i", (draws % len(token_ids) + token_ids.start).astype(np.int32).tobytes())
