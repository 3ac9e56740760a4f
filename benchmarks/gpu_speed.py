"""One rank's speed on a GPU in bfloat16, through the router and bare, and the speed of its KV transfer.

python -m benchmarks.gpu_speed [--shape granite-1b] [--parts router transfer bare]
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.bare_engine import BareEngine
from benchmarks.load import random_prompts, seconds_to_answer
from benchmarks.shapes import SHAPES, write_shape
from tests.support.serving import serving

BATCHES = (1, 16, 64, 256)
STEP_TOKENS = 16384  # what vLLM's offline engine takes on this card
SETTINGS = {
    "device": "cuda",
    "dtype": "bfloat16",
    "limits__max_context": 8192,
    "limits__max_step_tokens": STEP_TOKENS,
    "cache__prefix_caching": False,
}


def measure(time_burst) -> None:
    def run(requests: int, prompt_length: int, answer_length: int) -> float:
        return time_burst(random_prompts(requests, prompt_length), answer_length)

    run(64, 1024, 16)
    for batch in BATCHES:
        # The difference leaves 256 decode steps, at a context of about 1,200.
        step = statistics.median((run(batch, 1024, 320) - run(batch, 1024, 64)) / 256 for _ in range(3))
        print(f"  decode step, batch {batch}: {step * 1e3:.2f} ms")
    print(
        f"  prefill, 32 prompts of 4,096: {32 * 4096 / min(run(32, 4096, 1) for _ in range(3)):,.0f} tokens/s"
    )
    print(f"  512 requests, 1,024 in and 256 out: {512 * 256 / run(512, 1024, 256):,.0f} output tokens/s")


def router(folder: Path) -> None:
    start = time.perf_counter()
    with serving(folder, "--prefill", "0", limits__memory_fraction=0.85, **SETTINGS) as server:
        print(f"  start: {time.perf_counter() - start:.1f} s")
        measure(partial(seconds_to_answer, server.address))


def transfer(folder: Path) -> None:
    with serving(folder, "--prefill", "1x1", "--decode", "1x1", **SETTINGS) as server:
        prompts = random_prompts(11, 4096)
        routes = [
            server.client.generate(prompt, max_tokens=2, ignore_eos=True).summary.route for prompt in prompts
        ]
    first, *rates = [route.kv_transfer_bytes / route.kv_transfer_seconds / 1e9 for route in routes]
    print(
        f"  KV of a 4,096-token prompt, {routes[0].kv_transfer_bytes / 1e6:.0f} MB: median "
        f"{statistics.median(rates):.1f} GB/s, slowest {min(rates):.1f}; the first, which connects, {first:.1f}"
    )


def bare(folder: Path) -> None:
    engine = BareEngine(folder, STEP_TOKENS)
    with engine.running() as time_burst:
        measure(time_burst)
    for batch in BATCHES:
        touched = engine.experts_touched(batch)
        floor = engine.decode_floor_seconds(batch, 1216, touched)
        print(f"  batch {batch} touches {touched:.1f} experts a layer, for a floor of {floor * 1e3:.2f} ms")


def main() -> None:
    parts = {"router": router, "transfer": transfer, "bare": bare}  # the last keeps its memory
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="granite-1b")
    parser.add_argument("--parts", choices=parts, nargs="+", default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write_shape(arguments.shape, Path(folder))
        for name in filter(arguments.parts.__contains__, parts):
            print(f"{arguments.shape}, {name}:")
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
