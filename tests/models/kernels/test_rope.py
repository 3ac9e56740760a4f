import pytest
import torch

from crossfeed.models.kernels.paged_cache import store
from crossfeed.models.kernels.rope import HeadNorm, Rotary, rotate, rotate_and_store
from tests.models.kernels.test_attention import empty_cache


@pytest.mark.parametrize(("adjacent", "backwards", "heads"), [(False, False, 1), (True, True, 35)])
def test_rotate_changes_only_its_view(harness, adjacent, backwards, heads):
    batch, _ = harness.batch([0, 1000], [(253, 2)], page_size=16)
    rotary = Rotary(torch.rand(12, device=harness.device), adjacent, 1.3)
    whole = harness.random(4, heads + 1, 40)
    expected = whole.to(torch.float32, copy=True)
    rotate.__wrapped__(expected[:, 1:, 8:32], rotary, batch.positions, backwards)
    harness.triton(rotate)(whole[:, 1:, 8:32], rotary, batch.positions, backwards)
    harness.assert_close(whole, expected)


@pytest.mark.parametrize(
    ("kv_heads", "group", "head_size", "page_size", "pairs", "adjacent", "normed"),
    [
        (2, 1, 32, 4, 16, False, False),
        (2, 2, 64, 32, 32, False, True),
        (1, 3, 32, 256, 6, True, False),
        (2, 16, 128, 16, 32, False, True),
        (2, 0, 32, 16, 16, False, True),  # DFlash's context has no queries
    ],
)
def test_rotate_and_store_writes_only_the_batchs_entries(
    harness, kv_heads, group, head_size, page_size, pairs, adjacent, normed
):
    batch, pages = harness.batch([0, 31, 32, 1000], [(254, 3)], page_size)
    cache = empty_cache(harness, pages, kv_heads, page_size, head_size)
    qkv = harness.random(len(batch.positions), kv_heads * (group + 2), head_size, scale=0.5)
    rotary = Rotary(torch.rand(pairs, device=harness.device), adjacent, 1.2)
    norm_weights = torch.randn(kv_heads * (group + 1), head_size, device=harness.device)
    norm = HeadNorm(norm_weights, 0.1) if normed else None
    expected_cache = cache.to(torch.float32, copy=True)
    expected = rotate_and_store.__wrapped__(
        qkv.to(torch.float32, copy=True), rotary, expected_cache, batch, norm
    )
    harness.assert_close(harness.triton(rotate_and_store)(qkv, rotary, cache, batch, norm), expected)
    harness.assert_close(cache, expected_cache)


def test_store_writes_only_the_batchs_entries(harness):
    batch, pages = harness.batch([0, 100], [(14, 3)], page_size=16)
    cache, entries = empty_cache(harness, pages, 1, 16, 20), harness.random(5, 50)[:, :40]
    expected = cache.to(torch.float32, copy=True)
    store.__wrapped__(entries.float(), expected, batch)
    harness.triton(store)(entries, cache, batch)
    harness.assert_close(cache, expected)
