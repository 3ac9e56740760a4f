"""The cost model against measurements that are not in its kernel table, and against published deployments.

python -m benchmarks.estimate_accuracy

It needs no GPU. The measured figures are those of docs/performance.md.
"""

import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.serving import chat_trace, p50_and_p95
from benchmarks.shapes import RANK_SHAPES
from crossfeed.cluster.deployment import Deployment, load_deployment
from crossfeed.cluster.planning.gpus import find_gpu
from crossfeed.cluster.simulator.cost_model.estimated import Estimated
from crossfeed.cluster.simulator.cost_model.step_estimate import StepEstimator
from crossfeed.cluster.simulator.simulation import Simulation
from crossfeed.core.protocol.roles import Role
from tests.support.published import PUBLISHED, RELATIVE_SHAPES
from tests.support.tiny import write_config

_ARRIVALS = Path(__file__).parents[1] / "docs/arrivals.csv"
# The batch's mean context is its prompt and about this many of its output tokens.
_OUTPUT_TOKENS = 192
# By shape: the prompt before decoding; ms by batch; the token budget; and tokens/s by prompt length.
_ONE_H200 = {
    "v3-rank": (2048, {1: 3.57, 128: 11.08}, 8192, {4096: 42_200}),
    "v32-rank": (2048, {1: 3.85, 128: 11.77}, 8192, {4096: 28_200, 32_768: 23_000}),
    "v4-flash-rank": (2048, {1: 5.87, 128: 13.43}, 8192, {4096: 21_600, 32_768: 20_500}),
    "granite-1b": (1024, {16: 1.64, 64: 2.46, 256: 6.14}, 16_384, {4096: 420_400}),
    "deepseek-v2-lite": (1024, {16: 6.96, 64: 9.05, 256: 12.39}, 16_384, {4096: 99_900}),
    "qwen3-30b-fp8": (1024, {1: 2.78, 64: 11.62}, 8192, {4096: 80_100}),
}


class Check(NamedTuple):
    name: str
    measured: float
    estimated: float

    @property
    def error(self) -> float:
        return self.estimated / self.measured - 1


def colocated(shape: str, folder: Path, *settings: str) -> Deployment:
    model = write_config(folder / shape, (PUBLISHED | RANK_SHAPES | RELATIVE_SHAPES)[shape])
    return load_deployment(None, settings, model=str(model), prefill="0")


def steps_of(deployment: Deployment, gpu: str, acceptance: float = 0) -> StepEstimator:
    hardware = Estimated(deployment, find_gpu(gpu), acceptance=acceptance)
    return hardware.step_estimator(deployment, Role.DECODE)


def prefill_rate(steps: StepEstimator, prompt: int, budget: int) -> float:
    """A replica's tokens/s in full steps."""
    chunk = min(prompt, budget)
    work = [(budget, budget * (start + chunk // 2), 0, 0) for start in range(0, prompt, chunk)]
    return budget / float(np.mean([steps([each] * steps.layout.dp_size) for each in work]))


def decode_seconds(steps: StepEstimator, batch: int, context: int) -> float:
    return steps([(0, 0, batch, batch * context)] * steps.layout.dp_size)


def one_h200(folder: Path) -> Iterator[Check]:
    for shape, (prompt, decodes, budget, prefills) in _ONE_H200.items():
        steps = steps_of(colocated(shape, folder, f"limits.max_step_tokens={budget}"), "h200")
        for batch, ms in decodes.items():
            yield Check(
                f"{shape}, batch {batch}, ms", ms, 1e3 * decode_seconds(steps, batch, prompt + _OUTPUT_TOKENS)
            )
        for length, rate in prefills.items():
            yield Check(
                f"{shape}, prompts of {length:,}, tokens/s", rate, prefill_rate(steps, length, budget)
            )


def under_arrivals(folder: Path) -> Iterator[Check]:
    """The arrivals of `benchmarks.serving`, through the simulator."""
    for row in csv.DictReader(_ARRIVALS.read_text().splitlines()):
        if row["server"] != "Crossfeed":
            continue
        shape, rate, seconds = row["shape"], float(row["rate"]), 4 if row["shape"] == "granite-1b" else 5
        measured = [float(row[column]) for column in ("ms_per_token", "ttft_p50_ms", "ttft_p95_ms")]
        deployment = colocated(shape, folder, "cache.prefix_caching=false")
        run = Simulation(deployment, chat_trace(rate, seconds), Estimated(deployment, find_gpu("h200"))).run()
        estimated = run.inter_token.mean(), *p50_and_p95(run.first_token)
        for name, ms, estimate in zip(("mean ITL", "TTFT p50", "TTFT p95"), measured, estimated, strict=True):
            yield Check(f"{shape}, {rate:g} requests/s, {name}, ms", ms, 1e3 * estimate)


def published_deployments(folder: Path) -> Iterator[Check]:
    """DeepSeek V3's tokens/s a GPU, from LMSYS's post of 2025-05-05 on large-scale EP. An H800 counts as an H100."""

    def steps(ranks: int, redundant: int, *settings: str, acceptance: float = 0) -> StepEstimator:
        group = (
            f"decode={{ranks: {ranks}, fp8_dispatch: true, two_batch_overlap: true, max_step_tokens: 16384}}"
        )
        eplb = f"experts={{redundant: {redundant}, rebalance_every: 1000}}"
        return steps_of(colocated("deepseek-v3", folder, group, eplb, *settings), "h100", acceptance)

    prefill = steps(32, 32)
    yield Check("SGLang, prefill of 1K, EP32", 57_674 / 8, prefill_rate(prefill, 1024, 16_384))
    yield Check("SGLang, prefill of 4K, EP32", 50_302 / 8, prefill_rate(prefill, 4096, 16_384))
    yield Check("DeepSeek's profile, prefill of 4K, EP32", 62_713 / 8, prefill_rate(prefill, 4096, 16_384))
    yield Check("SGLang, batch 256 at 2K, EP72", 22_282 / 8, 256 / decode_seconds(steps(72, 32), 256, 2000))
    mtp = steps(72, 32, "speculation={method: mtp, tokens: 1, max_batch: 128}", acceptance=0.6)
    yield Check(
        "SGLang, batch 128 at 4K, EP72, simulated MTP", 17_373 / 8, 128 / decode_seconds(mtp, 128, 4000)
    )
    yield Check(
        "DeepSeek's profile, batch 128 at 4K, EP128",
        18_598 / 8,
        128 / decode_seconds(steps(128, 0), 128, 4096),
    )
    yield Check(
        "DeepSeek's service, batch 128 at 5K, EP144",
        14_800 / 8,
        128 / decode_seconds(steps(144, 32), 128, 4989),
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for checks in (one_h200, under_arrivals, published_deployments):
            print("\n| | Measured | Estimated | Error |\n|---|---|---|---|")
            for check in checks(Path(folder)):
                figures = (f"{value:,.{2 * (value < 100)}f}" for value in check[1:])
                print(f"| {check.name} | {' | '.join(figures)} | {check.error:+.0%} |")


if __name__ == "__main__":
    main()
