"""What speculative decoding saves and costs, on one rank in this process, with no router.

python -m benchmarks.speculation edit     # `ngram` on copy-and-edit tasks: acceptance, steps and speed-up
python -m benchmarks.speculation steps    # a step that verifies three drafts against a plain one

Both use Granite's published weights: in float32 on a CPU, and in bfloat16 and CUDA graphs on a GPU.
`steps --shape NAME` takes random weights in that shape instead, and needs a GPU.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.shapes import SHAPES
from crossfeed.cluster.deployment.speculation import SpeculationSection
from crossfeed.core.kv_cache.state_layout import StateLayout
from crossfeed.core.protocol.request import EngineRequest, TokenOutput
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler import drafts
from crossfeed.core.scheduler.drafts import continuation
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.scheduler import Scheduler
from crossfeed.core.scheduler.speculation import NO_SPECULATION, SpeculativeConfig
from crossfeed.core.scheduler.step_shape import graph_buckets, shape_step
from crossfeed.models.checkpoint import Checkpoint, fetch_config, fetch_weights
from crossfeed.models.model import LoadedModel
from crossfeed.models.parallel import SingleRank
from crossfeed.models.platform import CPU, CUDA
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.warm_up import warm_up
from tests.support.random_model import RandomCheckpoint

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PLATFORM = CUDA if torch.cuda.is_available() else CPU
BATCHES, PAGE_SIZE, MAX_CONTEXT = (1, 2, 4, 8, 16), 32, 2048
CONTEXT, TIMED_STEPS = (1024, 50) if PLATFORM is CUDA else (64, 10)

CODE = '''def merge_intervals(items):
    """Merges the intervals that overlap."""
    result = []
    for start, end in sorted(items):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        else:
            result.append((start, end))
    return result'''
NOTICE = (
    "The library will be closed on Monday while the heating is repaired. Books that are due on Monday may be "
    "returned on the following day without a fine. The reading room on the second floor stays open until six, "
    "and the story hour for children moves to the town hall. Please call the front desk if you have a question."
)
SETTINGS = """{
  "name": "billing-service",
  "replicas": 2,
  "image": {"repository": "example/billing", "tag": "1.4.2"},
  "resources": {"cpu": "500m", "memory": "256Mi"},
  "ports": [{"name": "http", "port": 8080}, {"name": "metrics", "port": 9090}]
}"""
TASKS = {
    "rename in code": f"Rename the variable `result` to `merged`. Reply with the whole function only.\n\n{CODE}",
    "edit prose": f"Repeat this notice word for word, but change Monday to Friday.\n\n{NOTICE}",
    "edit JSON": f"Set replicas to 5 and the tag to 1.5.0. Reply with the whole JSON only.\n\n{SETTINGS}",
    "nothing to copy": "Why is the sky blue? Answer in one paragraph.",
}


class Run(NamedTuple):
    tokens: list[int]
    step_seconds: list[float]  # of the steps that only decoded
    drafted: int
    accepted: int


class Stepper:
    """Steps as the engine does: on a GPU, each is launched before the one ahead of it has ended."""

    def __init__(self, model: LoadedModel, speculation: SpeculativeConfig) -> None:
        self._limits = SchedulerLimits(
            PAGE_SIZE, MAX_CONTEXT, max(BATCHES), 2048, prefix_caching=False, speculation=speculation
        )
        self._pages = max(BATCHES) * MAX_CONTEXT // PAGE_SIZE
        pool = StatePool(StateLayout(model.states, PAGE_SIZE), self._pages, PLATFORM.device)
        self._runner, self._buckets = DriverRunner(model, pool, self._limits, PLATFORM), ()
        if PLATFORM.asynchronous:
            self._buckets = graph_buckets(self._limits.max_decode_tokens)
            warm_up(self._runner, ranks=1)
            self._runner.capture_graphs(self._buckets, ranks=1)

    def run(self, prompts: list[list[int]], sampling: SamplingParams) -> Run:
        scheduler = Scheduler(self._limits, self._pages)
        for number, prompt in enumerate(prompts):
            scheduler.add(EngineRequest(number, prompt, len(prompt), sampling))
        in_flight, seconds, last_end = None, [], 0.0
        while (plan := scheduler.plan()).tokens or in_flight:
            shape = shape_step([plan.dp_metadata], self._buckets)
            launched = shape and (plan, self._runner.launch(plan, shape))
            ending, in_flight = (in_flight, launched) if PLATFORM.asynchronous else (launched, None)
            if ending:
                scheduler.commit(ending[0], *ending[1].wait())
                start, last_end = last_end, time.perf_counter()
                if not ending[0].chunks:
                    seconds.append(last_end - start)
        tokens, load = [e.token_id for e in scheduler.events if isinstance(e, TokenOutput)], scheduler.load()
        return Run(tokens, seconds, load.draft_tokens, load.accepted_draft_tokens)


def edit(folder: Path, model: LoadedModel, rounds: int) -> None:
    tokenizer, ends = AutoTokenizer.from_pretrained(folder), frozenset(Checkpoint(folder).eos_token_ids)
    steppers = [Stepper(model, NO_SPECULATION), Stepper(model, SpeculationSection(method="ngram").resolve())]
    print(
        "task | tokens | drafts accepted | decode steps, plain and ngram | tokens/s | speed-up | same output"
    )
    for name, task in TASKS.items():
        messages = [{"role": "user", "content": task}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        sampling = SamplingParams(160, temperature=0, stop_token_ids=ends)
        # They take turns, so that a busy spell on the machine slows both.
        runs = [[stepper.run([prompt], sampling) for stepper in steppers] for _ in range(rounds)]
        (plain, ngram), tokens = runs[0], len(runs[0][0].tokens)
        rates = [
            statistics.median((len(run.tokens) - 1) / sum(run.step_seconds) for run in same)
            for same in zip(*runs, strict=True)
        ]
        print(
            f"{name} | {tokens} | {ngram.accepted} of {ngram.drafted} "
            f"| {len(plain.step_seconds)}, {len(ngram.step_seconds)} | {rates[0]:.1f}, {rates[1]:.1f} "
            f"| {rates[1] / rates[0]:.2f} | {plain.tokens == ngram.tokens}"
        )


class StepCosts:
    """The drafts are random, so that they spread over the experts, and the contexts grow as without them."""

    def __init__(self, model: LoadedModel) -> None:
        always = SpeculativeConfig("ngram", tokens=3, max_batch=max(BATCHES), min_acceptance=0)
        self._steppers = [Stepper(model, NO_SPECULATION), Stepper(model, always)]
        self._vocabulary = range(model.vocab_size)

    def measure(self, batch: int, rounds: int) -> tuple[float, float]:
        """The seconds of a plain step, and of one that verifies."""
        prompts = [random.choices(self._vocabulary, k=CONTEXT) for _ in range(batch)]
        # The last prompt ends some steps after the first.
        sampling = SamplingParams(TIMED_STEPS + max(BATCHES), temperature=0)
        with mock.patch.object(drafts, "continuation", self._random_drafts):
            runs = [[stepper.run(prompts, sampling) for stepper in self._steppers] for _ in range(rounds)]
        plain, verifying = (
            statistics.median(itertools.chain(*(run.step_seconds[:TIMED_STEPS] for run in same)))
            for same in zip(*runs, strict=True)
        )
        return plain, verifying

    def report(self, rounds: int) -> None:
        print("batch | plain step, ms | with three drafts, ms | ratio | acceptance that breaks even")
        for batch in BATCHES:
            plain, verifying = self.measure(batch, rounds)
            ratio = verifying / plain
            print(f"{batch} | {plain * 1e3:.2f} | {verifying * 1e3:.2f} | {ratio:.2f} | {_break_even(ratio)}")

    def _random_drafts(self, tokens: Sequence[int], count: int) -> list[int]:
        continuation(tokens, count)  # for its cost
        return random.choices(self._vocabulary, k=count)


def _break_even(ratio: float) -> str:
    """If each draft is accepted with probability p, a step yields 1 + p + p^2 + p^3 tokens."""
    p = np.linspace(0, 1, 101)
    enough = p[1 + p + p**2 + p**3 >= ratio]
    return f"{enough[0]:.0%}" if len(enough) else "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["edit", "steps"])
    parser.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.shape and (arguments.part == "edit" or PLATFORM is CPU):
        parser.error("--shape is for `steps` on a GPU: random weights say nothing about acceptance")
    dtype = "bfloat16" if PLATFORM is CUDA else "float32"
    if arguments.shape:
        model = RandomCheckpoint(SHAPES[arguments.shape]).draw(dtype, PLATFORM.device)
    else:
        folder = fetch_weights(fetch_config(MODEL, None)[0])
        model = Checkpoint(folder).load(dtype, PLATFORM.device, SingleRank())
    if arguments.part == "edit":
        edit(folder, model, arguments.rounds)
    else:
        StepCosts(model).report(arguments.rounds)


if __name__ == "__main__":
    main()
