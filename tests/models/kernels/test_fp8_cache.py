"""Every kernel that touches a cache, with one in FP8. Unwritten entries are NaN there too."""

import pytest
import torch

from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.block_sparse import block_sparse_attention
from crossfeed.models.kernels.mla_decode import mla_absorbed_attention, sparse_mla_attention
from crossfeed.models.kernels.mla_prefill import mla_prefill_attention, store_mla_kv
from crossfeed.models.kernels.rope import HeadNorm, Rotary, rotate_and_store
from crossfeed.models.kernels.sliding_window import Compression, compress
from tests.models.kernels.contexts import assert_partials_agree, few_programs, paged_contexts, strided

pytestmark = pytest.mark.usefixtures(few_programs.__name__)
FP8 = torch.float8_e4m3fn


def fp8_contexts(harness, *shape, **options):
    batch, cache = paged_contexts(harness, *shape, **options)
    return batch, torch.stack([cache, cache], dim=2).to(FP8)[:, :, 1]


def check_write(harness, kernel, cache, arguments):
    """`arguments(cache, copy)` gives the kernel's. Returns what the kernel and its reference return."""
    exact, reference = cache.float(), cache.clone()
    expected = kernel.__wrapped__(*arguments(exact, lambda x: x.to(torch.float32, copy=True)))
    kernel.__wrapped__(*arguments(reference, lambda x: x.to(torch.float32, copy=True)))
    actual = harness.triton(kernel)(*arguments(cache, torch.clone))
    assert (exact.abs() > 500).any(), "nothing had to saturate"
    for stored in (reference, cache):  # within half a step of three mantissa bits
        torch.testing.assert_close(
            stored.float(), exact.clamp(-448, 448), rtol=2**-4, atol=2**-9, equal_nan=True
        )
    return actual, expected


@pytest.mark.parametrize(("pairs", "adjacent", "normed"), [(16, False, False), (6, True, True)])
def test_keys_and_values_are_quantized_and_queries_are_not(harness, pairs, adjacent, normed):
    batch, cache = fp8_contexts(harness, [0, 32], [(14, 3)], page_size=16, width=64, heads=2)
    qkv, rotary = harness.random(5, 7, 32), Rotary(torch.rand(pairs, device=harness.device), adjacent)
    qkv[1, -1, 3] = -3000
    norm = HeadNorm(torch.randn(5, 32, device=harness.device), 0.1) if normed else None
    queries = check_write(
        harness, rotate_and_store, cache, lambda into, copy: (copy(qkv), rotary, into, batch, norm)
    )
    harness.assert_close(*queries)


def test_latents_are_quantized(harness):
    batch, cache = fp8_contexts(harness, [0, 32], [(14, 3)], page_size=16, width=64)
    queries, compressed, norm_weight = harness.random(5, 2, 32), harness.random(5, 64), harness.random(48)
    norm_weight[5], rotary = 3000, Rotary(torch.rand(8, device=harness.device), adjacent=True)
    check_write(
        harness,
        store_mla_kv,
        cache,
        lambda into, copy: (copy(queries), copy(compressed), norm_weight, 0.1, rotary, into, batch),
    )


def test_compressed_entries_are_quantized(harness):
    batch, cache = fp8_contexts(harness, [], [(0, 9)], page_size=8, width=32, tokens_per_entry=4)
    rows, ring, norm_weight = harness.random(9, 64), harness.random(1, 4, 64), harness.random(32)
    norm_weight[:8], rotary = 3000, Rotary(torch.rand(4, device=harness.device), adjacent=True)
    config = Compression(4, False, torch.randn(4, 32, device=harness.device), norm_weight, 1e-6, rotary)
    check_write(harness, compress, cache, lambda into, copy: (copy(rows), copy(ring), into, batch, config))


def check_gqa(harness, decodes, chunks, kv_heads, group, size):
    batch, cache = fp8_contexts(harness, decodes, chunks, page_size=32, width=2 * size, heads=kv_heads)
    queries = harness.random(len(batch.positions), kv_heads * group, size)
    harness.assert_agree(paged_attention, queries, cache, batch, size**-0.5)
    blocks = (batch.positions // 64)[:, None, None].repeat(1, kv_heads, 1)
    harness.assert_agree(block_sparse_attention, queries, cache, batch, size**-0.5, blocks, 64)


def check_mla(harness, decodes, chunks, heads, nope_dim, rope_dim, latent):
    batch, cache = fp8_contexts(harness, decodes, chunks, page_size=32, width=latent + rope_dim)
    tokens, scale = len(batch.positions), latent**-0.5
    absorbed = strided(harness, tokens, heads, latent + rope_dim)
    assert_partials_agree(
        harness, mla_absorbed_attention, absorbed[: batch.decodes], cache, batch, scale, latent
    )
    selected = torch.stack([batch.positions, batch.positions // 2 - 1], dim=1)
    assert_partials_agree(harness, sparse_mla_attention, absorbed, cache, batch, scale, latent, selected)
    queries, w_kv = (
        harness.random(tokens, heads, nope_dim + rope_dim),
        harness.random(heads, 2 * nope_dim, latent),
    )
    harness.assert_agree(
        mla_prefill_attention, queries, w_kv * scale, cache, batch, (nope_dim + rope_dim) ** -0.5
    )


def test_gqa(harness):
    check_gqa(harness, [70], [(70, 2)], kv_heads=1, group=2, size=32)


def test_mla(harness):
    check_mla(harness, [70], [(40, 2)], heads=2, nope_dim=16, rope_dim=16, latent=32)


@pytest.mark.parametrize(("kv_heads", "group", "size"), [(8, 2, 64), (4, 16, 128)])
def test_gqa_at_full_size(gpu_harness, kv_heads, group, size):
    check_gqa(gpu_harness, [0, 3000, 70_000], [(0, 700), (5000, 333)], kv_heads, group, size)


@pytest.mark.parametrize("heads", [16, 128])
def test_mla_at_full_size(gpu_harness, heads):
    check_mla(gpu_harness, [0, 3000, 70_000], [(0, 700), (5000, 333)], heads, 128, 64, 512)
