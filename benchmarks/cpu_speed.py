"""Granite's tokens/s on one CPU rank in float32, streamed through the router, and vLLM's in the same run.

python -m benchmarks.cpu_speed [--vllm-python PYTHON]

PYTHON is the interpreter of an environment that has a CPU build of vLLM.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from benchmarks import peer
from benchmarks.load import random_prompts, seconds_to_generate
from tests.support.serving import serving

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
BATCH, PROMPT_LENGTH, OUTPUT_LENGTH, ROUNDS = 8, 32, 64, 5

Timer = Callable[[list[list[int]]], float]


@contextmanager
def crossfeed() -> Iterator[Timer]:
    with serving(MODEL, "--device", "cpu", "--dtype", "float32", "--prefill", "0") as server:
        yield lambda prompts: seconds_to_generate(server.address, prompts, OUTPUT_LENGTH)


@contextmanager
def vllm(python: str) -> Iterator[Timer]:
    limits = {"max_model_len": 1024, "max_num_seqs": BATCH} | peer.CPU_ARGUMENTS
    with peer.vllm(python, peer.CPU_ENVIRONMENT, model=MODEL, dtype="float32", **limits) as engine:
        yield lambda prompts: engine.seconds_to_generate(prompts, OUTPUT_LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python")
    python = parser.parse_args().vllm_python
    with ExitStack() as stack:
        timers = {"Crossfeed": stack.enter_context(crossfeed())}
        if python:
            timers = {"vLLM": stack.enter_context(vllm(python))} | timers
        # The engines take turns on the same prompts, so that a busy spell on the machine slows both.
        rounds = [random_prompts(BATCH, PROMPT_LENGTH) for _ in range(1 + ROUNDS)]
        _warm_up, *seconds = [{name: timer(prompts) for name, timer in timers.items()} for prompts in rounds]
    for name in timers:
        rates = [BATCH * OUTPUT_LENGTH / each[name] for each in seconds]
        print(
            f"{name}: median {statistics.median(rates):.1f} output tokens/s, from {min(rates):.1f} to {max(rates):.1f}"
        )


if __name__ == "__main__":
    main()
