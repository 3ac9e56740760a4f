"""Timed bursts of streamed requests."""

import asyncio
import random
import time

from crossfeed import AsyncClient


def random_prompts(count: int, length: int, vocab_size: int = 49000) -> list[list[int]]:
    return [random.choices(range(10, vocab_size), k=length) for _ in range(count)]


def seconds_to_answer(address: str, prompts: list[list[int]], answer_length: int) -> float:
    """Sends all the prompts at once, and reads every greedy answer to its end, text included."""

    async def burst() -> float:
        async with AsyncClient(address) as client:
            await client.status()
            sampling = {"max_tokens": answer_length, "temperature": 0, "ignore_eos": True}
            start = time.perf_counter()
            answers = await asyncio.gather(*(client.generate(prompt, **sampling) for prompt in prompts))
            seconds = time.perf_counter() - start
        assert all(len(answer.token_ids) == answer_length for answer in answers)
        return seconds

    return asyncio.run(burst())
