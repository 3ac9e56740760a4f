"""Times each family's attention kernels at published widths: `python -m benchmarks.attention`

Figures and rooflines are as in `benchmarks.kernels`. Projections are left out. The dense kinds also take whole prompts
beside cuDNN, which is given contiguous keys and values. *Plan* is what its first call for another length takes.
All is in bfloat16, but for the last table's FP8 cache.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.kernels import DEVICE, Case, random, seconds_per_layer
from crossfeed.models.batch import Batch, Span
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.block_sparse import BlockSparseConfig, block_sparse_attention, select_blocks
from crossfeed.models.kernels.mla_decode import (
    LatentCache,
    indexer_topk,
    mla_absorbed_attention,
    sparse_mla_attention,
)
from crossfeed.models.kernels.mla_prefill import mla_prefill_attention
from crossfeed.models.kernels.paged_cache import pack
from crossfeed.models.kernels.rope import Rotary
from crossfeed.models.kernels.sliding_window import Compression, compress, sliding_window_attention

CHUNK, PROMPT_TOKENS, LONGEST_CONTEXT = 2048, 8192, 2**20
_UNCACHED_VALUES = 2**28  # far more than an L2 cache holds


class AttentionStep:
    """`decodes` decodes, or without any, `count` prefill chunks. Each ends at `context`, on scattered pages."""

    def __init__(
        self, decodes: int, context: int, page_size: int, chunk: int = CHUNK, count: int = 1
    ) -> None:
        self.sequences, self.context, self.page_size = decodes or count, context, page_size
        self.tokens = decodes or count * chunk
        self.pages = self.sequences * -(-context // page_size)
        indices = functools.partial(torch.tensor, dtype=torch.int32, device=DEVICE)
        self._positions = [context - 1] * decodes or [*range(context - chunk, context)] * count
        chunks = () if decodes else tuple(Span(n * chunk, chunk, n, context - chunk) for n in range(count))
        page_table = torch.zeros(self.sequences, LONGEST_CONTEXT // page_size, dtype=torch.int32)
        page_table[:, : self.pages // self.sequences] = torch.randperm(self.pages).view(self.sequences, -1)
        self.batch = Batch(
            token_ids=indices([0] * self.tokens),
            positions=indices(self._positions),
            slots=indices([*range(decodes)] or [row // chunk for row in range(self.tokens)]),
            decodes=decodes,
            chunks=chunks,
            chunk_table=indices(chunks).view(-1, 4),
            page_table=page_table.to(DEVICE),
            state={},
            num_tokens_across_dp=(self.tokens,),
        )

    def caches(self, width: int, heads: int = 1, ratio: int = 1) -> Callable[[int], Tensor]:
        """By layer. Large ones repeat."""
        page = heads * self.page_size // ratio * width
        layers = min(24, 1 + -(-_UNCACHED_VALUES // (self.pages * page)))
        pool = random(self.pages, heads, layers, self.page_size // ratio, width)
        return lambda layer: pool[:, :, layer % layers]

    def work(
        self, values: int, macs: int, ratio: int = 1, max_keys: int = LONGEST_CONTEXT
    ) -> tuple[int, int]:
        """The step's values and MACs, from those for one key. A token reads up to `max_keys` keys."""
        pairs = sum(min(max_keys, (position + 1) // ratio) for position in self._positions)
        return values * min(pairs, self.sequences * (self.context // ratio)), macs * pairs


def mla(step: AttentionStep, heads: int) -> Iterator[Case]:
    batch, cache = step.batch, step.caches(576)
    if batch.decodes:
        queries, work = random(step.tokens, heads, 576), step.work(576, heads * (576 + 512))
        yield Case(
            "mla_absorbed_attention",
            lambda n: mla_absorbed_attention(queries, cache(n), batch, 0.04, 512),
            *work,
        )
    else:
        queries, up = random(step.tokens, heads, 192), random(heads, 256, 512) * 0.04
        work = step.work(576, heads * (192 + 128))
        yield Case(
            "mla_prefill_attention",
            lambda n: mla_prefill_attention(queries, up, cache(n), batch, 0.07),
            *work,
        )


def indexer(step: AttentionStep, top_k: int, ratio: int) -> Case:
    keys, queries, weights = (
        step.caches(128, ratio=ratio),
        random(step.tokens, 64, 128),
        random(step.tokens, 64),
    )
    return Case(
        "indexer_topk",
        lambda n: indexer_topk(queries, weights, keys(n), step.batch, top_k, ratio),
        *step.work(128, 64 * 128, ratio),
    )


def deepseek_v32(step: AttentionStep) -> Iterator[Case]:
    yield (select := indexer(step, top_k=2048, ratio=1))
    queries, cache, selected = random(step.tokens, 128, 576), step.caches(576), cast(Tensor, select.run(0))
    yield Case(
        "sparse_mla_attention",
        lambda n: sparse_mla_attention(queries, cache(n), step.batch, 0.04, 512, selected),
        *step.work(576, 128 * (576 + 512), max_keys=2048),
    )


def compression(step: AttentionStep, ratio: int) -> Case:
    groups, cache = 2 if ratio == 4 else 1, step.caches(512, ratio=ratio)
    rows, ring = random(step.tokens, groups * 1024), random(step.sequences, groups * ratio, groups * 1024)
    rotary = Rotary(torch.logspace(0, -5, 32, device=DEVICE), adjacent=True)
    config = Compression(ratio, groups == 2, random(ratio, groups * 512).float(), random(512), 1e-6, rotary)
    pooled_rows = groups * (step.batch.decodes * ratio or step.tokens)
    return Case(
        f"compress, {ratio}", lambda n: compress(rows, ring, cache(n), step.batch, config), pooled_rows * 1024
    )


def window(step: AttentionStep, ratio: int, selected: Tensor | None = None) -> Case:
    """With compressed entries. The queries and output count, being about as large as what a token reads."""
    queries, rows, sinks = random(step.tokens, 64, 512), random(step.tokens, 512), random(64).float()
    rings, cache = random(24, step.sequences, 128, 512), step.caches(512, ratio=ratio)
    values, macs = step.work(
        512, 64 * 2 * 512, ratio, LONGEST_CONTEXT if selected is None else selected.shape[1]
    )
    return Case(
        f"sliding_window_attention, {ratio}",
        lambda n: sliding_window_attention(
            queries, rows, rings[n], step.batch, 0.04, 128, sinks, LatentCache(cache(n), ratio, selected)
        ),
        values + 2 * queries.numel() + rings[0].numel(),
        macs + queries.numel() * 2 * 128,
    )


def deepseek_v4_flash(step: AttentionStep) -> Iterator[Case]:
    yield from (compression(step, ratio) for ratio in (4, 128))
    yield (select := indexer(step, top_k=512, ratio=4))
    yield window(step, 4, cast(Tensor, select.run(0)))
    yield window(step, 128)


def minimax_m3(step: AttentionStep) -> Iterator[Case]:
    batch, keys, cache = step.batch, step.caches(128), step.caches(256, heads=4)
    index_queries, config = random(step.tokens, 4, 128), BlockSparseConfig(128, 16, 0, 1, "max")

    def select(layer: int) -> Tensor:
        return select_blocks(index_queries, keys(layer), batch, 0.09, config)

    yield Case("select_blocks", select, *step.work(128, 4 * 128))
    queries, blocks = random(step.tokens, 64, 128), select(0)
    work = step.work(4 * 256, 64 * 256, max_keys=16 * 128)
    yield Case(
        "block_sparse_attention",
        lambda n: block_sparse_attention(queries, cache(n), batch, 0.09, blocks, 128),
        *work,
    )


def gqa(step: AttentionStep, heads: int, kv_heads: int) -> Iterator[Case]:
    queries, cache = random(step.tokens, heads, 64), step.caches(128, heads=kv_heads)
    work = step.work(kv_heads * 128, heads * 128)
    yield Case("paged_attention", lambda n: paged_attention(queries, cache(n), step.batch, 0.125), *work)


# With their page sizes.
FAMILIES: dict[str, tuple[Callable[[AttentionStep], Iterator[Case]], int]] = {
    "V2-Lite": (functools.partial(mla, heads=16), 32),
    "Sarvam 105B": (functools.partial(mla, heads=64), 32),
    "V3": (functools.partial(mla, heads=128), 32),
    "V3.2": (deepseek_v32, 32),
    "V4-Flash": (deepseek_v4_flash, 128),
    "M3": (minimax_m3, 32),
    "Sarvam 30B": (functools.partial(gqa, heads=64, kv_heads=4), 32),
    "Granite": (functools.partial(gqa, heads=16, kv_heads=8), 32),
}
# The heads and the width of the queries, the keys and the values.
DENSE = {
    "V2-Lite": ((16, 192), (16, 192), (16, 128)),
    "Sarvam 105B": ((64, 192), (64, 192), (64, 128)),
    "Sarvam 30B": ((64, 64), (4, 64), (4, 64)),
    "Granite": ((16, 64), (8, 64), (8, 64)),
}


def report(title: str, decodes: int, context: int, families: list[str]) -> None:
    print(f"\n{f'{title}, context {context}':<40}{'µs':>9}{'roofline':>9}")
    for family in families:
        cases, page_size = FAMILIES[family]
        for case in cases(AttentionStep(decodes, context, page_size)):
            seconds = seconds_per_layer(case.run, replays=5 if decodes else 1)
            print(f"  {family:<14}{case.name:<24}{seconds * 1e6:9.1f}{case.roofline * 1e6:9.1f}")


def cudnn(inputs: list[Tensor]) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)


def report_beside_cudnn(prompts: int, length: int) -> None:
    print(f"\n{f'Prompts, {prompts} of {length}':<40}{'µs':>9}{'roofline':>9}{'cuDNN':>9}{'plan':>9}")
    for family, shapes in DENSE.items():
        cases, page_size = FAMILIES[family]
        (case,) = cases(AttentionStep(0, length, page_size, length, prompts))
        inputs, shorter = (
            [random(prompts, heads, tokens, width) for heads, width in shapes]
            for tokens in (length, length - 256)
        )
        own = seconds_per_layer(case.run, replays=5)
        theirs = seconds_per_layer(lambda _, inputs=inputs: cudnn(inputs), replays=5)
        start = time.perf_counter()
        cudnn(shorter)
        figures = own, case.roofline, theirs, time.perf_counter() - start
        print(f"  {family:<14}{case.name:<24}" + "".join(f"{seconds * 1e6:9.1f}" for seconds in figures))


def report_fp8_cache(heads: int, kv_heads: int, head_size: int, step: AttentionStep) -> None:
    queries, cache = random(step.tokens, heads, head_size), step.caches(2 * head_size, kv_heads)(0)
    own, fp8 = (
        seconds_per_layer(lambda _, kv=kv: paged_attention(queries, kv, step.batch, 0.1), replays=3) * 1e6
        for kv in (cache, pack(cache, groups=2))
    )
    print(f"  {f'{heads}/{kv_heads} x {head_size}, {step.tokens} of {step.context}':<38}{own:9.1f}{fp8:9.1f}")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for decodes in (1, 16, 64, 256):
        report(f"Decode, batch {decodes}", decodes, 1200, ["V2-Lite"])
    for title, decodes in (("Decode, batch 64", 64), (f"Prefill, last {CHUNK} tokens", 0)):
        for context in (4096, 65536):
            report(title, decodes, context, list(FAMILIES))
    for prompts in (1, 8):
        report_beside_cudnn(prompts, PROMPT_TOKENS // prompts)
    print(f"\n{'GQA prefill by cache, µs':<40}{'bfloat16':>9}{'FP8':>9}")
    for head_size in (64, 128):
        report_fp8_cache(64, 4, head_size, AttentionStep(0, 8192, 32, chunk=4096))
    report_fp8_cache(64, 4, 64, AttentionStep(0, 1024, 32, chunk=1024, count=4))
    report_fp8_cache(64, 4, 128, AttentionStep(0, 8192, 32, chunk=64))


if __name__ == "__main__":
    main()
