"""Runs the several answers of one HTTP request side by side."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from crossfeed.cluster.router.admission import Job
from crossfeed.cluster.router.generation import Chunk, Generator


def repeat(job: Job, count: int) -> list[Job]:
    """Copies with consecutive seeds, since equal seeds give equal answers."""
    seeds = ((job.sampling.seed + step + 2**63) % 2**64 - 2**63 for step in range(count))
    return [replace(job, sampling=replace(job.sampling, seed=seed)) for seed in seeds]


async def interleave(generator: Generator, jobs: list[Job]) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Yields each chunk with its job's index. If one job fails, or this is closed, all are cancelled."""
    if len(jobs) == 1:  # the usual case needs no task and no queue
        async with aclosing(generator.run(jobs[0])) as chunks:
            async for chunk in chunks:
                yield 0, chunk
        return

    arrivals: asyncio.Queue[tuple[int, Chunk] | Exception] = asyncio.Queue(maxsize=len(jobs))

    async def relay(index: int) -> None:
        try:
            async with aclosing(generator.run(jobs[index])) as chunks:
                async for chunk in chunks:
                    await arrivals.put((index, chunk))
        except Exception as error:
            await arrivals.put(error)

    relays = [asyncio.create_task(relay(index)) for index in range(len(jobs))]
    try:
        unfinished = len(jobs)
        while unfinished:
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            unfinished -= arrival[1].summary is not None
            yield arrival
    finally:
        for task in relays:
            task.cancel()
        await asyncio.wait(relays)
