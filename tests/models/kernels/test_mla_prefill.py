import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.mla_prefill import mla_prefill_attention, store_mla_kv
from crossfeed.models.kernels.rope import Rotary
from tests.models.kernels.test_attention import empty_cache, write_contexts


def check_store(harness, batch, cache, heads, nope_dim, rotary: Rotary):
    tokens, width, query_size = len(batch.positions), cache.shape[3], nope_dim + rotary.channels
    projected, norm_weight = (
        harness.random(tokens, heads * query_size + width),
        harness.random(width - rotary.channels),
    )
    expected, expected_cache = (x.to(torch.float32, copy=True) for x in (projected, cache))
    for kernel, both, into in (
        (store_mla_kv.__wrapped__, expected, expected_cache),
        (harness.triton(store_mla_kv), projected, cache),
    ):
        kernel(
            both[:, :-width].view(tokens, heads, -1), both[:, -width:], norm_weight, 0.1, rotary, into, batch
        )
    harness.assert_close(projected, expected)
    harness.assert_close(cache, expected_cache)


def check_mla_prefill(
    harness, decodes, chunks, heads, nope_dim, rope_dim, value, latent, page_size=16, first_page=0, stride=1
):
    batch, pages = harness.batch(decodes, chunks, page_size, first_page, stride)
    cache = empty_cache(harness, first_page + pages, 1, page_size, (latent + rope_dim) // 2)
    write_contexts(harness, cache, batch)
    queries = harness.random(len(batch.positions), heads + 1, nope_dim + rope_dim)[:, :heads]
    w_kv = harness.random(heads, nope_dim + value, latent, scale=latent**-0.5)
    harness.assert_agree(mla_prefill_attention, queries, w_kv, cache, batch, (nope_dim + rope_dim) ** -0.5)


@pytest.mark.parametrize(("heads", "pairs", "adjacent"), [(3, 8, True), (17, 6, False)])
def test_store_mla_kv_writes_only_the_batchs_entries(harness, heads, pairs, adjacent):
    batch, pages = harness.batch([0, 1000], [(14, 3)], page_size=16)
    rotary = Rotary(torch.rand(pairs, device=harness.device), adjacent, 1.2)
    check_store(harness, batch, empty_cache(harness, pages, 1, 16, 24 + pairs), heads, 32, rotary)


def test_chunks_after_decodes(harness):
    check_mla_prefill(
        harness, [0, 9], [(0, 35), (127, 2)], heads=2, nope_dim=32, rope_dim=16, value=16, latent=48
    )


def test_contexts_that_cross_segments(harness, monkeypatch):
    """The second chunk's own tokens lie in two segments, and the third starts in the middle of one."""
    monkeypatch.setattr("crossfeed.models.kernels.triton.mla_prefill._MAX_SEGMENT", 256)
    chunks = [(3, 2), (110, 40), (400, 3)]
    check_mla_prefill(harness, [5], chunks, heads=1, nope_dim=16, rope_dim=16, value=32, latent=32)


def test_an_unsupported_width_is_named(harness):
    with pytest.raises(SetupError, match=r"v_head_dim.*not 80"):
        check_mla_prefill(harness, [], [(0, 2)], heads=1, nope_dim=16, rope_dim=16, value=80, latent=32)


@pytest.mark.parametrize(
    ("heads", "chunks"), [(16, [(0, 2100), (30000, 333), *[(7, 3)] * 150]), (128, [(0, 2), (7900, 500)])]
)
def test_published_widths(gpu_harness, heads, chunks):
    check_mla_prefill(gpu_harness, [77], chunks, heads, nope_dim=128, rope_dim=64, value=128, latent=512)


def test_pages_beyond_two_billion_elements(gpu_harness):
    first_page = 2**31 // (2 * 16 * 576) + 1
    check_mla_prefill(gpu_harness, [], [(70, 90)], 16, 128, 64, 128, 512, first_page=first_page)
