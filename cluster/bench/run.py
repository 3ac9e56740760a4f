"""Sends a trace to a target, and times every request."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from crossfeed import CrossfeedError
from crossfeed.cluster.bench.targets import Target
from crossfeed.cluster.bench.workload import Prompts
from crossfeed.cluster.traces.trace import Trace


@dataclass(slots=True)
class Timing:
    """In seconds. `due` and `sent` count from the run's start, and the others from `sent`."""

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
    target: Target, trace: Trace, prompts: Prompts, concurrency: int | None, ended: Callable[[Timing], None]
) -> None:
    """Each request goes at its time, or as soon after it as fewer than `concurrency` are open."""
    slots = asyncio.Semaphore(concurrency or len(trace.requests))
    start = time.perf_counter()

    async def measure(index: int) -> None:
        request, prompt = trace.requests[index], prompts[index]
        arrivals: list[float] = []
        sent = time.perf_counter()
        timing = Timing(index, request.time, sent - start)
        try:
            counts = await target.send(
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
        ended(timing)

    async with asyncio.TaskGroup() as requests:
        for index, request in enumerate(trace.requests):
            await asyncio.sleep(start + request.time - time.perf_counter())
            await slots.acquire()
            requests.create_task(measure(index))
