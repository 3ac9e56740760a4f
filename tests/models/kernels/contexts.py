"""Paged contexts for the attention kernels' tests, and checks of what those kernels return."""

import pytest
import torch

from crossfeed.models.kernels.paged_cache import pack, packed_width, unpack
from crossfeed.models.kernels.partial_attention import PartialAttention


@pytest.fixture
def few_programs(monkeypatch):
    """Shrinks the grids: the interpreter takes milliseconds for each program, even an idle one."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("crossfeed.models.kernels.triton.indexer.scores.NUM_SMS", 1)
        monkeypatch.setattr("crossfeed.models.kernels.triton.attention.sparse_decode.NUM_SMS", 4)


def paged_contexts(
    harness, decodes, chunks, page_size, width, heads=1, tokens_per_entry=1, first_page=0, stride=1
):
    """A batch and its cache: the second of two layers, with NaN wherever no complete entry lies."""
    batch, pages = harness.batch(decodes, chunks, page_size, first_page, stride)
    per_page = page_size // tokens_per_entry
    shape = (first_page + pages, heads, 2, per_page, width)
    cache = torch.full(shape, torch.nan, dtype=harness.dtype, device=harness.device)[:, :, 1]
    for span in batch.spans():
        entries = torch.arange(batch.context(span) // tokens_per_entry, device=harness.device)
        pages = batch.page_table[span.slot, entries // per_page]
        cache[pages, :, entries % per_page] = harness.random(len(entries), heads, width)
    return batch, cache


def packed_contexts(harness, *shape, rope_dim=0, groups=1, **options):
    """As `paged_contexts`, with a packed cache whose entries have different scales."""
    batch, cache = paged_contexts(harness, *shape, **options)
    magnitudes = 2.0 ** torch.randint(-3, 1, (*cache.shape[:3], groups, 1), device=cache.device)
    stored = pack((cache.unflatten(3, (groups, -1)) * magnitudes).flatten(3), rope_dim, groups)
    stored.masked_fill_(cache[..., :1].isnan(), 255)
    return batch, torch.stack([stored, stored], dim=2)[:, :, 1]


def assert_unpacks_to(stored, exact, groups=1):
    """FP8 values are within half a step of three mantissa bits, or of the subnormals', and RoPE channels of eight."""
    width = exact.shape[-1]
    values = width - (stored.shape[-1] - packed_width(width))
    allowed = exact.abs() * 2**-8 + 1e-5 * exact.abs().amax(-1, keepdim=True)
    allowed[..., :values] += exact[..., :values].abs() * 2**-4
    actual = unpack(stored, width, groups)
    assert torch.equal(actual.isnan(), exact.isnan()) and not ((actual - exact).abs() > allowed).any()


def strided(harness, *shape):
    return harness.random(*shape[:-1], shape[-1] + 16)[..., 16:]


def assert_partials_agree(harness, kernel, *args, lse_tolerance=1e-4):
    expected, actual = harness.reference(kernel, *args), harness.triton(kernel)(*args)
    assert isinstance(actual, PartialAttention) and expected.output.isfinite().all()
    harness.assert_close(actual.output, expected.output)
    torch.testing.assert_close(actual.lse, expected.lse, atol=lse_tolerance, rtol=1e-4)


def assert_same_topk(actual, expected, may_differ=0.0):
    """Rounding can swap two candidates at the threshold, so a fraction `may_differ` of rows may differ in one."""
    assert actual.dtype == torch.int32 and actual.shape == expected.shape
    assert torch.equal((actual >= 0).sum(-1), (expected >= 0).sum(-1))
    actual, expected = actual.sort().values, expected.sort().values
    assert ((actual[..., 1:] > actual[..., :-1]) | (actual[..., 1:] == -1)).all()
    indices = torch.searchsorted(expected, actual).clamp(max=expected.shape[-1] - 1)
    mismatches = (expected.gather(-1, indices) != actual).sum(-1)
    assert mismatches.max() <= 1 and mismatches.float().mean() <= may_differ
