"""Paged contexts for the attention kernels' tests, and checks of what those kernels return."""

import pytest
import torch

from crossfeed.models.kernels.partial_attention import PartialAttention


@pytest.fixture
def few_programs(monkeypatch):
    """The interpreter takes milliseconds for each, even if it has nothing to do."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("crossfeed.models.kernels.triton.indexer.scores.PROCESSORS", 1)
        monkeypatch.setattr("crossfeed.models.kernels.triton.attention.sparse_decode.PROCESSORS", 4)


def paged_contexts(
    twins, decodes, chunks, page_size, width, heads=1, tokens_per_entry=1, first_page=0, stride=1
):
    """A batch and its cache: the second of two layers, with NaN wherever no complete entry lies."""
    batch, pages = twins.batch(decodes, chunks, page_size, first_page, stride)
    per_page = page_size // tokens_per_entry
    shape = (first_page + pages, heads, 2, per_page, width)
    cache = torch.full(shape, torch.nan, dtype=twins.dtype, device=twins.device)[:, :, 1]
    for span in batch.spans():
        entries = torch.arange(batch.context(span) // tokens_per_entry, device=twins.device)
        pages = batch.page_table[span.slot, entries // per_page]
        cache[pages, :, entries % per_page] = twins.random(len(entries), heads, width)
    return batch, cache


def strided(twins, *shape):
    return twins.random(*shape[:-1], shape[-1] + 16)[..., 16:]


def assert_partials_agree(twins, kernel, *args):
    expected, actual = twins.plain(kernel, *args), twins.fast(kernel)(*args)
    assert isinstance(actual, PartialAttention) and expected.output.isfinite().all()
    twins.assert_close(actual.output, expected.output)
    torch.testing.assert_close(actual.log_mass, expected.log_mass, atol=1e-4, rtol=1e-4)


def assert_same_choice(actual, expected, may_differ=0.0):
    """Rounding can swap two candidates at the bar, so a share `may_differ` of lists may differ in one."""
    assert actual.dtype == torch.int32 and actual.shape == expected.shape
    assert torch.equal((actual >= 0).sum(-1), (expected >= 0).sum(-1))
    actual, expected = actual.sort().values, expected.sort().values
    assert ((actual[..., 1:] > actual[..., :-1]) | (actual[..., 1:] == -1)).all()
    places = torch.searchsorted(expected, actual).clamp(max=expected.shape[-1] - 1)
    strays = (expected.gather(-1, places) != actual).sum(-1)
    assert strays.max() <= 1 and strays.float().mean() <= may_differ
