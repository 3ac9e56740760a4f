"""Draft tokens are decodes that share a slot. Each kernel must treat them as it treats a prefill chunk."""

from dataclasses import replace

import pytest

from crossfeed.models.kernels.block_sparse import BlockSparseConfig
from crossfeed.models.kernels.mla_decode import mla_absorbed_attention
from tests.models.kernels import test_block_sparse, test_mla_decode
from tests.models.kernels.contexts import assert_partials_agree, few_programs, paged_contexts, strided
from tests.models.kernels.harness import KernelHarness
from tests.models.kernels.test_attention import check_attention
from tests.models.kernels.test_sliding_window import check_compression, check_window

pytestmark = pytest.mark.usefixtures(few_programs.__name__)

VERIFIED = [(14, 4), (39, 2)]


class AsDrafts(KernelHarness):
    def batch(self, *arguments, **options):
        batch, pages = super().batch(*arguments, **options)
        drafts = replace(batch, decodes=len(batch.positions), chunks=(), chunk_table=batch.chunk_table[:0])
        assert list(drafts.spans()) == list(batch.spans())
        return drafts, pages


def test_drafts_see_those_before_them_and_none_after(harness):
    harness = AsDrafts(harness.device, harness.dtype)
    check_attention(harness, [], VERIFIED, kv_heads=1, group=2, head_size=16, page_size=16)
    check_window(harness, [3], VERIFIED, heads=2, width=32, window=8)
    check_compression(harness, [3], VERIFIED, 32, 4, overlaps=True)
    batch, cache = paged_contexts(harness, [], VERIFIED, page_size=16, width=32)
    assert_partials_agree(harness, mla_absorbed_attention, strided(harness, 6, 2, 32), cache, batch, 0.3, 32)
    test_mla_decode.check_indexer(harness, batch, cache, heads=24, top_k=4)
    test_block_sparse.check_selection(harness, batch, cache, 2, 32, BlockSparseConfig(8, 2, 0, 1, "max"))
