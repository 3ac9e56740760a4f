"""Sorts reviews into fixed labels, a few at a time, with the asyncio client."""

import asyncio

import crossfeed

REVIEWS = ["Arrived broken, and nobody answers.", "Best kettle I have owned.", "Wonderful, thank you!"]


async def main() -> None:
    prompts = [f"Review: {review}\nThe review is" for review in REVIEWS]
    async with crossfeed.AsyncClient() as client:
        answers = await client.generate_batch(
            prompts, choice=[" positive", " negative"], temperature=0, concurrency=2
        )
    for review, answer in zip(REVIEWS, answers, strict=True):
        print(f"{answer.text.strip()}: {review}")


asyncio.run(main())
