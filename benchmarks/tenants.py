"""A quiet tenant's TTFT while another offers ten times the capacity, at the top priority.

    python -m benchmarks.tenants [--prefill 1x1] [--seconds 120]

It serves Granite with default settings, and two API keys. The noisy tenant first keeps a request open for each
slot, which also gives the capacity. The quiet tenant offers a tenth of the capacity. No client retries.
"""

import argparse
import asyncio
import random
import secrets
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.cpu_speed import MODEL
from benchmarks.load import random_prompts
from crossfeed import AsyncClient, ResourceExhaustedError
from tests.support.noisy_neighbor import TOP_PRIORITY
from tests.support.serving import serving

PROMPT_TOKENS, OUTPUT_TOKENS = 32, 16  # means: each length is uniform within half of its mean


class TenantLoad:
    """One tenant's requests, and what became of them."""

    def __init__(self, client: AsyncClient, priority: int = 0) -> None:
        self._client, self._priority = client, priority
        self.ttfts: list[float] = []
        self.sent = self.refused = self.finished = 0

    async def send(self) -> None:
        prompt, output = (round(mean * random.uniform(0.5, 1.5)) for mean in (PROMPT_TOKENS, OUTPUT_TOKENS))
        options = {"max_tokens": output, "ignore_eos": True, "priority": self._priority}
        self.sent, began = self.sent + 1, time.monotonic()
        try:
            async with self._client.stream(random_prompts(1, prompt)[0], **options) as stream:
                await anext(stream)
                self.ttfts.append(time.monotonic() - began)
                await stream.answer()
            self.finished += 1
        except ResourceExhaustedError:
            self.refused += 1

    async def keep_open(self, concurrency: int) -> None:
        async def one_after_another() -> None:
            while True:
                await self.send()

        await asyncio.gather(*(one_after_another() for _ in range(concurrency)))

    async def send_at_rate(self, rate: float, seconds: float = float("inf")) -> None:
        """Sends Poisson arrivals for `seconds`, and waits for their answers."""
        began, arrival = time.monotonic(), 0.0
        async with asyncio.TaskGroup() as requests:
            while (arrival := arrival + random.expovariate(rate)) < seconds:
                await asyncio.sleep(began + arrival - time.monotonic())
                requests.create_task(self.send())


@asynccontextmanager
async def in_background(load: Coroutine[None, None, None], warm_up_seconds: float) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(load)
        await asyncio.sleep(warm_up_seconds)
        yield
        task.cancel()


async def measure(address: str, keys: list[str], slots: int, seconds: float) -> None:
    noisy_client, quiet_client = (AsyncClient(address, api_key=key, retries=0) for key in keys)

    async def report(case: str, noisy: TenantLoad) -> float:
        quiet = TenantLoad(quiet_client)
        await quiet.send_at_rate(capacity / 10, seconds)
        median = statistics.median(quiet.ttfts)
        print(
            f"{case:8} quiet: median TTFT {median:.2f} s, longest {max(quiet.ttfts):.2f} s,",
            f"{quiet.refused} of {quiet.sent} refused; noisy: {noisy.refused} of {noisy.sent} refused",
            flush=True,
        )
        return median

    noisy = TenantLoad(noisy_client)
    async with in_background(noisy.keep_open(slots), seconds / 6):
        before = noisy.finished
        await asyncio.sleep(seconds / 4)
        capacity = (noisy.finished - before) / (seconds / 4)
        print(f"capacity: {capacity:.2f} requests/s in {slots} slots", flush=True)
        full = await report("full", noisy)
    noisy = TenantLoad(noisy_client, TOP_PRIORITY)
    async with in_background(noisy.send_at_rate(10 * capacity), seconds / 4):
        flooded = await report("flooded", noisy)
    print(f"flooded / full: {flooded / full:.2f}")
    await asyncio.gather(noisy_client.aclose(), quiet_client.aclose())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--prefill", default="0")
    parser.add_argument(
        "--slots", type=int, default=32, help="limits.max_running, whose default is 32 on a CPU"
    )
    parser.add_argument(
        "--seconds", type=float, default=120, help="of the quiet tenant's arrivals, in each case"
    )
    options = parser.parse_args()
    keys = [secrets.token_hex(), secrets.token_hex()]
    with tempfile.TemporaryDirectory() as folder:
        (key_file := Path(folder, "keys")).write_text("\n".join(keys))
        flags = ["--prefill", options.prefill, "--decode", "1x1", "--api-key-file", str(key_file)]
        with serving(MODEL, *flags, limits__max_running=options.slots) as server:
            asyncio.run(measure(server.address, keys, options.slots, options.seconds))


if __name__ == "__main__":
    main()
