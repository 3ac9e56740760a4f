"""Decode and prefill beside their rooflines, for models that are too large for one GPU.

python -m benchmarks.families [SHAPE]... [--fp8-cache] [--fp8-products] [--tiny]

Each has its published widths and number format, random weights and state, and as many of its last layers as
fit. A step is the layers and the head. Decode replays a CUDA graph, and prefill is launched from Python, as they are
when serving. *Attention* is the same step's kernels that select, compress and attend, in a graph of their own.
"""

import argparse
import bisect
import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.roofline import profile_step
from benchmarks.steps import Steps, fill_randomly
from crossfeed.core.kv_cache.state_layout import StateLayout, choose_page_size
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import Fp8Options
from crossfeed.models.platform import CPU, CUDA, Platform
from tests.support.published import PUBLISHED, VARIANTS
from tests.support.random_model import RandomCheckpoint, last_layers, layer_count
from tests.support.tiny_configs import CONFIGS

# With the tiny config of the same family.
SHAPES = {
    "deepseek-v3.2": "deepseek_v32",
    "deepseek-v4-flash": "deepseek_v4",
    "minimax-m3": "minimax_m3",
    "minimax-m3-mxfp8": "minimax_m3",
    "sarvam-105b": "sarvam_mla",
    "sarvam-30b": "sarvam_moe",
}
_MEMORY_FRACTION = 0.75  # for weights and state; loading and the steps need the rest
_RUNS = 5


class RunSize(NamedTuple):
    platform: Platform
    contexts: tuple[int, ...]
    decodes: int
    chunk: int  # a prefill step has two, which end at the context


FULL, TINY = RunSize(CUDA, (4096, 65536), 64, 4096), RunSize(CPU, (80, 260), 3, 80)


def layers_that_fit(config: dict, fp8: Fp8Options, scale: RunSize, free_bytes: int) -> int:
    def needed(layers: int) -> float:
        model = RandomCheckpoint(last_layers(config, layers), fp8).outline("bfloat16", Layout())
        state = StateLayout(model.states, choose_page_size(model.states, None))
        sequence = state.page_bytes * max(scale.contexts) / state.page_size + state.ring_bytes
        return model.weight_bytes + scale.decodes * sequence

    layers = bisect.bisect(range(1, layer_count(config) + 1), _MEMORY_FRACTION * free_bytes, key=needed)
    if not layers:
        raise SystemExit("not even one layer fits this device")
    return layers


def seconds(run: Callable[[], object], device: torch.device, as_graph: bool) -> float:
    run()  # compiles
    if as_graph and device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    repeats = 10 if as_graph and device.type == "cuda" else 1  # in a row, which hides their launches
    times = []
    for _ in range(_RUNS):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times)


def measure(steps: Steps, spans: list[tuple[int, int]]) -> str:
    batch, length = steps.batch(spans), spans[0][1]
    step = functools.partial(steps.logits, batch, slice(length - 1, None, length))
    profile = profile_step(step)
    if not step().isfinite().all():
        raise SystemExit("the logits are not finite, so routing and selection would not be typical")

    def attend() -> None:
        for call in profile.attention_calls:
            call()

    def beside(roofline: float, time: float) -> str:
        return f"{time * 1e3:.2f} | {roofline * 1e3:.2f} | {roofline / time:.0%}"

    whole = beside(profile.whole.roofline, seconds(step, steps.device, as_graph=length == 1))
    apart = beside(profile.attention.roofline, seconds(attend, steps.device, as_graph=True))
    return f"{whole} | {apart} | {statistics.mean(profile.experts_touched):.1f}"


@torch.inference_mode()
def report(name: str, config: dict, fp8: Fp8Options, scale: RunSize) -> None:
    layers, device = layers_that_fit(config, fp8, scale, scale.platform.free_memory()), scale.platform.device
    model = RandomCheckpoint(last_layers(config, layers), fp8).draw("bfloat16", device)
    torch.cuda.empty_cache()
    steps = Steps(model, device, scale.decodes, max(scale.contexts))
    fill_randomly(steps.pool)
    for context in scale.contexts:
        kinds = {
            f"decode, batch {scale.decodes}": [(context - 1 - slot, 1) for slot in range(scale.decodes)],
            f"prefill, 2 x {scale.chunk}": [(context - scale.chunk, scale.chunk)] * 2,
        }
        for kind, spans in kinds.items():
            print(f"| {name} | {layers} | {kind} | {context} | {measure(steps, spans)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--fp8-cache", action="store_true")
    parser.add_argument("--fp8-products", action="store_true", help="for the shapes that have FP8 weights")
    parser.add_argument("--tiny", action="store_true", help="tiny models on the CPU, to try this program")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"unknown shape {unknown.pop()}")
    scale = TINY if arguments.tiny else FULL
    scale.platform.check_available()

    print(f"{scale.platform.device_name()}, torch {torch.__version__}\n")
    print(
        "| Shape | Layers | Step | Context | ms | Roofline | Reached "
        "| Attention, ms | Roofline | Reached | Experts touched |"
    )
    print("|---" * 11 + "|")
    for name in arguments.shapes or SHAPES:
        config = (PUBLISHED | VARIANTS)[name]
        if arguments.tiny:
            config = CONFIGS[SHAPES[name]] | {
                key: config[key] for key in config.keys() & {"quantization_config", "expert_dtype"}
            }
        report(
            name,
            config,
            Fp8Options(arguments.fp8_cache, arguments.fp8_products and "quantization_config" in config),
            scale,
        )
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
