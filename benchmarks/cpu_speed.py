"""Granite's tokens/s on the CPU, streamed through the router: one rank beside vLLM, and then the quick start.

python -m benchmarks.cpu_speed [--dtype bfloat16] [--vllm-python PYTHON]

PYTHON is the interpreter of an environment that has a CPU build of vLLM.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from benchmarks import peer
from benchmarks.load import random_prompts, seconds_to_generate
from tests.support.serving import serving

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
BATCHES, PROMPT_LENGTH, OUTPUT_LENGTH, ROUNDS = (1, 8), 32, 64, 3

Timer = Callable[[list[list[int]]], float]


@contextmanager
def crossfeed(dtype: str, *flags: str) -> Iterator[Timer]:
    with serving(MODEL, "--device", "cpu", "--dtype", dtype, *flags) as server:
        yield lambda prompts: seconds_to_generate(server.address, prompts, OUTPUT_LENGTH)


@contextmanager
def vllm(dtype: str, python: str) -> Iterator[Timer]:
    limits = {"max_model_len": 1024, "max_num_seqs": max(BATCHES)} | peer.CPU_ARGUMENTS
    with peer.vllm(python, peer.CPU_ENVIRONMENT, model=MODEL, dtype=dtype, **limits) as engine:
        yield lambda prompts: engine.seconds_to_generate(prompts, OUTPUT_LENGTH)


def print_rows(engines: dict[str, AbstractContextManager[Timer]]) -> None:
    """The engines take turns on the same prompts, so that a busy spell on the machine slows them all."""
    cells: dict[str, list[str]] = {name: [] for name in engines}
    with ExitStack() as stack:
        timers = {name: stack.enter_context(engine) for name, engine in engines.items()}
        for batch in BATCHES:
            rounds = [random_prompts(batch, PROMPT_LENGTH) for _ in range(1 + ROUNDS)]
            _warm_up, *seconds = [
                {name: timer(prompts) for name, timer in timers.items()} for prompts in rounds
            ]
            for name in timers:
                rates = [batch * OUTPUT_LENGTH / each[name] for each in seconds]
                cells[name].append(f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--vllm-python")
    arguments = parser.parse_args()
    dtype, python = arguments.dtype, arguments.vllm_python
    print(f"| Output tokens/s | {' | '.join(f'Batch {batch}' for batch in BATCHES)} |")
    print("|---" * (1 + len(BATCHES)) + "|")
    print_rows(
        {"One rank": crossfeed(dtype, "--prefill", "0")} | ({"vLLM": vllm(dtype, python)} if python else {})
    )
    print_rows({"Quick start": crossfeed(dtype, "--prefill", "1x1", "--decode", "1x2")})


if __name__ == "__main__":
    main()
