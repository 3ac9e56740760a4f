"""A decode layer's time on one rank of a wide EP group, with the real step loop and CUDA graphs.

python -m benchmarks.wide_rank [SHAPE] [--ranks 8 32 128] [--batches 128] [--context 4096] [--kernels]
    [--layouts batched] [--routing even skewed] [--fp8-dispatch] [--fp8-cache] [--moe-backend crossfeed] [--tiny]
    [--table cluster/simulator/cost_model/tables/GPU.csv]

The rank is rank 0, and every peer has the same batch. What it receives is made up, in the layout of each all-to-all
back end, and nothing is sent: communication is not in these times. Weights and the KV cache are random.
A layer is the step, less the head and sampling, over the layers that were built.

With several batches, it also derives the output tokens/s of a GPU at 20 and 50 tokens/s per user: every layer of the
model takes the measured time, and then DeepEP's published dispatch and combine, scaled by the bytes, with no overlap.

`--table` appends the routed experts' and the attention kernels' times to a kernel table of the cost model.
"""

import argparse
import csv
import dataclasses
import gc
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from benchmarks.families import seconds
from benchmarks.made_up_peers import MadeUpPeers, PeerTraffic, Routing, RowLayout
from benchmarks.roofline import experts_cost, profile_step
from benchmarks.steps import Steps, fill_randomly
from crossfeed.cluster.planning.gpus import find_gpu
from crossfeed.cluster.simulator.cost_model.attention import attention_kernels
from crossfeed.cluster.simulator.cost_model.kernel_times import KernelRow, KernelTimes
from crossfeed.core.kv_cache.cpu_offload import NO_HOST_TIER
from crossfeed.core.kv_cache.state_layout import StateLayout, choose_page_size
from crossfeed.core.model_options import Fp8Options, MoeBackendName
from crossfeed.core.protocol.events import EngineOutputs
from crossfeed.core.protocol.request import EngineRequest, TokenOutput
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.limits import SchedulerLimits
from crossfeed.core.scheduler.step_shape import DPMetadata, StepShape, shape_step
from crossfeed.models.batch import Batch
from crossfeed.models.config import ExpertsConfig
from crossfeed.models.kernels.fp8_gemm import why_not_w8a8
from crossfeed.models.kernels.moe_backend import choose_moe_backend
from crossfeed.models.model import LoadedModel
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.models.platform import CPU, CUDA, Platform
from crossfeed.models.state_pool import StatePool
from crossfeed.workers.dp_sync import DPSync
from crossfeed.workers.native.engine import NativeEngine
from crossfeed.workers.native.kv.cpu_offload import HostMemory
from crossfeed.workers.native.runner.driver_runner import DriverRunner
from crossfeed.workers.native.step_broadcast import FollowerChannels
from crossfeed.workers.transfer.puller import Puller
from tests.support.published import PUBLISHED, VARIANTS
from tests.support.random_model import RandomCheckpoint, last_layers, layer_count
from tests.support.tiny_configs import CONFIGS

_SHAPES = PUBLISHED | VARIANTS
_LAYERS, _TIMED_STEPS, _MAX_OUTPUT = 4, 40, 512
# By ranks, from DeepEP's docs/legacy.md: low-latency mode on H800s with 400 Gb/s each, for so many values a rank.
_ALL_TO_ALL_MICROSECONDS = {8: 77 + 114, 16: 118 + 195, 32: 155 + 273, 64: 173 + 314, 128: 192 + 369}
_ALL_TO_ALL_VALUES = 128 * 8 * 7168
_TOKENS_PER_USER = (20, 50)


class MirroredSync(DPSync):
    """Every peer schedules what this rank does."""

    def __init__(self, ranks: int, buckets: tuple[int, ...]) -> None:
        super().__init__(None, buckets)
        self._ranks = ranks

    def agree(self, metadata: DPMetadata, unfinished: bool = False) -> StepShape | None:
        return shape_step([metadata] * self._ranks, self._buckets)


class SkipsPrefill:
    """A network that leaves the prompts' pages as they are, which saves most of the benchmark's time."""

    def __init__(self, model: LoadedModel) -> None:
        self._model, self.logits = model, model.network.logits
        self.residual_shape = model.network.residual_shape

    def hidden_states(self, batch: Batch, residual: Tensor | None = None) -> Tensor:
        if batch.chunks:
            return batch.positions.new_zeros(
                len(batch.positions), self.residual_shape[-1], dtype=self._model.dtype
            )
        return self._model.network.hidden_states(batch, residual)


