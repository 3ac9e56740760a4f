import pytest
import torch

from crossfeed.models.kernels.partial import Partial, merge
from crossfeed.models.kernels.recent import Compression, attend_to_window, compress, push
from crossfeed.models.kernels.rope import Rotary
from tests.models.kernels.contexts import assert_partials_agree, paged_contexts, strided


def rings(twins, batch, length, width, slot_stride=None):
    """With each sequence's rows from earlier steps, and NaN elsewhere."""
    slots, slot_stride = len(batch.page_table), slot_stride or 2 * length * width
    memory = torch.empty(slots, slot_stride, dtype=twins.dtype, device=twins.device)
    ring = memory[:, -length * width :].view(slots, length, width).fill_(torch.nan)
    for span in batch.spans():
        written = min(length, span.position)
        ring[span.slot, :written] = twins.random(written, width)
    return ring


def check_window(twins, decodes, chunks, heads, width, window, slot_stride=None):
    batch, _ = twins.batch(decodes, chunks, page_size=32)
    tokens, ring = len(batch.positions), rings(twins, batch, window, width, slot_stride)
    queries, rows = strided(twins, tokens, heads, width), strided(twins, tokens, width)
    assert_partials_agree(twins, attend_to_window, queries, rows, ring, batch, width**-0.5, window)

    expected = ring.clone()
    push.__wrapped__(rows, expected, batch)
    twins.fast(push)(rows, ring, batch)
    torch.testing.assert_close(ring, expected, atol=0, rtol=0, equal_nan=True)


def check_compression(twins, decodes, chunks, width, ratio, overlaps, adjacent=True, slot_stride=None):
    batch, cache = paged_contexts(twins, decodes, chunks, 2 * ratio, width, tokens_per_entry=ratio)
    groups = 2 if overlaps else 1
    ring = rings(twins, batch, groups * ratio, 2 * groups * width, slot_stride)
    rows = strided(twins, len(batch.positions), 2 * groups * width)
    rotary = Rotary(torch.rand(width // 8, device=twins.device), adjacent, magnitude=1.1)
    gate_bias = torch.randn(ratio, groups * width, device=twins.device)
    rule = Compression(ratio, overlaps, gate_bias, twins.random(width), 1e-6, rotary)

    expected = cache.to(torch.float32, copy=True)
    compress.__wrapped__(rows, ring, expected, batch, rule)
    twins.fast(compress)(rows, ring, cache, batch, rule)
    twins.assert_close(cache, expected)


@pytest.mark.parametrize(("window", "chunks"), [(5, [(0, 2), (3, 7)]), (40, [(38, 3)])])
def test_a_window_reads_the_batch_and_the_ring_and_then_moves_on(twins, window, chunks):
    check_window(twins, [0, 101], chunks, heads=6, width=32, window=window)


def test_overlapping_groups_are_compressed(twins):
    check_compression(twins, [0, 3, 18, 19], [(0, 5), (6, 11)], width=64, ratio=4, overlaps=True)


def test_long_groups_are_compressed(twins):
    check_compression(twins, [39, 50], [(77, 4)], width=48, ratio=40, overlaps=False, adjacent=False)


@pytest.mark.parametrize("count", [1, 2])
def test_parts_and_the_sink_share_one_softmax(twins, count):
    parts = [
        Partial(twins.random(3, 6, 48), 3 * torch.randn(3, 6, device=twins.device)) for _ in range(count)
    ]
    parts[-1].output[0], parts[-1].log_mass[0] = 0, -torch.inf
    sinks = torch.randn(6, device=twins.device)
    twins.assert_close(twins.fast(merge)(sinks, *parts), merge.__wrapped__(sinks, *parts).float())


@pytest.mark.parametrize("chunks", [[], [(0, 300), (1000, 777)]], ids=["decode", "mixed"])
def test_windows_at_full_size(gpu_twins, chunks):
    check_window(gpu_twins, [0, 127, 128, 70_000], chunks, heads=64, width=512, window=128)


@pytest.mark.parametrize(("width", "ratio"), [(512, 4), (128, 4), (512, 128)])
def test_compression_at_full_size(gpu_twins, width, ratio):
    check_compression(gpu_twins, [0, 127, 128, 65_535], [(0, 300), (1001, 777)], width, ratio, ratio == 4)


def test_rings_beyond_two_billion_elements(gpu_twins):
    check_window(gpu_twins, [3, 50], [(9, 30)], heads=6, width=64, window=24, slot_stride=2**30 + 64)
    check_compression(gpu_twins, [3, 51], [(9, 30)], 64, 4, overlaps=True, slot_stride=2**30 + 64)
