"""Granite's tokens/s on one CPU rank in float32, streamed through the router, and vLLM's in the same run.

python -m benchmarks.cpu_speed [--vllm-python PYTHON]

PYTHON is the interpreter of an environment that has a CPU build of vLLM.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path

from benchmarks.load import random_prompts, seconds_to_answer
from tests.support.serving import serving

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
BATCH, PROMPT_LENGTH, ANSWER_LENGTH, ROUNDS = 8, 32, 64, 3
VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
}


def crossfeed_seconds(rounds: list[list[list[int]]]) -> list[float]:
    with serving(MODEL, "--device", "cpu", "--dtype", "float32", "--prefill", "0") as server:
        return [seconds_to_answer(server.address, prompts, ANSWER_LENGTH) for prompts in rounds]


def vllm_seconds(python: str, rounds: list[list[list[int]]]) -> list[float]:
    printed = subprocess.check_output(
        [python, "-P", str(Path(__file__).with_name("vllm_timer.py"))],
        input=json.dumps({"model": MODEL, "rounds": rounds, "answer_length": ANSWER_LENGTH}),
        env=os.environ | VLLM_ENVIRONMENT,
        text=True,
    )
    return next(
        json.loads(line.removeprefix("SECONDS"))
        for line in printed.splitlines()
        if line.startswith("SECONDS")
    )


def report(engine: str, seconds: list[float]) -> None:
    rates = [BATCH * ANSWER_LENGTH / each for each in seconds[1:]]  # the first round warms up
    print(f"{engine}: best {max(rates):.1f} output tokens/s, worst {min(rates):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python")
    arguments = parser.parse_args()
    rounds = [random_prompts(BATCH, PROMPT_LENGTH) for _ in range(1 + ROUNDS)]
    report("Crossfeed", crossfeed_seconds(rounds))
    if arguments.vllm_python:
        report("vLLM", vllm_seconds(arguments.vllm_python, rounds))


if __name__ == "__main__":
    main()
