"""Workers that cost next to nothing: at each beat, every request gets one token.

They wait for a whole batch of streams, so that all of them run together.
"""

import asyncio
import json
import queue
import time
from multiprocessing.connection import Connection
from threading import Thread

import uvloop
from aiohttp import web

from crossfeed.core.protocol.channels import LOOPBACK
from crossfeed.core.protocol.events import (
    EngineOutputs,
    Event,
    Finished,
    FinishReason,
    Logprobs,
    PackedLogprobs,
    PromptLogprobs,
    TokenOutput,
)
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.workers.engine import OutputCallback
from crossfeed.workers.server import ReplicaServer

_FIRST_TOKEN, _CLOCK_MILLISECONDS = 1000, 40_000


def token_for_now() -> int:
    """A token's id says when it was made."""
    return _FIRST_TOKEN + int(time.monotonic() * 1000) % _CLOCK_MILLISECONDS


def age_in_milliseconds(token: int) -> int:
    return (token_for_now() - token) % _CLOCK_MILLISECONDS


def _until_next_beat(rate: float) -> float:
    return -time.monotonic() % (1 / rate)


def _logprobs(count: int | None) -> Logprobs | None:
    return None if count is None else Logprobs(-1 / 3, [(_FIRST_TOKEN + n, -n / 7) for n in range(count)])


class Metronome:
    def __init__(self, rate: float, streams: int, arrived: list[int]) -> None:
        self._rate, self._streams, self._arrived = rate, streams, arrived
        self._new: queue.Queue[EngineRequest] = queue.Queue()
        self._cancelled: queue.Queue[int] = queue.Queue()

    def submit(self, request: EngineRequest) -> None:
        self._new.put(request)
        self._arrived.append(request.id)

    def cancel(self, request_id: int) -> None:
        self._cancelled.put(request_id)

    def run(self, report: OutputCallback) -> None:
        left: dict[int, int] = {}
        logprobs: dict[int, Logprobs | None] = {}
        while True:
            time.sleep(_until_next_beat(self._rate))
            if len(self._arrived) % self._streams:
                continue
            events: list[Event] = []
            cancelled = [self._cancelled.get() for _ in range(self._cancelled.qsize())]
            for request in [self._new.get() for _ in range(self._new.qsize())]:
                left[request.id] = request.sampling.max_tokens
                logprobs[request.id] = _logprobs(request.sampling.logprobs)
                if entry := _logprobs(request.sampling.prompt_logprobs):
                    rows = [entry.pack()] * (len(request.tokens) - 1)
                    events.append(PromptLogprobs(request.id, PackedLogprobs(rows)))
            for request_id in cancelled:
                left.pop(request_id, None)
            token = token_for_now()
            events += [TokenOutput(request_id, token, logprobs[request_id]) for request_id in left]
            events += [
                Finished(request_id, FinishReason.LENGTH) for request_id in left if left[request_id] == 1
            ]
            left = {request_id: tokens - 1 for request_id, tokens in left.items() if tokens > 1}
            if events:
                report(EngineOutputs(events))


def serve_replicas(count: int, rate: float, streams: int, parent: Connection) -> None:
    arrived: list[int] = []
    servers = [ReplicaServer(Metronome(rate, streams, arrived), LOOPBACK) for _ in range(count)]
    parent.send([server.address for server in servers])
    for server in servers:
        Thread(target=server.serve, daemon=True).start()
    parent.recv()


def serve_completions(rate: float, streams: int, parent: Connection) -> None:
    """The same as an OpenAI server, for a router that speaks HTTP to its workers."""
    choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": None}
    chunk = {
        "id": "cmpl-" + 32 * "0",
        "object": "text_completion",
        "created": 0,
        "model": "m",
        "choices": [choice],
    }
    event = b"data: " + json.dumps(chunk).encode() + b"\n\n"
    beat, arrived = asyncio.Event(), []

    async def complete(request: web.Request) -> web.StreamResponse:
        tokens = (await request.json())["max_tokens"]
        arrived.append(tokens)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(tokens):
            await beat.wait()
            await response.write(event)
        await response.write(b"data: [DONE]\n\n")
        return response

    async def health(request: web.Request) -> web.Response:
        return web.Response()

    async def main() -> None:
        app = web.Application()
        app.add_routes([web.post("/v1/completions", complete), web.get("/health", health)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, LOOPBACK, 0, backlog=4096).start()
        parent.send(f"http://{LOOPBACK}:{runner.addresses[0][1]}")
        while True:
            await asyncio.sleep(max(_until_next_beat(rate), 0.002))
            if not len(arrived) % streams:
                beat.set()
                beat.clear()

    uvloop.run(main())
