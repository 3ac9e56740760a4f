"""Times DeepSeek V3's GEMMs with FP8 weights, as W8A16 and as W8A8, to choose between them.

python -m benchmarks.fp8_gemm [--tiny]

The middle column forces W8A8 at every size. It includes quantizing the activations.
"""

import argparse
import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import torch

from benchmarks.families import seconds
from crossfeed.models.kernels import fp8_gemm
from crossfeed.models.kernels.fused_moe import fused_experts
from crossfeed.models.kernels.linear import linear
from crossfeed.models.quantization.quantized import Quantized
from tests.models.kernels.formats import random_quantized
from tests.models.kernels.harness import KernelHarness

_COPIES = 8  # of a dense matrix, which together overflow the L2 cache


def report(
    name: str, run: Callable[..., object], weights: list[list[Quantized]], device: torch.device
) -> None:
    def microseconds(input_scales: str | None, forced: bool = False) -> str:
        copies = [[replace(weight, input_scales=input_scales) for weight in copy] for copy in weights]
        with ExitStack() as patches:
            if forced:
                patches.enter_context(
                    mock.patch.multiple(fp8_gemm, _MAX_W8A16_TOKENS=16, _MAX_W8A16_TOKENS_PER_EXPERT=0)
                )
            each = seconds(lambda: [run(*copy) for copy in copies], device, as_graph=True) / len(copies)
        return f"{each * 1e6:.0f}"

    times = [microseconds(None), microseconds("float", forced=True), microseconds("float")]
    print(f"| {name} | {' | '.join(times)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small sizes on the CPU, to try this program")
    tiny = parser.parse_args().tiny
    harness = KernelHarness("cpu" if tiny else "cuda", torch.bfloat16)
    device, matrices = torch.device(harness.device), functools.partial(random_quantized, harness, "fp8")
    hidden, width, experts = (256, 128, 8) if tiny else (7168, 2048, 64)

    print("| µs | Dequantised | FP8 | With fp8_products |\n|---|---|---|---|")
    for tokens in (130,) if tiny else (32, 64, 128, 256, 512, 2048, 8192):
        for inputs, outputs in ((hidden, width), (8 * width, hidden)):
            weights = [[matrices(1, outputs, inputs)[0]] for _ in range(_COPIES)]
            run = functools.partial(linear, harness.random(tokens, inputs))
            report(f"{tokens} tokens, {inputs} to {outputs}", run, weights, device)
        topk_weights, ids = torch.rand(tokens, experts, device=device).topk(8)
        run = functools.partial(fused_experts, harness.random(tokens, hidden), ids.int(), topk_weights)
        stacks = [matrices(experts, 2 * width, hidden), matrices(experts, hidden, width)]
        report(f"{tokens} tokens, 8 of {experts} experts", run, [stacks], device)


if __name__ == "__main__":
    main()
