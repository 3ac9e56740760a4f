"""Granite's tokens/s on the CPU, streamed through the router: one rank beside vLLM, and then the quick start.

python -m benchmarks.cpu_speed [--dtype bfloat16] [--vllm-python PYTHON] [--deterministic] [--tokens IN OUT]

PYTHON is the interpreter of an environment that has a CPU build of vLLM.
With --deterministic, a rank with that setting runs beside the first, in place of the quick start.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from benchmarks import peer
from benchmarks.load import random_prompts, seconds_to_generate
from tests.support.serving import serving

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
BATCHES, ROUNDS = (1, 8), 3

Timer = Callable[[list[list[int]], int], float]  # takes the prompts, and the tokens to generate for each


@contextmanager
def crossfeed(dtype: str, *flags: str) -> Iterator[Timer]:
    with serving(MODEL, "--device", "cpu", "--dtype", dtype, *flags, cache__max_tokens=16384) as server:
        yield partial(seconds_to_generate, server.address)


@contextmanager
def vllm(dtype: str, python: str) -> Iterator[Timer]:
    limits = {"max_model_len": 1024, "max_num_seqs": max(BATCHES)} | peer.CPU_ARGUMENTS
    with peer.vllm(python, peer.CPU_ENVIRONMENT, model=MODEL, dtype=dtype, **limits) as engine:
        yield engine.seconds_to_generate


def print_rows(
    engines: dict[str, AbstractContextManager[Timer]], prompt_length: int, output_length: int
) -> None:
    """The engines take turns on the same prompts, so that a busy spell on the machine slows them all."""
    cells: dict[str, list[str]] = {name: [] for name in engines}
    with ExitStack() as stack:
        timers = {name: stack.enter_context(engine) for name, engine in engines.items()}
        for batch in BATCHES:
            rounds = [random_prompts(batch, prompt_length) for _ in range(1 + ROUNDS)]
            _warm_up, *seconds = [
                {name: timer(prompts, output_length) for name, timer in timers.items()} for prompts in rounds
            ]
            for name in timers:
                rates = [batch * output_length / each[name] for each in seconds]
                cells[name].append(f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--vllm-python")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--tokens", type=int, nargs=2, default=(32, 64), metavar=("IN", "OUT"))
    arguments = parser.parse_args()
    dtype, python = arguments.dtype, arguments.vllm_python
    print(f"| Output tokens/s | {' | '.join(f'Batch {batch}' for batch in BATCHES)} |")
    print("|---" * (1 + len(BATCHES)) + "|")
    engines = {"One rank": crossfeed(dtype, "--prefill", "0")}
    if python:
        engines["vLLM"] = vllm(dtype, python)
    if arguments.deterministic:
        engines["Deterministic"] = crossfeed(dtype, "--prefill", "0", "--set=deterministic=true")
    print_rows(engines, *arguments.tokens)
    if not arguments.deterministic:
        print_rows(
            {"Quick start": crossfeed(dtype, "--prefill", "1x1", "--decode", "1x2")}, *arguments.tokens
        )


if __name__ == "__main__":
    main()
