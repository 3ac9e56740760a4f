"""Every kernel that touches a cache, with one in FP8. Unwritten entries are NaN there too."""

import functools

import pytest
import torch

from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.block_sparse import block_sparse_attention
from crossfeed.models.kernels.mla_decode import LatentCache, mla_absorbed_attention, sparse_mla_attention
from crossfeed.models.kernels.mla_prefill import mla_prefill_attention, store_mla_kv
from crossfeed.models.kernels.paged_cache import pack, packed_width, unpack
from crossfeed.models.kernels.rope import HeadNorm, Rotary, rotate_and_store
from crossfeed.models.kernels.sliding_window import Compression, compress, sliding_window_attention
from tests.models.kernels.contexts import (
    assert_partials_agree,
    assert_unpacks_to,
    few_programs,
    packed_contexts,
    strided,
)

pytestmark = pytest.mark.usefixtures(few_programs.__name__)


def check_write(harness, kernel, cache, width, arguments, groups=1):
    """`arguments(cache, copy)` gives the kernel's. Returns what the kernel and its reference return."""
    exact, reference = unpack(cache, width, groups), cache.clone()
    for into in (exact, reference):
        expected = kernel.__wrapped__(*arguments(into, lambda x: x.to(torch.float32, copy=True)))
    actual = harness.triton(kernel)(*arguments(cache, torch.clone))
    assert (exact.abs() > 500).any(), "nothing would saturate without its scale"
    for stored in (reference, cache):
        assert_unpacks_to(stored, exact, groups)
    return actual, expected


@pytest.mark.parametrize(("pairs", "adjacent", "normed"), [(16, False, False), (6, True, True)])
def test_keys_and_values_get_a_scale_each_and_queries_none(harness, pairs, adjacent, normed):
    batch, cache = packed_contexts(harness, [0, 32], [(14, 3)], page_size=16, width=64, heads=2, groups=2)
    qkv, rotary = harness.random(5, 7, 32), Rotary(torch.rand(pairs, device=harness.device), adjacent)
    qkv[1, -1, 3] = -3000
    norm = HeadNorm(torch.randn(5, 32, device=harness.device), 0.1) if normed else None
    queries = check_write(
        harness,
        rotate_and_store,
        cache,
        64,
        lambda into, copy: (copy(qkv), rotary, into, batch, norm),
        groups=2,
    )
    harness.assert_close(*queries)


def test_latents_get_a_scale_and_rope_channels_keep_16_bits(harness):
    batch, cache = packed_contexts(harness, [0, 32], [(14, 3)], page_size=16, width=64, rope_dim=16)
    queries, compressed, norm_weight = harness.random(5, 2, 32), harness.random(5, 64), harness.random(48)
    norm_weight[5], rotary = 3000, Rotary(torch.rand(8, device=harness.device), adjacent=True)
    check_write(
        harness,
        store_mla_kv,
        cache,
        64,
        lambda into, copy: (copy(queries), copy(compressed), norm_weight, 0.1, rotary, into, batch),
    )


@pytest.mark.parametrize("magnitude", [1e-5, 1, 1e5])
def test_a_packed_entry_is_as_accurate_at_any_magnitude(magnitude):
    entries = torch.randn(3, 2, 48) * magnitude
    stored = pack(entries, rope_dim=16)
    assert stored.shape == (3, 2, packed_width(48, 16))
    assert_unpacks_to(stored, entries)


def test_compressed_entries_get_a_scale(harness):
    batch, cache = packed_contexts(harness, [], [(0, 9)], page_size=8, width=32, tokens_per_entry=4)
    rows, ring, norm_weight = harness.random(9, 64), harness.random(1, 4, 64), harness.random(32)
    norm_weight[:8], rotary = 3000, Rotary(torch.rand(4, device=harness.device), adjacent=True)
    config = Compression(4, False, torch.randn(4, 32, device=harness.device), norm_weight, 1e-6, rotary)
    check_write(
        harness, compress, cache, 32, lambda into, copy: (copy(rows), copy(ring), into, batch, config)
    )


def fp8_rows(harness, *shape, values):
    """Random rows whose first `values` channels FP8 holds exactly, since Hopper's kernel quantizes them."""
    rows = strided(harness, *shape)
    rows *= 2.0 ** torch.randint(-3, 1, (*shape[:-1], 1), device=harness.device)
    return rows.copy_(unpack(pack(rows, shape[-1] - values), shape[-1]))


def check_gqa(harness, decodes, chunks, kv_heads, group, size):
    batch, cache = packed_contexts(
        harness, decodes, chunks, page_size=32, width=2 * size, heads=kv_heads, groups=2
    )
    queries = harness.random(len(batch.positions), kv_heads * group, size)
    harness.assert_agree(paged_attention, queries, cache, batch, size**-0.5)
    blocks = (batch.positions // 64)[:, None, None].repeat(1, kv_heads, 1)
    harness.assert_agree(block_sparse_attention, queries, cache, batch, size**-0.5, blocks, 64)


def check_mla(harness, decodes, chunks, heads, nope_dim, rope_dim, latent):
    batch, cache = packed_contexts(harness, decodes, chunks, 32, latent + rope_dim, rope_dim=rope_dim)
    tokens, scale = len(batch.positions), latent**-0.5
    absorbed = fp8_rows(harness, tokens, heads, latent + rope_dim, values=latent)
    lse_tolerance = (
        1e-2 if latent == 512 and harness.dtype == torch.bfloat16 else 1e-4
    )  # FP8 wgmma sums in 14 bits
    agree = functools.partial(assert_partials_agree, harness, lse_tolerance=lse_tolerance)
    agree(mla_absorbed_attention, absorbed[: batch.decodes], cache, batch, scale, latent)
    selected = torch.stack([batch.positions, batch.positions // 2 - 1], dim=1)
    selected[0] = -1
    agree(sparse_mla_attention, absorbed, cache, batch, scale, latent, selected)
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


@pytest.mark.parametrize(("decodes", "chunks"), [([9000], []), ([0, 70, 3000], [(0, 300), (2500, 77)])])
def test_a_window_and_selected_entries_at_full_size(gpu_harness, decodes, chunks):
    batch, cache = packed_contexts(gpu_harness, decodes, chunks, 128, 512, tokens_per_entry=4)
    tokens, visible = len(batch.positions), (batch.positions[:, None] + 1) // 4
    queries, rows, ring = (
        fp8_rows(gpu_harness, *shape, 512, values=512).contiguous()
        for shape in ((tokens, 64), (tokens,), (len(batch.page_table), 131))
    )
    newest = visible - 1 - torch.arange(512, device="cuda", dtype=torch.int32)
    latents, sinks = LatentCache(cache, 4, newest.clamp(min=-1)), torch.randn(64, device="cuda")
    gpu_harness.assert_agree(sliding_window_attention, queries, rows, ring, batch, 0.05, 128, sinks, latents)
