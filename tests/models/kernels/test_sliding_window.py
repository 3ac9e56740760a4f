import pytest
import torch

from crossfeed.models.kernels.mla_decode import LatentCache
from crossfeed.models.kernels.rope import Rotary
from crossfeed.models.kernels.sliding_window import Compression, compress, push, sliding_window_attention
from tests.models.kernels.contexts import few_programs, paged_contexts, strided

pytestmark = pytest.mark.usefixtures(few_programs.__name__)


def rings(harness, batch, length, width, slot_stride=None):
    """With each sequence's rows from earlier steps, and NaN elsewhere."""
    slots, slot_stride = len(batch.page_table), slot_stride or 2 * length * width
    memory = torch.empty(slots, slot_stride, dtype=harness.dtype, device=harness.device)
    ring = memory[:, -length * width :].view(slots, length, width).fill_(torch.nan)
    for span in batch.spans():
        written = min(length, span.position)
        ring[span.slot, :written] = harness.random(written, width)
    return ring


def any_entries(batch, ratio, top_k):
    """Up to `top_k` of those that each token sees, and then -1s."""
    visible = (batch.positions[:, None] + 1) // ratio
    places = torch.arange(top_k, dtype=torch.int32, device=visible.device)
    return torch.where(places < visible, places * (visible // top_k).clamp(min=1), -1)


def check_window(harness, decodes, chunks, heads, width, window, slot_stride=None, ratio=None, top_k=None):
    batch, cache = paged_contexts(harness, decodes, chunks, 128, width, tokens_per_entry=ratio or 128)
    compressed = ratio and LatentCache(cache, ratio, top_k and any_entries(batch, ratio, top_k))
    tokens, ring = len(batch.positions), rings(harness, batch, window, width, slot_stride)
    queries, rows = strided(harness, tokens, heads, width), strided(harness, tokens, width)
    sinks = 3 * torch.randn(heads, device=harness.device)
    arguments = queries, rows, ring, batch, 2 * width**-0.5, window, sinks, compressed
    harness.assert_agree(sliding_window_attention, *arguments)

    expected = ring.clone()
    push.__wrapped__(rows, expected, batch)
    harness.triton(push)(rows, ring, batch)
    torch.testing.assert_close(ring, expected, atol=0, rtol=0, equal_nan=True)


def check_compression(harness, decodes, chunks, width, ratio, overlaps, adjacent=True, slot_stride=None):
    batch, cache = paged_contexts(harness, decodes, chunks, 2 * ratio, width, tokens_per_entry=ratio)
    groups = 2 if overlaps else 1
    ring = rings(harness, batch, groups * ratio, 2 * groups * width, slot_stride)
    rows = strided(harness, len(batch.positions), 2 * groups * width)
    rotary = Rotary(torch.rand(width // 8, device=harness.device), adjacent, magnitude=1.1)
    gate_bias = torch.randn(ratio, groups * width, device=harness.device)
    config = Compression(ratio, overlaps, gate_bias, harness.random(width), 1e-6, rotary)

    expected = cache.to(torch.float32, copy=True)
    compress.__wrapped__(rows, ring, expected, batch, config)
    harness.triton(compress)(rows, ring, cache, batch, config)
    harness.assert_close(cache, expected)


@pytest.mark.parametrize(("window", "chunks"), [(5, [(0, 2), (3, 7)]), (40, [(38, 3)])])
def test_a_window_reads_the_batch_and_the_ring_and_then_moves_on(harness, window, chunks):
    check_window(harness, [0, 101], chunks, heads=6, width=32, window=window)


def test_overlapping_groups_are_compressed(harness):
    check_compression(harness, [0, 3, 18, 19], [(0, 5), (6, 11)], width=64, ratio=4, overlaps=True)


@pytest.mark.parametrize("at_once", [2**13, 2**10])
def test_long_groups_are_compressed(harness, monkeypatch, at_once):
    monkeypatch.setattr("crossfeed.models.kernels.triton.sliding_window._MAX_POOLED", at_once)
    check_compression(harness, [39, 50], [(77, 4)], width=48, ratio=40, overlaps=False, adjacent=False)


@pytest.mark.parametrize("top_k", [None, 3])
def test_the_window_the_compressed_entries_and_the_sink_share_one_softmax(harness, top_k):
    check_window(harness, [0, 301], [(2, 7)], heads=6, width=32, window=5, ratio=4, top_k=top_k)


@pytest.mark.parametrize(("ratio", "top_k"), [(None, None), (128, None), (4, 512)])
def test_windows_at_full_size(gpu_harness, ratio, top_k):
    for chunks in ([], [(2990, 60)], [(0, 300), (3000, 777)]):
        check_window(gpu_harness, [0, 127, 128, 70_000], chunks, 64, 512, 128, ratio=ratio, top_k=top_k)


def test_a_dspark_block_at_full_size(gpu_harness):
    """Its five rows are heads of one token, whose window includes the block."""
    check_window(gpu_harness, [5, 131, 132, 133, 70_000], [], 5 * 64, 512, 128 + 5)


@pytest.mark.parametrize(("width", "ratio"), [(512, 4), (128, 4), (512, 128)])
def test_compression_at_full_size(gpu_harness, width, ratio):
    check_compression(gpu_harness, [0, 127, 128, 65_535], [(0, 300), (1001, 777)], width, ratio, ratio == 4)


def test_rings_beyond_two_billion_elements(gpu_harness):
    check_window(gpu_harness, [3, 50], [(9, 30)], heads=6, width=64, window=24, slot_stride=2**30 + 64)
    check_compression(gpu_harness, [3, 51], [(9, 30)], 64, 4, overlaps=True, slot_stride=2**30 + 64)
