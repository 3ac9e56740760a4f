"""Hopper's GQA prefill from an FP8 cache, which dequantizes the contexts a segment at a time."""

import pytest
import torch

from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.paged_cache import read_kv
from crossfeed.models.kernels.triton.attention import fp8_prefill
from crossfeed.models.kernels.triton.hopper import is_hopper
from tests.models.kernels.contexts import packed_contexts
from tests.models.kernels.harness import KernelHarness
from tests.models.kernels.test_padded_batches import Padded


@pytest.mark.parametrize("kind", [KernelHarness, Padded])
def test_the_segments_hold_each_context_dequantized(harness, monkeypatch, kind):
    harness, segments = kind(harness.device, harness.dtype), []
    monkeypatch.setattr(fp8_prefill, "_MAX_SEGMENT", 256)
    monkeypatch.setattr(
        fp8_prefill.hopper, "prefill_attention", lambda _, keys, *rest: segments.append(keys[0].clone())
    )
    batch, cache = packed_contexts(harness, [5], [(3, 2), (110, 40)], 12, width=32, heads=2, groups=2)
    queries = harness.random(len(batch.positions), 4, 16)
    fp8_prefill.fp8_prefill_attention(queries, cache, batch, 1.0, torch.empty_like(queries))

    rows = torch.cat(segments, dim=1)
    for origin, span in zip((0, 128), batch.chunk_spans(), strict=True):
        context = batch.context(span)
        harness.assert_close(
            rows[:, origin : origin + context], read_kv(cache, batch, span.slot, context, 16)
        )


@pytest.mark.parametrize(
    ("chunks", "tokens"),
    [
        ([(3 * 32768 - 4096, 4096)], 4096),
        ([(0, 512)] * 8, 4096),
        ([(32752, 16)] * 32, 16),
        ([(0, 4096), *[(32752, 16)] * 15], 47),
    ],
    ids=[
        "one long context",
        "short contexts",
        "short chunks after long contexts",
        "those and one long chunk",
    ],
)
def test_a_segment_has_only_the_tokens_whose_contexts_it_holds(chunks, tokens):
    batch, _ = KernelHarness("cpu", torch.float32).batch([], chunks, page_size=64)
    assert fp8_prefill.tokens_per_segment(torch.empty(0, 4, 64, 272), 128, batch) == tokens


@pytest.mark.parametrize("kind", [KernelHarness, Padded])
@pytest.mark.parametrize("max_segment", [32768, 2048])
@pytest.mark.parametrize(
    "shape", [(4, 16, 64, 32), (3, 11, 64, 12), (8, 2, 64, 16), (3, 7, 128, 12)], ids=str
)
@pytest.mark.gpu
def test_full_size(monkeypatch, shape, max_segment, kind):
    harness, (kv_heads, group, head_size, page_size) = kind("cuda", torch.bfloat16), shape
    calls, kernel = [], fp8_prefill.hopper.prefill_attention
    monkeypatch.setattr(fp8_prefill, "_MAX_SEGMENT", max_segment)
    monkeypatch.setattr(fp8_prefill.hopper, "prefill_attention", lambda *args: calls.append(kernel(*args)))
    chunks = [(0, 1500), *[(n, 2 + n) for n in range(0, 100, 23)], (3001, 3129)]
    batch, cache = packed_contexts(
        harness, [0, 300], chunks, page_size, width=2 * head_size, heads=kv_heads, groups=2
    )
    queries = harness.random(len(batch.positions), kv_heads * group, head_size)
    harness.assert_agree(paged_attention, queries, cache, batch, head_size**-0.5)
    assert bool(calls) == is_hopper()


@pytest.mark.gpu
def test_a_captured_graph_follows_the_chunk_table(monkeypatch):
    harness, calls, kernel = Padded("cuda", torch.bfloat16), [], fp8_prefill.hopper.prefill_attention
    monkeypatch.setattr(fp8_prefill.hopper, "prefill_attention", lambda *args: calls.append(kernel(*args)))
    batch, cache = packed_contexts(harness, [], [(3001, 1500), (70, 900)], 16, width=256, heads=4, groups=2)
    queries, table = harness.random(len(batch.positions), 32, 128), batch.chunk_table.clone()
    expected = harness.reference(paged_attention, queries, cache, batch, 0.1)

    batch.chunk_table[:, 3] = 0  # captured without prefixes
    harness.triton(paged_attention)(queries, cache, batch, 0.1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = harness.triton(paged_attention)(queries, cache, batch, 0.1)
    batch.chunk_table.copy_(table)
    output.fill_(torch.nan)
    graph.replay()

    harness.assert_close(output, expected)
    assert bool(calls) == is_hopper()
