import pytest
import torch

from crossfeed.models.kernels.indexer_inputs import IndexKeys, prepare_indexer_inputs
from crossfeed.models.kernels.mla_decode import indexer_topk
from crossfeed.models.kernels.paged_cache import quantize_rows, unpack
from crossfeed.models.kernels.rope import Rotary
from tests.models.kernels.contexts import (
    assert_same_topk,
    assert_unpacks_to,
    few_programs,
    packed_contexts,
    paged_contexts,
    strided,
)

pytestmark = pytest.mark.usefixtures(few_programs.__name__)


@pytest.mark.parametrize(
    ("contexts", "rope_start", "adjacent", "has_keys"),
    [
        (paged_contexts, 0, True, True),
        (packed_contexts, 0, False, True),
        (packed_contexts, 20, True, False),
    ],
)
def test_queries_and_keys_are_rotated_and_follow_the_caches_format(
    harness, contexts, rope_start, adjacent, has_keys
):
    batch, cache = contexts(harness, [0, 32], [(14, 2)], page_size=16, width=32)
    queries, weights, exact = (
        strided(harness, 4, 18, 32),
        strided(harness, 4, 18),
        unpack(cache, 32).to(torch.float32, copy=True),
    )
    queries[1, 3] *= 500
    keys = IndexKeys(strided(harness, 4, 32) + 1, 400 * harness.random(32), harness.random(32), 0.1)
    rest = (
        batch,
        Rotary(torch.rand(6, device=harness.device), adjacent, 1.1),
        rope_start,
        keys if has_keys else None,
    )
    expected, _ = prepare_indexer_inputs.__wrapped__(queries.float(), weights, exact, *rest)

    for kernel in (prepare_indexer_inputs.__wrapped__, harness.triton(prepare_indexer_inputs)):
        stored = cache.clone()
        rotated, head_weights = kernel(queries, weights, stored, *rest)
        if contexts is paged_contexts:
            torch.testing.assert_close(rotated.float(), expected, atol=0.02, rtol=0.01)
            torch.testing.assert_close(stored.float(), exact, atol=0.02, rtol=0.01, equal_nan=True)
        else:
            scales = (head_weights / weights)[..., None]
            torch.testing.assert_close(rotated.float(), expected / scales, atol=2**-9, rtol=2**-4)
            assert (rotated.float().abs().amax(-1) >= 224).all()
            assert_unpacks_to(stored, exact)


def check_fp8_scores(harness, decodes, chunks, heads, width, top_k, ratio, may_differ=0.0):
    """Small integers keep the FP8 tensor cores' sums exact, so that only ties in float32 can differ."""
    batch, cache = packed_contexts(harness, decodes, chunks, 128, width, tokens_per_entry=ratio)
    values = cache[..., :width].view(torch.float8_e4m3fn)
    values.copy_((values.float() / 64).round())
    tokens = len(batch.positions)
    queries = quantize_rows(harness.random(tokens, heads, width).round())[0]
    args = queries, torch.randn(tokens, heads, device=harness.device), cache, batch, top_k, ratio
    assert_same_topk(harness.triton(indexer_topk)(*args), indexer_topk.__wrapped__(*args), may_differ)


def test_the_indexer_scores_packed_keys(harness):
    check_fp8_scores(harness, [0, 300], [(70, 3)], heads=24, width=32, top_k=6, ratio=4)


@pytest.mark.parametrize(("top_k", "ratio"), [(2048, 1), (512, 4)])
def test_packed_keys_at_full_size(gpu_harness, top_k, ratio):
    chunks = [(1500, 1101), (40_000, 77)]
    check_fp8_scores(gpu_harness, [0, 3000, 200_000], chunks, 64, 128, top_k, ratio, may_differ=0.02)
