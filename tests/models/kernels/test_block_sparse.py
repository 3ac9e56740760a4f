import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.block_sparse import (
    BlockSparseConfig,
    block_sparse_attention,
    select_blocks,
    unite_blocks,
)
from tests.models.kernels.contexts import assert_same_topk, few_programs, paged_contexts, strided

pytestmark = pytest.mark.usefixtures(few_programs.__name__)


def check_selection(harness, batch, cache, heads, width, config, may_differ=0.0):
    args = (strided(harness, len(batch.positions), heads, width), cache, batch, width**-0.5, config)
    selected = harness.triton(select_blocks)(*args)
    assert_same_topk(selected, harness.reference(select_blocks, *args), may_differ)
    return selected


@pytest.mark.parametrize(
    "config", [BlockSparseConfig(16, 3, 0, 1, "max"), BlockSparseConfig(12, 3, 1, 0, "lse")], ids=str
)
def test_the_best_and_the_forced_blocks_are_selected(harness, config):
    batch, cache = paged_contexts(harness, [0, 130], [(47, 2), (95, 2)], page_size=8, width=64)
    check_selection(harness, batch, cache, heads=2, width=32, config=config)


@pytest.mark.parametrize(("block_size", "page_size"), [(12, 8), (64, 32)])
def test_attention_stays_within_each_kv_heads_blocks(harness, block_size, page_size):
    """With the large blocks, the chunks' tokens share tiles."""
    batch, cache = paged_contexts(harness, [0, 130], [(47, 2), (187, 11)], page_size, width=64, heads=2)
    queries = strided(harness, 15, 6, 32)
    chosen = select_blocks.__wrapped__(
        queries, cache, batch, 1.0, BlockSparseConfig(block_size, 2, 0, 1, "max")
    )
    harness.assert_agree(
        block_sparse_attention, queries, cache, batch, 0.3, unite_blocks(chosen, 2), block_size
    )


@pytest.mark.parametrize(("block_size", "count"), [(4, 3), (40, 1)])
def test_kv_major_prefill_groups_queries_by_block_and_cuts_long_steps(
    harness, monkeypatch, block_size, count
):
    """In float32 the large blocks are read in two tiles. Some heads have fewer blocks, or none."""
    module = "crossfeed.models.kernels.triton.attention.block_sparse_prefill_kv_major"
    monkeypatch.setattr("crossfeed.models.kernels.triton.block_sparse._MAX_PER_TOKEN_BATCH", 0)
    monkeypatch.setattr(f"{module}.NUM_SMS", 1)
    monkeypatch.setattr(f"{module}._MAX_SCRATCH", 23 * 6 * count * 32)
    batch, cache = paged_contexts(harness, [130], [(0, 7), (141, 30)], page_size=8, width=64, heads=2)
    queries = strided(harness, 38, 6, 32)
    config = BlockSparseConfig(block_size, count, 0, 1, "max")
    blocks = select_blocks.__wrapped__(queries[:, :2], cache, batch, 1.0, config)
    blocks[[3, 20], 1] = -1
    harness.assert_agree(block_sparse_attention, queries, cache, batch, 0.3, blocks, block_size)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN
def test_a_corrupt_key_spoils_the_outputs_of_the_queries_that_read_it(harness, monkeypatch):
    """So the step fails, and nothing is computed from a wrong result."""
    monkeypatch.setattr("crossfeed.models.kernels.triton.block_sparse._MAX_PER_TOKEN_BATCH", 0)
    batch, cache = paged_contexts(harness, [], [(100, 3)], page_size=8, width=64)
    cache[batch.page_table[0, 0], 0, 2, :32] = torch.nan
    blocks = torch.tensor([[[0, 1]], [[1, 2]], [[3, 0]]], dtype=torch.int32, device=harness.device)
    attended = harness.triton(block_sparse_attention)(harness.random(3, 2, 32), cache, batch, 0.3, blocks, 8)
    assert attended[[0, 2]].isnan().all() and attended[1].isfinite().all()


def test_an_unsupported_block_size_is_named(harness):
    batch, cache = paged_contexts(harness, [3], [], page_size=8, width=32)
    with pytest.raises(SetupError, match="not 256"):
        check_selection(harness, batch, cache, 2, 32, BlockSparseConfig(256, 3, 0, 1, "max"))


@pytest.mark.parametrize(
    "chunks", [[], [(1500, 1101), (40_000, 2077)], [(0, 301), (7000, 1101)]], ids=["decode", "long", "short"]
)
def test_block_sparse_attention_at_full_size(gpu_harness, chunks):
    batch, cache = paged_contexts(gpu_harness, [0, 3000, 100_000], chunks, page_size=32, width=256, heads=4)
    config = BlockSparseConfig(128, 16, 0, 1, "max")
    blocks = check_selection(gpu_harness, batch, cache[:, :1], 4, 128, config, may_differ=0.01)
    queries = strided(gpu_harness, len(blocks), 64, 128)
    gpu_harness.assert_agree(block_sparse_attention, queries, cache, batch, 0.15, blocks, 128)


@pytest.mark.parametrize(
    "chunk", [(287, 11), (587, 11), (587, 300)], ids=["q-major", "per-token", "kv-major"]
)
def test_blocks_beyond_two_billion_elements(gpu_harness, chunk):
    first_page = 2**31 // (2 * 2 * 32 * 64) + 1
    batch, cache = paged_contexts(gpu_harness, [300], [chunk], 32, 64, heads=2, first_page=first_page)
    config = BlockSparseConfig(64, 2, 0, 1, "max")
    blocks = check_selection(gpu_harness, batch, cache[:, :1], 2, 32, config, may_differ=0.1)
    gpu_harness.assert_agree(
        block_sparse_attention, strided(gpu_harness, len(blocks), 6, 32), cache, batch, 0.3, blocks, 64
    )
