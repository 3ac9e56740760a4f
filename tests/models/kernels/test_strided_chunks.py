"""Under context parallelism a rank has one in every few of a chunk's tokens."""

import pytest

from crossfeed.models.kernels.mla_decode import mla_absorbed_attention
from tests.models.kernels.contexts import assert_partials_agree, few_programs, paged_contexts, strided
from tests.models.kernels.test_entries import check_selection
from tests.models.kernels.test_latent import check_expanded

# The interpreter computes with numpy, which warns of NaN even where the result is dropped.
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures(few_programs.__name__),
]


def test_expanded_attention(twins, monkeypatch):
    """The second chunk's own tokens lie in two pieces, and the last is padding."""
    monkeypatch.setattr("crossfeed.models.kernels.triton.mla_prefill.expanded._LONGEST_PIECE", 256)
    chunks = [(2, 3), (20, 50), (127, 2), (0, 1)]
    check_expanded(twins, [5], chunks, heads=1, plain=16, rotary=16, value=16, latent=32, stride=3)


def test_selection_and_attention_by_token(twins):
    batch, cache = paged_contexts(twins, [9], [(1, 6), (0, 1)], page_size=16, width=32, stride=4)
    check_selection(twins, batch, cache, heads=24, top_k=4)
    assert_partials_agree(twins, mla_absorbed_attention, strided(twins, 8, 2, 32), cache, batch, 0.3, 16)


def test_published_widths(gpu_twins):
    chunks = [(3, 2048), (30001, 333), (0, 1)]
    check_expanded(gpu_twins, [77], chunks, 16, plain=128, rotary=64, value=128, latent=512, stride=4)
    batch, cache = paged_contexts(gpu_twins, [77], chunks, page_size=32, width=128, stride=4)
    check_selection(gpu_twins, batch, cache, heads=64, top_k=2048, may_differ=0.02)
