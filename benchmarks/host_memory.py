"""The time to the first token of a long prompt: computed, from host memory, and cached on the device.

python -m benchmarks.host_memory [--shape granite-1b] [--tokens 32768]
python -m benchmarks.host_memory --model HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --tokens 1024
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.shapes import SHAPES, write_shape
from crossfeed.cluster.controller.native_blueprint import sketch
from crossfeed.cluster.deployment import Deployment
from crossfeed.core.units import format_bytes
from tests.support.serving import serving, wait_for

DEVICE_PROMPTS, HOST_PROMPTS = 3, 8  # how many each tier holds


def measure(model: str, device: str, tokens: int, rounds: int) -> None:
    blueprint = sketch(Deployment(model=model))
    state, vocabulary = blueprint.whole_state, range(10, blueprint.facts.vocab_size)
    pages = tokens // state.page_size + 1
    reusable = (tokens - 1) // state.page_size * state.page_size
    settings = {
        "limits__max_context": pages * state.page_size,
        "cache__max_tokens": DEVICE_PROMPTS * pages * state.page_size,
        "cache__host_memory": f"{HOST_PROMPTS * (pages * state.page_bytes + state.ring_bytes * (tokens // 2048 + 1))}B",
    }
    times = defaultdict(list)
    with serving(model, "--prefill", "0", "--device", device, **settings) as server:

        def first_token(prompt: list[int], cached: int, from_host: int) -> float:
            wait_for(lambda: not server.total("decode", "host_pages_held"), what="the copies to end")
            before = server.total("decode", "tokens_from_host")
            start = time.perf_counter()
            answer = server.client.generate(prompt, max_tokens=1, temperature=0)
            seconds = time.perf_counter() - start
            found = answer.summary.usage.cached_tokens, server.total("decode", "tokens_from_host") - before
            assert found == (cached, from_host), f"{found} tokens were cached and came from host memory"
            return seconds

        for _ in range(1 + rounds):  # the first warms up, and fills the device
            prompt, *others = (random.choices(vocabulary, k=tokens) for _ in range(2 + DEVICE_PROMPTS))
            times["computed"].append(first_token(prompt, 0, 0))
            times["cached"].append(first_token(prompt, reusable, 0))
            for other in others:
                first_token(other, 0, 0)
            times["from host memory"].append(first_token(prompt, reusable, reusable))

    print(f"{tokens:,} tokens, with {format_bytes(reusable // state.page_size * state.page_bytes)} of KV:")
    computed = statistics.median(times["computed"][1:])
    for name in ("computed", "from host memory", "cached"):
        median = statistics.median(seconds := times[name][1:])
        spread = f"{min(seconds) * 1e3:.1f} to {max(seconds) * 1e3:.1f}"
        print(f"  {name}: {median * 1e3:.1f} ms ({spread}), {computed / median:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    models = parser.add_mutually_exclusive_group()
    models.add_argument(
        "--shape", choices=SHAPES, default="granite-1b", help="with random weights; needs a GPU"
    )
    models.add_argument("--model", help="a hub name or an absolute folder")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model = arguments.model or str(write_shape(arguments.shape, Path(folder)))
        measure(model, arguments.device, arguments.tokens, arguments.rounds)


if __name__ == "__main__":
    main()
