"""Sends a trace to an endpoint, and times every request."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from crossfeed import CrossfeedError
from crossfeed.cluster.bench.endpoints import BenchEndpoint
from crossfeed.cluster.bench.workload import PromptGenerator
from crossfeed.cluster.traces.trace import Trace


@dataclass(slots=True)
class BenchTiming:
    """One request's times, in seconds. `due` and `sent` count from the run's start, and the others from `sent`."""

    index: int
    due: float
    sent: float
    ttft: float | None = None
    latency: float = 0
    itl: list[float] = field(default_factory=list)  # between the messages that had tokens
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None


async def run(
    endpoint: BenchEndpoint,
    trace: Trace,
    prompts: PromptGenerator,
    concurrency: int | None,
    on_finished: Callable[[BenchTiming], None],
) -> None:
    """Sends each request at its arrival time, or as soon afterwards as fewer than `concurrency` are open."""
    slots = asyncio.Semaphore(concurrency or len(trace.requests))
    start = time.perf_counter()

    async def measure(index: int) -> None:
        request, prompt = trace.requests[index], prompts[index]
        arrivals: list[float] = []
        sent = time.perf_counter()
        timing = BenchTiming(index, request.time, sent - start)
        try:
            counts = await endpoint.send(
                prompt, request.output_tokens, lambda: arrivals.append(time.perf_counter())
            )
            timing.prompt_tokens, timing.output_tokens, timing.cached_tokens = counts
        except CrossfeedError as error:
            timing.error = str(error)
        timing.latency = time.perf_counter() - sent
        if arrivals or timing.error is None:  # one token with no text may come with the finish reason alone
            timing.ttft = arrivals[0] - sent if arrivals else timing.latency
        timing.itl = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
        slots.release()
        on_finished(timing)

    async with asyncio.TaskGroup() as requests:
        for index, request in enumerate(trace.requests):
            await asyncio.sleep(start + request.time - time.perf_counter())
            await slots.acquire()
            requests.create_task(measure(index))