class WideRank(NamedTuple):
    model: LoadedModel
    peers: MadeUpPeers
    platform: Platform
    batch: int
    context: int

    def step_seconds(self) -> float:
        """The engine's time for a step in which the whole batch decodes."""
        layout = StateLayout(self.model.states, choose_page_size(self.model.states, None))
        pages = -(-(self.context + _MAX_OUTPUT) // layout.page_size)
        interval = 4096 if layout.ring_bytes else None
        limits = SchedulerLimits(
            layout.page_size, pages * layout.page_size, self.batch, 16384, False, interval
        )
        pool = randomized(StatePool(layout, self.batch * pages, self.platform.device, limits.rings))
        model = dataclasses.replace(self.model, network=SkipsPrefill(self.model))
        runner, buckets = DriverRunner(model, pool, limits, self.platform), ()
        if self.platform.asynchronous:
            runner.capture_graphs(buckets := (self.batch,), self.peers.ranks)
        engine = NativeEngine(
            runner,
            ExpertGroup(),
            MirroredSync(self.peers.ranks, buckets),
            FollowerChannels([]),
            Puller(pool, self.platform, 0),
            HostMemory(pool, NO_HOST_TIER, self.platform),
            transfer_format={},
            transfer_timeout=10,
            tokenizer="none",
            overlap=self.platform.asynchronous,
        )
        ends: list[float] = []

        def report(outputs: EngineOutputs) -> None:
            if sum(isinstance(event, TokenOutput) for event in outputs.events) == self.batch:
                ends.append(time.perf_counter())
            if len(ends) > _TIMED_STEPS:
                engine.stop()

        for number in range(self.batch):
            prompt = torch.randint(model.vocab_size, (self.context,)).tolist()
            engine.submit(
                EngineRequest(number, prompt, self.context, SamplingParams(_MAX_OUTPUT, temperature=0))
            )
        engine.run(report)
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))

    def forward(self) -> Callable[[], Tensor]:
        steps = Steps(self.model, self.platform.device, self.batch, self.context + 1)
        randomized(steps.pool)
        batch = steps.batch([(self.context, 1)] * self.batch)
        batch = dataclasses.replace(batch, num_tokens_across_dp=(self.batch,) * self.peers.ranks)
        return lambda: self.model.forward(batch)

    def head_seconds(self) -> float:
        hidden = torch.randn(self.batch, self.model.network.residual_shape[-1], device=self.platform.device)
        hidden = hidden.to(self.model.dtype)
        return seconds(lambda: self.model.logits(hidden).argmax(1), self.platform.device, as_graph=True)

    def experts_seconds(self) -> float:
        """From the rows' arrival to the outputs that are handed back."""
        tokens, layers = self.peers.no_tokens, self.model.expert_layers
        counts = (self.batch,) * self.peers.ranks
        return seconds(
            lambda: [layer.send(tokens, counts)() for layer in layers], self.platform.device, True
        ) / len(layers)

    def rooflines(self) -> tuple[float, float]:
        """Of a layer, and of its routed experts. They are the sums of their kernels'."""
        counts = self.peers.counts(self.batch * self.peers.ranks)
        experts = experts_cost(counts, *self.model.expert_layers[0].weights).roofline
        return profile_step(self.forward()).kernel_rooflines / _LAYERS + experts, experts


def table_rows(rank: WideRank, config: ExpertsConfig, gpu: str, label: str) -> list[KernelRow]:
    """The routed experts, and attention if the model has one kind of it. Rooflines are by that GPU's peaks."""
    times = KernelTimes(find_gpu(gpu), is_float32=False)
    counts = rank.peers.counts(rank.batch * rank.peers.ranks)
    cost = experts_cost(counts, *rank.model.expert_layers[0].weights)
    compute = cost.macs * times.mac_seconds() + cost.fp8_macs * times.mac_seconds(1)
    rows = [("experts", cost.bytes * times.byte_seconds, compute, rank.experts_seconds())]
    if len(kernels := attention_kernels(config, rank.model.states, tp_size=1)) == 1:
        kernel, calls = kernels[0], profile_step(rank.forward()).attention_calls
        pairs = rank.batch * kernel.keys(rank.context)
        measured = seconds(lambda: [call() for call in calls], rank.platform.device, True) / kernel.layers
        memory, compute = kernel.key_bytes * times.byte_seconds, kernel.decode_macs * times.mac_seconds()
        rows.append((kernel.decode, pairs * memory, pairs * compute, measured))
    return [KernelRow(name, *(float(f"{each * 1e6:.4g}") for each in row), label) for name, *row in rows]


def append_rows(table: Path, rows: list[KernelRow]) -> None:
    with table.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows if file.tell() else [KernelRow._fields, *rows])


def randomized(pool: StatePool) -> StatePool:
    fill_randomly(pool)
    return pool


