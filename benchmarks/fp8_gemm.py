"""Times DeepSeek V3's block-FP8 GEMMs and routed experts, with exact products (W8A16) and with FP8 products (W8A8).

python -m benchmarks.fp8_gemm [--tokens N]... [--tiles]

W8A8 includes quantizing the activations. `--tiles` also forces each tile of the Hopper kernel in turn, which gives
the figures that it chooses by.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple, replace
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.families import seconds
from crossfeed.models.kernels.activation import SILU
from crossfeed.models.kernels.fused_moe import fused_experts
from crossfeed.models.kernels.linear import linear
from crossfeed.models.kernels.triton import fp8_gemm
from crossfeed.models.kernels.triton.hopper import fp8_gemm as hopper
from crossfeed.models.kernels.triton.precompile import compiling_only
from crossfeed.models.quantization.quantized import ActQuant, Quantized
from tests.models.kernels.formats import random_quantized
from tests.models.kernels.harness import KernelHarness

HIDDEN, WIDTH, EXPERTS, TOP_K = 7168, 2048, 256, 8
DENSE = [(2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048)]  # outputs, inputs
W8A8 = ActQuant(torch.float8_e4m3fn, pow2_scales=False)
_MIN_BYTES = 2**28  # of a case's copies of its weights, which must overflow the L2 cache
_HARNESS = KernelHarness("cuda", torch.bfloat16)


class GemmCase(NamedTuple):
    name: str
    run: Callable[..., object]  # takes one copy of the weights
    copies: list[list[Quantized]]


@functools.cache
def weights(*shapes: tuple[int, int, int]) -> list[list[Quantized]]:
    copies = -(-_MIN_BYTES // sum(matrices * n * k for matrices, n, k in shapes))
    return [[random_quantized(_HARNESS, "fp8", *shape) for shape in shapes] for _ in range(copies)]


def cases(tokens: int) -> Iterator[GemmCase]:
    for n, k in DENSE:
        run = functools.partial(linear, _HARNESS.random(tokens, k))
        yield GemmCase(f"{tokens} x {n} x {k}", run, [[stack[0]] for [stack] in weights((1, n, k))])
    for ranks in (8, 32, 128):  # this rank gets its share of the ids that all ranks send
        local = EXPERTS // ranks
        top_k = min(TOP_K, local // 2)
        rows = tokens * TOP_K // top_k
        topk_weights, ids = torch.rand(rows, local, device="cuda").topk(top_k)
        arguments = _HARNESS.random(rows, HIDDEN), ids.int(), topk_weights
        run = functools.partial(fused_experts, *arguments, activation=SILU, expected_ids=ids.numel())
        stacks = weights((local, 2 * WIDTH, HIDDEN), (local, HIDDEN, WIDTH))
        yield GemmCase(f"{tokens} tokens a rank, {local} experts", run, stacks)


def variants(case: GemmCase, tiles: Sequence[hopper.Fp8Tile]) -> Iterator[Callable[[], object]]:
    def run(quant: ActQuant | None, tile: hopper.Fp8Tile | None = None) -> None:
        with ExitStack() as patches:
            if tile:
                patches.enter_context(mock.patch.object(hopper, "choose_tile", return_value=tile))
                patches.enter_context(
                    mock.patch.object(fp8_gemm, "_cublas_has_block_scaling", lambda _: False)
                )
            for copy in case.copies:
                case.run(*(replace(weight, act_quant=quant) for weight in copy))

    yield from (functools.partial(run, quant) for quant in (None, W8A8))
    yield from (functools.partial(run, W8A8, tile) for tile in tiles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 256, 512, 2048, 8192])
    parser.add_argument("--tiles", action="store_true")
    arguments = parser.parse_args()
    tiles = list(hopper.TILE_MICROSECONDS) if arguments.tiles else []
    rows = [(case, list(variants(case, tiles))) for tokens in arguments.tokens for case in cases(tokens)]
    with compiling_only():
        for run in (run for _, runs in rows for run in runs):
            run()
    names = [
        "µs",
        "W8A16",
        "W8A8",
        *(",".join(f"{size:d}" for size in astuple(tile)) for tile in tiles),
    ]
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")
    for case, runs in rows:
        times = (seconds(run, torch.device("cuda"), as_graph=True) / len(case.copies) for run in runs)
        print(f"| {case.name} | {' | '.join(f'{each * 1e6:.1f}' for each in times)} |", flush=True)


if __name__ == "__main__":
    main()
