"""Timed bursts of streamed requests."""

import asyncio
import random
import time

from crossfeed import AsyncClient


def random_prompts(count: int, length: int, vocab_size: int = 49000) -> list[list[int]]:
    return [random.choices(range(10, vocab_size), k=length) for _ in range(count)]


def seconds_to_generate(address: str, prompts: list[list[int]], output_len: int) -> float:
    """Sends all the prompts at once, and reads every greedy output to its end, text included."""

    async def burst() -> float:
        async with AsyncClient(address) as client:
            await client.status()
            sampling = {"max_tokens": output_len, "temperature": 0, "ignore_eos": True}
            start = time.perf_counter()
            outputs = await asyncio.gather(*(client.generate(prompt, **sampling) for prompt in prompts))
            seconds = time.perf_counter() - start
        assert all(len(output.token_ids) == output_len for output in outputs)
        return seconds

    return asyncio.run(burst())
