"""Compiles for a GPU, without one, the kernels that a published shape's warm-up launches.

python -m benchmarks.compiled [SHAPE]... [--card hopper] [--fp8] [--deterministic] [--kernels REGEX] [--one-each]

It fails if a kernel does not compile or fit, or if a request could launch one that the warm-up did not. *Code* is a
digest of the machine code: while that stays the same, so do the kernel's measured figures.
"""

import argparse
import random
import re
from collections.abc import Iterator

from crossfeed.core.kv_cache.state_layout import StateLayout, choose_page_size
from crossfeed.core.model_options import Fp8Options
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.sequence import ScheduledBatch, ScheduledSeq, Sequence
from crossfeed.core.scheduler.step_shape import StepShape
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.runner.warm_up import precompile_kernels, warm_up
from tests.support import absent_gpu
from tests.support.published import PUBLISHED, RELATIVE_SHAPES, VARIANTS
from tests.support.random_model import RandomCheckpoint, last_layers

SHAPES = PUBLISHED | VARIANTS | RELATIVE_SHAPES
_LAYERS = 2  # DeepSeek V4 has two kinds, in turn
_CONTEXT, _STEPS = 65536, 60
_OPTIONS = [{"temperature": 0}, {"top_p": 0.5, "logprobs": 2}, {"frequency_penalty": 1}]


def build(name: str, fp8: bool, deterministic: bool) -> DriverRunner:
    config, gpu = SHAPES[name], absent_gpu.ABSENT
    uses = Fp8Options(cache=fp8, products=fp8 and "quantization_config" in config)
    model = RandomCheckpoint(last_layers(config, _LAYERS), uses, deterministic).draw("bfloat16", gpu.device)
    layout = StateLayout(model.states, choose_page_size(model.states, None))
    limits = SchedulerLimits(layout.page_size, _CONTEXT, gpu.default_max_running, gpu.default_max_step_tokens)
    return DriverRunner(model, StatePool(layout, 2**14, gpu.device, limits.rings), limits, gpu)


def served_steps(limits: SchedulerLimits) -> Iterator[ScheduledBatch]:
    """Random steps, in which every size is as likely to be near 2 as near 2,000."""
    draw = random.Random(0)

    def up_to(limit: int) -> int:
        return int((limit + 1) ** draw.random())

    def work(length: int, options: dict) -> ScheduledSeq:
        position = up_to(_CONTEXT - length) - 1
        request = EngineRequest(0, [0] * (position + length), position + length, SamplingParams(1, **options))
        return ScheduledSeq(Sequence(request), position, length, samples=True)

    for step in range(_STEPS):
        chunks, options = up_to(8) * (step % 4 > 0), draw.choice(_OPTIONS)
        decodes = up_to(limits.max_running - chunks) * (step % 4 < 3)
        lengths = [1 + up_to((limits.max_step_tokens - decodes) // chunks - 1) for _ in range(chunks)]
        yield ScheduledBatch(
            [work(1, options)] * decodes, [work(n, options) for n in lengths], decodes + sum(lengths)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--card", choices=absent_gpu.CARDS, default="hopper")
    parser.add_argument("--fp8", action="store_true", help="with an FP8 cache, and FP8 GEMMs where possible")
    parser.add_argument("--deterministic", action="store_true", help="in batch-invariant mode")
    parser.add_argument("--kernels", default="", help="compile only those whose name this matches")
    parser.add_argument(
        "--one-each", action="store_true", help="compile only the first variant of each kernel"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"unknown shape {unknown.pop()}")

    card = absent_gpu.CARDS[arguments.card]
    variants, compiled, problems = absent_gpu.install(card), set(), []
    print("| Shape | Kernel | Registers | Stack bytes | Shared bytes | MMA | Code |\n" + "|---" * 7 + "|")
    for name in arguments.shapes or SHAPES:
        runner = build(name, arguments.fp8, arguments.deterministic)
        variants.clear()
        precompile_kernels(runner, ranks=1)
        early = set(variants)
        warm_up(runner, ranks=1)
        warm = dict(variants)
        problems += [f"{name}: {warm[key]} would compile by itself" for key in warm if key not in early]
        for scheduled in served_steps(runner.limits):
            runner.dummy_run(scheduled, StepShape((scheduled.tokens,), None))
        problems += [f"{name}: the warm-up misses {variants[key]}" for key in variants if key not in warm]

        for key, variant in warm.items():
            identity = variant.name if arguments.one_each else key
            if identity in compiled or not re.search(arguments.kernels, variant.name):
                continue
            compiled.add(identity)
            resources = variant.resources()
            print(f"| {name} | {variant.name} | {' | '.join(map(str, resources))} |", flush=True)
            if resources.shared_bytes > card.shared_bytes:
                problems.append(f"{name}: too much shared memory for {variant}")
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
