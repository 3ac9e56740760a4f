"""The policies against the cheapest fixed layout, over a simulated day.

python -m benchmarks.autoscaling_day TRACE -f DEPLOYMENT --gpu NAME --peak REQUESTS_A_SECOND [--hours 24] [--swing 4]

The trace's requests come as often as needed, at random times. Their rate is a cosine that begins and ends at the
peak over `--swing`. They keep their order if they share prefixes. Otherwise they are shuffled, since the drift of
their lengths would lay a second cycle over the day.
"""

import argparse
import logging
import math
import random
import tempfile
from functools import cache
from itertools import count
from pathlib import Path

from benchmarks.autoscaling_oracle import Oracle
from crossfeed.cluster.autoscaler.spill import NO_SPILL
from crossfeed.cluster.deployment import Deployment, load_deployment
from crossfeed.cluster.planning.gpus import find_gpu
from crossfeed.cluster.simulator.cost_model.estimated import Estimated
from crossfeed.cluster.simulator.search import Search, flags, with_policy
from crossfeed.cluster.simulator.simulation import Outcome, Simulation
from crossfeed.cluster.traces.files import read_trace
from crossfeed.cluster.traces.trace import Trace, TraceRequest
from tests.support.published import PUBLISHED
from tests.support.tiny import write_config

SHAPES = PUBLISHED | {
    "llama-70b": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "torch_dtype": "bfloat16",
    }
}


def shape_day(trace: Trace, peak: float, seconds: float, seed: int, swing: float = 4) -> Trace:
    draws, time = random.Random(seed), 0.0
    requests: list[TraceRequest] = []
    if not any(request.blocks for request in trace.requests):
        trace = Trace(draws.sample(trace.requests, len(trace.requests)))
    for number in count():
        while True:
            time += draws.expovariate(peak)
            if draws.random() < 1 - (1 - 1 / swing) * math.cos(math.pi * time / seconds) ** 2:
                break
        if time > seconds:
            break
        lap, index = divmod(number, len(trace.requests))
        request = trace.requests[index]
        blocks = tuple(block + (lap << 48) for block in request.blocks)  # a lap shares nothing with the last
        requests.append(request._replace(time=time, blocks=blocks))
    return Trace(requests, trace.block_tokens)


def published(shape: str, folder: Path, assignments: list[str], file: Path | None = None) -> Deployment:
    return load_deployment(file, assignments, model=str(write_config(folder, SHAPES[shape])))


def show(name: str, outcome: Outcome) -> None:
    print(
        f"| {name} | {outcome.slo_attainment:.1%} | {outcome.gpu_hours:.1f} | {outcome.peak_gpus} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("trace", type=Path)
    parser.add_argument("--peak", type=float, required=True)
    parser.add_argument("--hours", type=float, default=24)
    parser.add_argument("--swing", type=float, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shape", choices=SHAPES, default="llama-70b")
    parser.add_argument("--gpu", required=True)
    parser.add_argument("-f", "--file", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--only", action="append", choices=["search", "fixed", "slo", "target", "oracle"])
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.ERROR, format="%(message)s")
    for search in (Search, Oracle):
        logging.getLogger(search.__module__).setLevel(logging.INFO)

    day = shape_day(
        read_trace(arguments.trace), arguments.peak, 3600 * arguments.hours, arguments.seed, arguments.swing
    )
    with tempfile.TemporaryDirectory() as folder:
        deployment = published(arguments.shape, Path(folder), arguments.set, arguments.file)
        hardware = Estimated(deployment, find_gpu(arguments.gpu))
        print(
            f"{len(day.requests):,} requests\n\n| | Within targets | GPU-hours | Peak GPUs |\n|---|---|---|---|"
        )

        # Without the slo policy, prompts would spill early and miss the ITL target. That would flatter the policy.
        baseline = deployment.model_copy(update={"router": deployment.router.with_default_backlog(NO_SPILL)})

        @cache
        def under(policy: str) -> Outcome:
            return Simulation(
                with_policy(deployment if policy == "slo" else baseline, policy), day, hardware
            ).run()

        for run in arguments.only or ["slo", "target", "search"]:
            if run == "search":
                found = Search(baseline, day, hardware).cheapest()
                for outcome in filter(None, (found.colocated, found.split)):
                    show(f"fixed, `{flags(outcome.deployment)}`", outcome)
            elif run != "oracle":
                show(run, under(run))
            elif best := Oracle(baseline, day, hardware).cheapest(under("slo")):
                show(run, best)
            else:
                print("The oracle found no schedule that meets the targets.")


if __name__ == "__main__":
    main()
