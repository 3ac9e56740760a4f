"""In a CUDA graph the host has only bounds on the chunks. Each prefill kernel must find the real ones by itself."""

from dataclasses import replace

import pytest
import torch

from crossfeed.models.batch import Span
from crossfeed.models.kernels.block_sparse import BlockSparseConfig
from tests.models.kernels import test_block_sparse, test_mla_decode
from tests.models.kernels.contexts import few_programs, paged_contexts
from tests.models.kernels.harness import KernelHarness
from tests.models.kernels.test_attention import check_attention
from tests.models.kernels.test_mla_prefill import check_mla_prefill

pytestmark = pytest.mark.usefixtures(few_programs.__name__)


class Padded(KernelHarness):
    """Empty chunks lie before and after the real ones, as in a microbatch."""

    def batch(self, *arguments, **options):
        batch, pages = super().batch(*arguments, **options)
        tokens, prefix = len(batch.positions), sum(chunk.position + 128 for chunk in batch.chunks)
        table = [Span(batch.decodes, 0, 0, 0), *batch.chunks, *[Span(tokens, 0, 0, 0)] * 2]
        return replace(
            batch,
            chunks=(Span(batch.decodes, tokens - batch.decodes, 0, prefix + 200),),
            chunk_table=torch.tensor(table, dtype=torch.int32, device=self.device),
            padded=True,
        ), pages


def test_prefill_kernels_need_only_bounds(harness, monkeypatch):
    monkeypatch.setattr("crossfeed.models.kernels.triton.mla_prefill._MAX_SEGMENT", 256)
    harness, chunks = Padded(harness.device, harness.dtype), [(3, 2), (110, 40)]
    check_attention(harness, [5], chunks, kv_heads=1, group=2, head_size=16, page_size=16)
    check_mla_prefill(harness, [5], chunks, heads=1, nope_dim=16, rope_dim=16, value=32, latent=48)
    batch, cache = paged_contexts(harness, [5], [(14, 4), (39, 2)], page_size=16, width=32)
    test_mla_decode.check_indexer(harness, batch, cache, heads=24, top_k=4)
    test_block_sparse.check_selection(harness, batch, cache, 2, 32, BlockSparseConfig(8, 2, 0, 1, "max"))


@pytest.mark.parametrize("chunks", [[(0, 2)], [(0, 700), (5000, 333), *[(7, 3)] * 70]], ids=["short", "long"])
def test_published_widths(gpu_harness, chunks):
    harness = Padded(gpu_harness.device, gpu_harness.dtype)
    check_attention(harness, [77], chunks, kv_heads=4, group=8, head_size=128, page_size=16)
    check_attention(harness, [77], chunks, kv_heads=8, group=2, head_size=64, page_size=16)
    for heads in (16, 128):
        check_mla_prefill(harness, [77], chunks, heads, nope_dim=128, rope_dim=64, value=128, latent=512)
