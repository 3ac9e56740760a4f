"""One rank's speed on a GPU in bfloat16, streamed through the router, and the speed of its KV transfer.

python -m benchmarks.gpu_speed [--shape granite-1b] [--only speed|transfer]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.load import random_prompts, seconds_to_answer
from benchmarks.shapes import SHAPES, write_shape
from tests.support.serving import serving

SETTINGS = {"device": "cuda", "limits__max_context": 8192, "cache__prefix_caching": False}


def speed(folder: Path) -> None:
    start = time.perf_counter()
    with serving(folder, "--prefill", "0", limits__memory_fraction=0.85, **SETTINGS) as server:
        print(f"start: {time.perf_counter() - start:.1f} s")

        def run(requests: int, prompt_length: int, answer_length: int) -> float:
            return seconds_to_answer(server.address, random_prompts(requests, prompt_length), answer_length)

        run(64, 1024, 16)
        for batch in (1, 16, 64, 256):
            # The difference leaves 256 decode steps, at a context of about 1,200.
            step = statistics.median((run(batch, 1024, 320) - run(batch, 1024, 64)) / 256 for _ in range(3))
            print(f"decode step, batch {batch}: {step * 1e3:.2f} ms")
        print(
            f"prefill, 32 prompts of 4,096: {32 * 4096 / min(run(32, 4096, 1) for _ in range(3)):,.0f} tokens/s"
        )
        print(f"512 requests, 1,024 in and 256 out: {512 * 256 / run(512, 1024, 256):,.0f} output tokens/s")


def transfer(folder: Path) -> None:
    with serving(folder, "--prefill", "1x1", "--decode", "1x1", **SETTINGS) as server:
        prompts = random_prompts(11, 4096)
        routes = [
            server.client.generate(prompt, max_tokens=2, ignore_eos=True).summary.route for prompt in prompts
        ]
    first, *rates = [route.kv_transfer_bytes / route.kv_transfer_seconds / 1e9 for route in routes]
    print(
        f"KV of a 4,096-token prompt, {routes[0].kv_transfer_bytes / 1e6:.0f} MB: median "
        f"{statistics.median(rates):.1f} GB/s, slowest {min(rates):.1f}; the first, which connects, {first:.1f}"
    )


def main() -> None:
    parts = {"speed": speed, "transfer": transfer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="granite-1b")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write_shape(arguments.shape, Path(folder))
        for name in [arguments.only] if arguments.only else parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