def kernel_microseconds(forward: Callable[[], Tensor]) -> dict[str, float]:
    """Each kernel's share of a layer: from the end of the kernel before it, since with PDL they overlap."""
    forward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    ends = sorted((e.time_range.end, e.name) for e in profile.events() if e.device_type.name == "CUDA")
    shares: dict[str, float] = defaultdict(float)
    for (before, _), (end, name) in itertools.pairwise(ends):
        shares[name.strip("_").removesuffix("_kernel")[:30]] += (end - before) / _LAYERS
    return shares


@torch.inference_mode()
def report(config: dict, ranks: int, platform: Platform, arguments: argparse.Namespace) -> None:
    has_w8a8 = not why_not_w8a8(RandomCheckpoint(config).config.quantization_config)
    fp8 = Fp8Options(arguments.fp8_cache, has_w8a8)
    has_w8a8_experts = RandomCheckpoint(config, fp8).has_w8a8_experts
    backend = choose_moe_backend(arguments.moe_backend, platform.device, "bfloat16", has_w8a8_experts)
    fp8 = fp8._replace(moe_backend=backend.name)
    fp8_dispatch = has_w8a8_experts if arguments.fp8_dispatch is None else arguments.fp8_dispatch
    traffics = [
        PeerTraffic(layout, routing, fp8_dispatch)
        for routing in arguments.routing
        for layout in arguments.layouts
    ]
    checkpoint = RandomCheckpoint(last_layers(config, _LAYERS), fp8)
    peers = MadeUpPeers(ranks, checkpoint.config, platform.device, traffics[0])
    model = checkpoint.draw("bfloat16", platform.device, peers)
    print(f"| {ranks} | MoE backend: {backend.name}; FP8 dispatch: {fp8_dispatch} |")
    steps: dict[int, float] = {}  # the whole model's seconds, by batch
    for batch, peers.traffic in itertools.product(arguments.batches, traffics):
        rank = WideRank(model, peers, platform, batch, arguments.context)
        head = rank.head_seconds()
        layer = (rank.step_seconds() - head) / _LAYERS
        share = batch * config["num_experts_per_tok"] * checkpoint.config.hidden_size / _ALL_TO_ALL_VALUES
        all_to_all = _ALL_TO_ALL_MICROSECONDS.get(ranks, math.nan) * 1e-6 * share
        steps.setdefault(batch, head + layer_count(config) * (layer + all_to_all))
        layer_roofline, experts_roofline = rank.rooflines()
        times = layer, layer_roofline, rank.experts_seconds(), experts_roofline
        names = ranks, batch, peers.traffic.layout, peers.traffic.routing
        print(
            f"| {' | '.join(map(str, names))} | {' | '.join(f'{t * 1e6:.0f}' for t in times)} |", flush=True
        )
        if arguments.kernels and peers.traffic == traffics[0]:
            shares = kernel_microseconds(rank.forward())
            print(f"| | {', '.join(f'{name} {share:.1f}' for name, share in shares.items())} |", flush=True)
        if table := arguments.table:
            label = f"{arguments.shape}: ranks, batch, layout, routing {names}; context {arguments.context}"
            append_rows(table, table_rows(rank, checkpoint.config, table.stem, label))
        gc.collect()
    if len(steps) > 1:
        batches, times = zip(*sorted(steps.items()), strict=True)
        for speed in _TOKENS_PER_USER:
            batch = np.interp(1 / speed, times, batches, left=math.nan, right=math.nan)
            print(f"| {ranks} | {batch:.0f} | derived: {batch * speed:,.0f} tokens/s at {speed} per user |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", nargs="?", choices=_SHAPES, default="deepseek-v3")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 32, 128])
    parser.add_argument("--batches", type=int, nargs="+", default=[128])
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--layouts", choices=get_args(RowLayout), nargs="+", default=get_args(RowLayout))
    parser.add_argument("--routing", choices=get_args(Routing), nargs="+", default=get_args(Routing))
    parser.add_argument("--moe-backend", choices=get_args(MoeBackendName), default="auto")
    parser.add_argument("--fp8-dispatch", action=argparse.BooleanOptionalAction, help="default: if W8A8")
    for flag in ("--fp8-cache", "--kernels"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--table", type=Path, help="a kernel table, named after its GPU, such as h200.csv")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to try this program")
    arguments = parser.parse_args()
    config = CONFIGS["deepseek_v3"] | {"num_hidden_layers": 8} if arguments.tiny else _SHAPES[arguments.shape]
    print(
        "| Ranks | Batch | Layout | Routing | Layer, µs | Roofline | Experts | Roofline |\n"
        + "|---" * 8
        + "|"
    )
    for ranks in arguments.ranks:
        report(config, ranks, CPU if arguments.tiny else CUDA, arguments)


if __name__ == "__main__":
    main()
