"""What the P/D handoff adds to a stream: when its tokens arrive after the first, disaggregated and colocated.

python -m benchmarks.handoff [--prompt 512] [--tiny]

One idle prefill rank and one idle decode rank share a GPU. Each prompt is sent twice, and the second time decode has
it cached, so the router colocates it. A replica batches tokens for up to 3 ms, so read the last column with the others.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.load import random_prompts
from benchmarks.shapes import SHAPES, write_shape
from crossfeed import Client
from crossfeed.models.platform import CPU, CUDA
from tests.support.serving import serving
from tests.support.tiny import CONFIGS

WARM_UP, ROUNDS = 5, 40
TOKENS = (2, 3, 16)


def token_times(client: Client, prompt: list[int], disaggregated: bool) -> list[float]:
    """Milliseconds from the first token to each of `TOKENS`."""
    time.sleep(0.02)  # until the replicas are idle, and the router knows their caches
    times = []
    for chunk in client.stream(prompt, max_tokens=TOKENS[-1], temperature=0, ignore_eos=True):
        times += [time.perf_counter()] * len(chunk.token_ids)
    assert bool(chunk.summary.route.kv_transfer_bytes) == disaggregated, chunk.summary.route
    return [1e3 * (times[token - 1] - times[0]) for token in TOKENS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU")
    arguments = parser.parse_args()
    platform, config = (CPU, CONFIGS["granite"]) if arguments.tiny else (CUDA, SHAPES["granite-1b"])
    context = arguments.prompt + 64
    settings = {  # few CUDA graphs, for a quick start
        "device": platform.kind,
        "limits__max_context": context,
        "limits__max_running": 8,
        "limits__max_step_tokens": min(arguments.prompt, 8192),
        "cache__max_tokens": 4 * context,
    }
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write_shape(config, Path(folder), platform.device)
        with serving(folder, "--prefill", "1x1", "--decode", "1x1", **settings) as server:
            rounds = [
                [token_times(server.client, prompt, disaggregated) for disaggregated in (True, False)]
                for prompt in random_prompts(WARM_UP + ROUNDS, arguments.prompt, config["vocab_size"])
            ]
    split, colocated = (
        [statistics.median(times) for times in zip(*mode, strict=True)]
        for mode in zip(*rounds[WARM_UP:], strict=True)
    )
    gaps = [a - b for a, b in zip(split, colocated, strict=True)]
    print(f"| Median ms after token 1 | {' | '.join(f'Token {token}' for token in TOKENS)} |")
    print("|---" * (1 + len(TOKENS)) + "|")
    for name, row in {"Disaggregated": split, "Colocated": colocated, "Difference": gaps}.items():
        print(f"| {name} | {' | '.join(f'{ms:.2f}' for ms in row)} |")


if __name__ == "__main__":
    main()
