"""Times each GPU kernel on the Granite 1B-A400M shape in bfloat16: `python -m benchmarks.kernels`

A figure is the time per layer of a CUDA graph that runs the kernel once for every layer, so weights and
pages come from memory, not from a cache. DeepSeek's wider experts, in each number format, come last.
A roofline is bytes or operations over an H200's measured ceiling.
"""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.roofline import KernelCost
from crossfeed.core.kv_cache.state_layout import PagedState, StateLayout
from crossfeed.models.batch import Batch, Span, StateKey
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.fused_moe import fused_experts
from crossfeed.models.kernels.linear import linear, prepare_matrix
from crossfeed.models.kernels.moe_gate import GateConfig, select_experts
from crossfeed.models.kernels.norm import fused_add_rms_norm
from crossfeed.models.kernels.rope import Rotary, rotate_and_store
from crossfeed.models.kernels.sampling import sample_tokens
from crossfeed.models.state_pool import StatePool
from tests.models.kernels.formats import random_quantized
from tests.models.kernels.harness import KernelHarness

LAYERS, HIDDEN, VOCABULARY = 24, 1024, 49155
HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 16, 8, 64, 32
EXPERTS, TOP_K, EXPERT_WIDTH = 32, 8, 512
CONTEXT, PROMPT = 1200, 4096
DEVICE = torch.device("cuda")


class Case(NamedTuple):
    name: str
    run: Callable[[int], object]  # takes the layer
    values: float  # that must be read or written, at two bytes each
    macs: float = 0  # multiply-accumulates, at two operations each

    @property
    def roofline(self) -> float:
        return KernelCost(2 * self.values, self.macs).roofline


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


@functools.cache
def weights(*shape: int) -> list[Tensor]:
    return [random(*shape) * 0.02 for _ in range(LAYERS)]


