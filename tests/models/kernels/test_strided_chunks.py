"""Under context parallelism a rank has one in every few of a chunk's tokens."""

import pytest

from crossfeed.models.kernels.mla_decode import mla_absorbed_attention
from tests.models.kernels.contexts import assert_partials_agree, few_programs, paged_contexts, strided
from tests.models.kernels.test_mla_decode import check_indexer
from tests.models.kernels.test_mla_prefill import check_mla_prefill

# The interpreter computes with numpy, which warns of NaN even where the result is dropped.
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures(few_programs.__name__),
]


def test_mla_prefill(harness, monkeypatch):
    """The second chunk's own tokens lie in two segments, and the last is padding."""
    monkeypatch.setattr("crossfeed.models.kernels.triton.mla_prefill._MAX_SEGMENT", 256)
    chunks = [(2, 3), (20, 50), (127, 2), (0, 1)]
    check_mla_prefill(harness, [5], chunks, heads=1, nope_dim=16, rope_dim=16, value=16, latent=32, stride=3)


def test_the_indexer_and_mla_decode(harness):
    batch, cache = paged_contexts(harness, [9], [(1, 6), (0, 1)], page_size=16, width=32, stride=4)
    check_indexer(harness, batch, cache, heads=24, top_k=4)
    assert_partials_agree(harness, mla_absorbed_attention, strided(harness, 8, 2, 32), cache, batch, 0.3, 16)


def test_published_widths(gpu_harness):
    chunks = [(3, 2048), (30001, 333), (0, 1)]
    check_mla_prefill(
        gpu_harness, [77], chunks, 16, nope_dim=128, rope_dim=64, value=128, latent=512, stride=4
    )
    batch, cache = paged_contexts(gpu_harness, [77], chunks, page_size=32, width=128, stride=4)
    check_indexer(gpu_harness, batch, cache, heads=64, top_k=2048, may_differ=0.02)
