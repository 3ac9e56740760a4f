"""Two-batch overlap may cut a chunk so that one token of it is left, which a scheduler never does."""

import pytest

from tests.models.kernels.contexts import paged_contexts
from tests.models.kernels.test_attention import check_attention
from tests.models.kernels.test_mla_decode import check_indexer
from tests.models.kernels.test_mla_prefill import check_mla_prefill
from tests.models.kernels.test_sliding_window import check_compression, check_window

# The interpreter computes with numpy, which warns of NaN even where the result is dropped.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CHUNKS = [(15, 1), (0, 1)]


def test_a_chunk_of_one_token(harness):
    check_attention(harness, [], CHUNKS, kv_heads=1, group=2, head_size=16, page_size=16)
    check_mla_prefill(harness, [], CHUNKS, heads=1, nope_dim=16, rope_dim=16, value=16, latent=32)
    check_window(harness, [], CHUNKS, heads=2, width=32, window=8)
    check_compression(harness, [], CHUNKS, 32, 4, overlaps=True)
    check_indexer(harness, *paged_contexts(harness, [], CHUNKS, page_size=32, width=32), heads=2, top_k=4)
