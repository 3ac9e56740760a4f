"""One rank's speed on a GPU in bfloat16, through the router and bare, and the speed of its KV transfer.

python -m benchmarks.gpu_speed [--shape granite-1b] [--parts router transfer bare] [--vllm-python PYTHON] [--tiny]

PYTHON is the interpreter of an environment that has vLLM, which then runs on the same card and weights.
Both engines start with no compiled kernels.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import peer
from benchmarks.bare_engine import BareEngine
from benchmarks.load import random_prompts, seconds_to_generate
from benchmarks.shapes import SHAPES, write_shape
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.models.platform import CPU, CUDA, Platform
from tests.support.serving import serving
from tests.support.tiny import CONFIGS, VOCAB_SIZE

Figures = dict[str, str]  # by row

_MEMORY_FRACTION = 0.85
_VLLM_CACHES = "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"


class Scale(NamedTuple):
    platform: Platform
    batches: tuple[int, ...]
    prompt: int  # tokens; a long one has four times as many
    output: int
    long_prompts: int
    vocab_size: int  # of the prompts

    @property
    def limits(self) -> SchedulerLimits:
        """At full scale, a step is as large as vLLM's offline engine takes on an H200."""
        return SchedulerLimits(32, 8 * self.prompt, self.batches[-1], 16 * self.prompt, prefix_caching=False)

    @property
    def settings(self) -> dict[str, object]:
        return {
            "device": self.platform.kind,
            "dtype": "bfloat16",
            "limits__max_context": self.limits.max_context,
            "limits__max_step_tokens": self.limits.max_step_tokens,
            "cache__prefix_caching": False,
        } | ({"cache__max_tokens": 4096} if self.platform is CPU else {})

    @property
    def prefill_row(self) -> str:
        return f"Prefill, {self.long_prompts} prompts of {4 * self.prompt:,}, tokens/s"


FULL, TINY = Scale(CUDA, (1, 16, 64, 256), 1024, 256, 32, 49000), Scale(CPU, (1, 2), 16, 8, 2, VOCAB_SIZE)


def decode_row(batch: int) -> str:
    return f"Decode step at batch {batch}, ms"


def measure(time_burst: Callable[[list[list[int]], int], float], scale: Scale) -> Figures:
    def run(requests: int, prompt_length: int, output_len: int) -> float:
        return time_burst(random_prompts(requests, prompt_length, scale.vocab_size), output_len)

    prompt, output, figures = scale.prompt, scale.output, {}
    run(scale.batches[-2], prompt, 16)
    for batch in scale.batches:
        # The difference leaves only decode steps.
        times = (run(batch, prompt, output // 4 + output) - run(batch, prompt, output // 4) for _ in range(3))
        figures[decode_row(batch)] = f"{statistics.median(times) / output * 1e3:.2f}"
    best = min(run(scale.long_prompts, 4 * prompt, 1) for _ in range(3))
    figures[scale.prefill_row] = f"{scale.long_prompts * 4 * prompt / best:,.0f}"
    requests = 2 * scale.batches[-1]
    rate = requests * output / run(requests, prompt, output)
    return figures | {
        f"{requests} requests of {prompt:,} in and {output} out, output tokens/s": f"{rate:,.0f}"
    }


def router(folder: Path, scale: Scale) -> dict[str, Figures]:
    start = time.perf_counter()
    with serving(
        folder, "--prefill", "0", limits__memory_fraction=_MEMORY_FRACTION, **scale.settings
    ) as server:
        started = {"Start, s": f"{time.perf_counter() - start:.1f}"}
        return {"Routed": measure(partial(seconds_to_generate, server.address), scale) | started}


def transfer(folder: Path, scale: Scale) -> dict[str, Figures]:
    flags = "--prefill", "1x1", "--decode", "1x1"
    with serving(folder, *flags, router__remote_prefill="always", **scale.settings) as server:
        prompts = random_prompts(11, 4 * scale.prompt, scale.vocab_size)
        routes = [
            server.client.generate(prompt, max_tokens=2, ignore_eos=True).summary.route for prompt in prompts
        ]
    first, *rates = [route.kv_transfer_bytes / route.kv_transfer_seconds / 1e9 for route in routes]
    print(
        f"KV of a {4 * scale.prompt:,}-token prompt, {routes[0].kv_transfer_bytes / 1e6:.0f} MB: median "
        f"{statistics.median(rates):.1f} GB/s, slowest {min(rates):.1f}; the first, which connects, {first:.1f}"
    )
    return {}


def vllm(python: str, folder: Path, scale: Scale) -> dict[str, Figures]:
    on_cpu = scale.platform is CPU
    with (
        tempfile.TemporaryDirectory() as cache,
        peer.vllm(
            python,
            dict.fromkeys(_VLLM_CACHES, cache) | (peer.CPU_ENVIRONMENT if on_cpu else {}),
            model=str(folder),
            skip_tokenizer_init=True,
            max_model_len=scale.limits.max_context,
            max_num_seqs=scale.limits.max_running,
            enable_prefix_caching=False,
            **peer.CPU_ARGUMENTS if on_cpu else {"gpu_memory_utilization": _MEMORY_FRACTION},
        ) as engine,
    ):
        started = {"Start, s": f"{engine.seconds_to_start:.1f}"}
        return {"vLLM": measure(engine.seconds_to_generate, scale) | started}


def bare(folder: Path, scale: Scale) -> dict[str, Figures]:
    engine = BareEngine(folder, scale.platform, scale.limits)
    with engine.running(scale.prompt + 3 * scale.output // 2) as time_burst:
        figures = measure(time_burst, scale)
    rooflines, touched = {}, {}
    for batch in scale.batches:
        step = engine.profile_step([(scale.prompt + 3 * scale.output // 4 - 1, 1)] * batch)
        rooflines[decode_row(batch)] = f"{step.whole.roofline * 1e3:.2f}"
        touched[decode_row(batch)] = f"{statistics.mean(step.experts_touched):.1f}"
    full_step = engine.profile_step([(0, 4 * scale.prompt)] * 4)
    rooflines[scale.prefill_row] = f"{16 * scale.prompt / full_step.whole.roofline:,.0f}"
    return {"Bare": figures, "Roofline": rooflines, "Experts touched": touched}


def main() -> None:
    parts = {"router": router, "transfer": transfer, "bare": bare}  # the last keeps its memory
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="granite-1b")
    parser.add_argument("--parts", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--vllm-python")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to try this program")
    arguments = parser.parse_args()
    scale, config = (TINY, CONFIGS["granite"]) if arguments.tiny else (FULL, SHAPES[arguments.shape])
    runs = [run for name, run in parts.items() if name in arguments.parts]
    if arguments.vllm_python:
        runs.insert(0, partial(vllm, arguments.vllm_python))
    columns: dict[str, Figures] = {}
    try:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, tempfile.TemporaryDirectory() as cache:
            os.environ["TRITON_CACHE_DIR"] = cache
            write_shape(config, Path(folder), scale.platform.device)
            for run in runs:
                columns |= run(Path(folder), scale)
    finally:  # a part that fails does not lose the others' figures
        print(f"| {config['model_type']} | {' | '.join(columns)} |\n" + "|---" * (1 + len(columns)) + "|")
        for row in next(iter(columns.values()), ()):
            print(f"| {row} | {' | '.join(column.get(row, '') for column in columns.values())} |")


if __name__ == "__main__":
    main()