def make_batch(decodes: int, prompts: int, context: int = CONTEXT) -> Batch:
    """Sequences on scattered pages, which hold random values."""
    sequences, pages_each = decodes + prompts, -(-(PROMPT if prompts else context) // PAGE_SIZE)
    layout = StateLayout(
        (PagedState("kv", tuple(range(LAYERS)), KV_HEADS, 2 * HEAD_SIZE, "bfloat16"),), PAGE_SIZE
    )
    pool = StatePool(layout, sequences * pages_each, DEVICE)
    pool.memory.view(torch.bfloat16).normal_()
    chunks = tuple(Span(decodes + n * PROMPT, PROMPT, decodes + n, 0) for n in range(prompts))
    positions = [context - 1] * decodes + [*range(PROMPT)] * prompts
    indices = functools.partial(torch.tensor, dtype=torch.int32, device=DEVICE)
    return Batch(
        token_ids=torch.randint(VOCABULARY, (len(positions),), dtype=torch.int32, device=DEVICE),
        positions=indices(positions),
        slots=indices([*range(decodes)] + [chunk.slot for chunk in chunks for _ in range(PROMPT)]),
        decodes=decodes,
        chunks=chunks,
        chunk_table=indices(chunks).view(-1, 4),
        page_table=torch.randperm(pool.pages, dtype=torch.int32, device=DEVICE).view(sequences, -1),
        state=pool.views,
        num_tokens_across_dp=(len(positions),),
    )


def attention_cases(batch: Batch) -> Iterator[Case]:
    caches = [batch.state[StateKey("kv", layer)] for layer in range(LAYERS)]
    qkv = random(len(batch.positions), HEADS + 2 * KV_HEADS, HEAD_SIZE)
    rotary = Rotary(torch.logspace(0, -6, HEAD_SIZE // 2, device=DEVICE))
    yield Case("rotate_and_store", lambda n: rotate_and_store(qkv, rotary, caches[n], batch), 2 * qkv.numel())
    yield Case(
        "paged_attention",
        lambda n: paged_attention(qkv[:, :HEADS], caches[n], batch, 1 / HEAD_SIZE),
        values=sum(span.position + span.length for span in batch.spans()) * KV_HEADS * 2 * HEAD_SIZE,
        macs=int((batch.positions + 1).sum()) * HEADS * 2 * HEAD_SIZE,
    )


def expert_cases(tokens: int) -> Iterator[Case]:
    hidden, routers = random(tokens, HIDDEN), weights(EXPERTS, HIDDEN)
    w13, w2 = weights(EXPERTS, 2 * EXPERT_WIDTH, HIDDEN), weights(EXPERTS, HIDDEN, EXPERT_WIDTH)
    yield Case(
        "select_experts",
        lambda n: select_experts(hidden, routers[n], GateConfig(TOP_K)),
        (tokens + EXPERTS) * HIDDEN,
    )
    topk_ids, topk_weights = select_experts(hidden, routers[0], GateConfig(TOP_K))
    touched, expert_size = len(topk_ids.unique()), 3 * EXPERT_WIDTH * HIDDEN
    yield Case(
        f"fused_experts, {touched} experts",
        lambda n: fused_experts(hidden, topk_ids, topk_weights, w13[n], w2[n]),
        values=touched * expert_size,
        macs=tokens * TOP_K * expert_size,
    )


def wide_expert_cases(tokens: int) -> Iterator[Case]:
    """DeepSeek V2-Lite's. The layers share one stack, which is far larger than the cache, but choose anew."""
    experts, top_k, width, hidden = 64, 6, 1408, random(tokens, 2048)
    topk_weights, topk_ids = torch.rand(LAYERS, tokens, experts, device=DEVICE).topk(top_k)
    topk_ids, expert_size = topk_ids.int(), 3 * width * hidden.shape[1]
    touched = statistics.mean(len(ids.unique()) for ids in topk_ids)
    shapes = (experts, 2 * width, hidden.shape[1]), (experts, hidden.shape[1], width)
    harness = KernelHarness(DEVICE.type, torch.bfloat16)
    for name, bits in {"bfloat16": 16, "fp8-joined": 8, "mxfp8": 8.25, "mxfp4": 4.25}.items():
        stacks = [random(*s) * 0.02 if bits == 16 else random_quantized(harness, name, *s) for s in shapes]
        yield Case(
            f"wide experts, {name}",
            lambda n, stacks=stacks: fused_experts(hidden, topk_ids[n], topk_weights[n], *stacks),
            values=touched * expert_size * bits / 16,
            macs=tokens * top_k * expert_size,
        )


def gemm_case(name: str, tokens: int, stored: list[Tensor]) -> Case:
    x, matrices = random(tokens, HIDDEN), [prepare_matrix(matrix) for matrix in stored]
    size = stored[0].numel()
    return Case(name, lambda n: linear(x, matrices[n % len(matrices)]), size, tokens * size)


def cases(batch: Batch) -> Iterator[Case]:
    tokens, sequences = len(batch.positions), batch.decodes + len(batch.chunks)
    residual, update, norm_weight = random(tokens, HIDDEN), random(tokens, HIDDEN), random(HIDDEN)
    yield Case(
        "fused_add_rms_norm",
        lambda _: fused_add_rms_norm(residual, update, 0.2, norm_weight, 1e-6),
        4 * tokens * HIDDEN,
    )
    yield gemm_case("linear, qkv", tokens, weights((HEADS + 2 * KV_HEADS) * HEAD_SIZE, HIDDEN))
    yield from attention_cases(batch)
    yield gemm_case("linear, output", tokens, weights(HIDDEN, HIDDEN))
    yield from expert_cases(tokens)
    yield gemm_case("linear, head", sequences, [random(VOCABULARY, HIDDEN)])
    logits, seeds = random(sequences, VOCABULARY), torch.arange(sequences, device=DEVICE)
    settings = torch.ones(sequences, device=DEVICE), seeds, batch.positions[:sequences]
    yield Case("sample_tokens", lambda _: sample_tokens(logits, *settings), logits.numel())
    yield from wide_expert_cases(tokens)


def seconds_per_layer(run: Callable[[int], object], replays: int = 9) -> float:
    run(0)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in range(LAYERS):
            run(layer)
    # Nothing waits between replays, so that launching one hides behind the one before.
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / 1e3 / LAYERS


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    steps = {f"Decode, batch {n}, context {CONTEXT}": (n, 0) for n in (1, 16, 64, 256)}
    for title, sequences in (steps | {f"Prefill, 2 prompts of {PROMPT}": (0, 2)}).items():
        print(f"\n{title:<34}{'µs':>8}{'roofline':>9}")
        for case in cases(make_batch(*sequences)):
            print(f"  {case.name:<32}{seconds_per_layer(case.run) * 1e6:8.1f}{case.roofline * 1e6:9.1f}")


if __name__ == "__main__":
    main()
