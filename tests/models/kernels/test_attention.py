import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.rope import Rotary, rotate_and_store

# KV heads, query heads for each, head size, page size
SHAPES = [(2, 1, 32, 4), (2, 2, 64, 32), (1, 3, 32, 256), (1, 16, 128, 16)]


def empty_cache(harness, pages, kv_heads, page_size, head_size):
    """The second of two layers, in a pool that holds NaN wherever nothing was written."""
    shape = (pages, kv_heads, 2, page_size, 2 * head_size)
    return torch.full(shape, torch.nan, dtype=harness.dtype, device=harness.device)[:, :, 1]


def write_contexts(harness, cache, batch):
    _, kv_heads, page_size, width = cache.shape
    for span in batch.spans():
        positions = torch.arange(batch.context(span), device=harness.device)
        pages = batch.page_table[span.slot, positions // page_size]
        cache[pages, :, positions % page_size] = harness.random(len(positions), kv_heads, width)


def check_attention(harness, decodes, chunks, kv_heads, group, head_size, page_size, first_page=0):
    batch, pages = harness.batch(decodes, chunks, page_size, first_page=first_page)
    cache = empty_cache(harness, first_page + pages, kv_heads, page_size, head_size)
    write_contexts(harness, cache, batch)
    heads = kv_heads * group
    queries = harness.random(len(batch.positions), heads + 2 * kv_heads, head_size)[:, :heads]
    harness.assert_agree(paged_attention, queries, cache, batch, 2 * head_size**-0.5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_decodes_and_chunks_in_one_batch(harness, shape):
    length = 140 // shape[1] + 1  # more than one tile of rows
    check_attention(harness, [0, 128], [(0, length), (127, 2), (150, 9)], *shape)


def test_a_context_that_needs_longer_splits(harness):
    check_attention(harness, [4300], [], kv_heads=1, group=2, head_size=32, page_size=32)


@pytest.mark.filterwarnings("ignore:divide by zero")  # the interpreter's, for a split without keys
def test_short_chunks_after_a_long_context_use_split_kv(harness):
    check_attention(
        harness, [5], [(0, 3), (1600, 70), (70, 2)], kv_heads=2, group=2, head_size=32, page_size=32
    )


def test_an_unsupported_head_size_is_named(harness):
    with pytest.raises(SetupError, match="not 80"):
        check_attention(harness, [3], [], kv_heads=1, group=1, head_size=80, page_size=4)


@pytest.mark.parametrize("sequences", [1, 3, 16, 50, 256])
def test_every_bucket_at_full_size(gpu_harness, sequences):
    decodes = [131071, *torch.randint(3000, (sequences - 1,)).tolist()]
    chunks = [(0, 2100), (5000, 333)]
    check_attention(gpu_harness, decodes, chunks, kv_heads=8, group=2, head_size=64, page_size=32)


@pytest.mark.parametrize(
    "shape", [(3, 5, 128, 12), (2, 4, 128, 32), (2, 16, 64, 32), (3, 11, 64, 12)], ids=str
)
def test_more_tiles_than_sms(gpu_harness, shape):
    check_attention(
        gpu_harness, [], [(0, 1500), *[(n, 2 + n) for n in range(0, 300, 7)], (4000, 129)], *shape
    )


def test_pages_beyond_two_billion_elements(gpu_harness):
    harness, first_page = gpu_harness, 2**31 // (2 * 2 * 32 * 128) + 1
    batch, pages = harness.batch([0, 200], [(70, 90)], page_size=32, first_page=first_page)
    cache = empty_cache(harness, first_page + pages, kv_heads=2, page_size=32, head_size=64)
    write_contexts(harness, cache, batch)
    qkv = harness.random(len(batch.positions), 8, 64)
    values = qkv[:, 6:].clone()

    queries = rotate_and_store(qkv, Rotary(torch.rand(32, device="cuda")), cache, batch)
    written = cache[batch.page_table[batch.slots, batch.positions // 32], :, batch.positions % 32]
    assert torch.equal(written[..., 64:], values)
    harness.assert_agree(paged_attention, queries, cache, batch, 0.125)


@pytest.mark.parametrize("head_size", [64, 128])
def test_a_long_chunk_beyond_two_billion_elements(gpu_harness, head_size):
    """Long enough for Hopper's own kernel."""
    first_page = 2**31 // (2 * 2 * 32 * 2 * head_size) + 1
    check_attention(gpu_harness, [200], [(70, 2200)], 2, 8, head_size, page_size=32, first_page=first_page)
