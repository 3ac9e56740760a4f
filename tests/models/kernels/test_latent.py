import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.mla_prefill import mla_prefill_attention, store_mla_kv
from crossfeed.models.kernels.rope import Rotary
from tests.models.kernels.test_attention import empty_cache, write_contexts


def check_store(twins, batch, cache, heads, plain, rotary):
    tokens, width, query_size = len(batch.positions), cache.shape[3], plain + rotary.channels
    projected, gain = twins.random(tokens, heads * query_size + width), twins.random(width - rotary.channels)
    expected, expected_cache = (x.to(torch.float32, copy=True) for x in (projected, cache))
    for kernel, both, into in (
        (store_mla_kv.__wrapped__, expected, expected_cache),
        (twins.fast(store_mla_kv), projected, cache),
    ):
        kernel(both[:, :-width].view(tokens, heads, -1), both[:, -width:], gain, 0.1, rotary, into, batch)
    twins.assert_close(projected, expected)
    twins.assert_close(cache, expected_cache)


def check_expanded(
    twins, decodes, chunks, heads, plain, rotary, value, latent, page_size=16, first_page=0, stride=1
):
    batch, pages = twins.batch(decodes, chunks, page_size, first_page, stride)
    cache = empty_cache(twins, first_page + pages, 1, page_size, (latent + rotary) // 2)
    write_contexts(twins, cache, batch)
    queries = twins.random(len(batch.positions), heads + 1, plain + rotary)[:, :heads]
    up = twins.random(heads, plain + value, latent, scale=latent**-0.5)
    twins.assert_agree(mla_prefill_attention, queries, up, cache, batch, (plain + rotary) ** -0.5)


@pytest.mark.parametrize(("heads", "pairs", "adjacent"), [(3, 8, True), (17, 6, False)])
def test_store_latent_writes_only_the_batchs_entries(twins, heads, pairs, adjacent):
    batch, pages = twins.batch([0, 1000], [(14, 3)], page_size=16)
    rotary = Rotary(torch.rand(pairs, device=twins.device), adjacent, 1.2)
    check_store(twins, batch, empty_cache(twins, pages, 1, 16, 24 + pairs), heads, 32, rotary)


def test_chunks_after_decodes(twins):
    check_expanded(twins, [0, 9], [(0, 35), (127, 2)], heads=2, plain=32, rotary=16, value=16, latent=48)


def test_contexts_that_cross_pieces(twins, monkeypatch):
    """The second chunk's own tokens lie in two pieces, and the third starts in the middle of one."""
    monkeypatch.setattr("crossfeed.models.kernels.triton.mla_prefill.expanded._LONGEST_PIECE", 256)
    chunks = [(3, 2), (110, 40), (400, 3)]
    check_expanded(twins, [5], chunks, heads=1, plain=16, rotary=16, value=32, latent=32)


def test_an_unsupported_width_is_named(twins):
    with pytest.raises(SetupError, match=r"v_head_dim.*not 80"):
        check_expanded(twins, [], [(0, 2)], heads=1, plain=16, rotary=16, value=80, latent=32)


@pytest.mark.parametrize(
    ("heads", "chunks"), [(16, [(0, 2100), (30000, 333), *[(7, 3)] * 150]), (128, [(0, 2), (7900, 500)])]
)
def test_published_widths(gpu_twins, heads, chunks):
    check_expanded(gpu_twins, [77], chunks, heads, plain=128, rotary=64, value=128, latent=512)


def test_pages_beyond_two_billion_elements(gpu_twins):
    first_page = 2**31 // (2 * 16 * 576) + 1
    check_expanded(gpu_twins, [], [(70, 90)], 16, 128, 64, 128, 512, first_page=first_page)
