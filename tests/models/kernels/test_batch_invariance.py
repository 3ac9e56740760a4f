"""In batch-invariant mode, a kernel still agrees with its reference, and gives a row the same bits in any batch."""

from dataclasses import replace

import pytest
import torch

from crossfeed.models.kernels import ops
from crossfeed.models.kernels.attention import paged_attention
from crossfeed.models.kernels.batch_invariance import batch_invariant_mode
from crossfeed.models.kernels.block_sparse import block_sparse_attention
from crossfeed.models.kernels.bmm import bmm_per_head
from crossfeed.models.kernels.fused_moe import fused_experts, sum_experts, truncate_topk_weights
from crossfeed.models.kernels.linear import linear
from crossfeed.models.kernels.mla_decode import indexer_topk, mla_absorbed_attention, sparse_mla_attention
from crossfeed.models.kernels.moe_gate import GateConfig, select_experts
from crossfeed.models.kernels.norm import fused_add_rms_norm, rms_norm
from tests.models.kernels.conftest import ON_GPU
from tests.models.kernels.contexts import (
    assert_partials_agree,
    assert_same_topk,
    few_programs,
    packed_contexts,
    paged_contexts,
    strided,
)
from tests.models.kernels.harness import KernelHarness
from tests.models.kernels.test_fp8_cache import fp8_rows
from tests.models.kernels.test_sliding_window import any_entries, check_window

pytestmark = pytest.mark.usefixtures(few_programs.__name__)

ATTENTION = "crossfeed.models.kernels.triton.attention"
# Decodes, and chunks that cross from one split to the next, and from the last back to the first.
LONG_CONTEXTS = [0, 3000, 40_000], [(0, 131), (509, 7), (1021, 6), (2045, 6), (4001, 203)]
TOKEN_COUNTS = (1, 24, 128, 600, 4096)


class InvariantHarness(KernelHarness):
    def triton(self, kernel):
        return batch_invariant_mode()(super().triton(kernel))


@pytest.fixture(
    params=[
        pytest.param(("cuda", torch.bfloat16), id="gpu-bfloat16", marks=pytest.mark.gpu),
        pytest.param(("cuda", torch.float32), id="gpu-float32", marks=pytest.mark.gpu),
        *[pytest.param(("cpu", torch.float16), id="interpreted-float16")] * (not ON_GPU),
    ]
)
def invariant(request, monkeypatch):
    """With short splits, which the interpreter gets through."""
    torch.manual_seed(0)
    monkeypatch.setattr(f"{ATTENTION}.sparse_decode._INTERLEAVE", 64)
    return InvariantHarness(*request.param)


@pytest.fixture
def gpu():
    torch.manual_seed(0)
    return InvariantHarness("cuda", torch.bfloat16)


def as_decodes(batch):
    return replace(batch, decodes=len(batch.positions), chunks=(), chunk_table=batch.chunk_table[:0])


def tensors(result):
    return result if isinstance(result, tuple) else (result,)


def check_attention(harness, kernel, queries, cache, batch, *rest, **tolerance):
    """The chunks' tokens must get the same bits as decodes."""
    in_chunks, in_decodes = (
        harness.triton(kernel)(queries, cache, each, *rest) for each in (batch, as_decodes(batch))
    )
    if isinstance(in_chunks, tuple):
        assert_partials_agree(harness, kernel, queries, cache, batch, *rest, **tolerance)
    else:
        harness.assert_close(in_chunks, harness.reference(kernel, queries, cache, batch, *rest))
    torch.testing.assert_close(in_chunks, in_decodes, atol=0, rtol=0)


def check_rows(run, tokens):
    """`run` maps a slice of the tokens to their results. The last tokens are tried, so that their rows move."""
    whole = tensors(run(slice(0, tokens)))
    differing = [
        count
        for count in TOKEN_COUNTS
        if count < tokens
        for part, all_rows in zip(tensors(run(slice(tokens - count, tokens))), whole, strict=True)
        if not torch.equal(part, all_rows[-count:])
    ]
    assert not differing, f"batches of {differing} differ from one of {tokens}"
    return whole


def test_gqa_in_tiles_of_several_tokens(invariant):
    """The first chunk crosses into the second split, and the second chunk starts inside a tile."""
    batch, cache = paged_contexts(invariant, [530], [(63, 2), (0, 1)], page_size=16, width=32)
    check_attention(invariant, paged_attention, strided(invariant, 4, 3, 16), cache, batch, 0.3)


def test_tokens_are_batched_when_scratch_is_short(invariant, monkeypatch):
    monkeypatch.setattr(f"{ATTENTION}.interleaved_split_kv._MAX_SCRATCH_BYTES", 1)
    batch, cache = paged_contexts(invariant, [3], [(60, 3), (4, 3)], page_size=64, width=48, stride=2)
    assert_partials_agree(
        invariant, mla_absorbed_attention, strided(invariant, 7, 5, 48), cache, batch, 0.3, 32
    )


def test_selected_entries_may_have_gaps_or_be_none(invariant):
    batch, cache = paged_contexts(invariant, [90], [(100, 2)], page_size=16, width=32)
    selected = torch.rand(3, 90, device=invariant.device).argsort()[:, :70].int()
    selected[0], selected[1, :66], selected[2, 5:] = -1, -1, -1
    assert_partials_agree(
        invariant, sparse_mla_attention, strided(invariant, 3, 6, 32), cache, batch, 0.3, 32, selected
    )


def test_the_indexer_scores_decodes_in_prefills_tiles(invariant):
    batch, cache = paged_contexts(invariant, [70, 3, 40], [(30, 2)], page_size=16, width=32)
    arguments = strided(invariant, 5, 24, 32), strided(invariant, 5, 24), cache, batch, 6
    assert_same_topk(
        invariant.triton(indexer_topk)(*arguments), invariant.reference(indexer_topk, *arguments)
    )


def test_gemms_that_cublas_would_run(invariant):
    invariant.assert_agree(linear, invariant.random(20, 72), invariant.random(35, 72, scale=0.1))
    invariant.assert_agree(
        bmm_per_head, invariant.random(3, 2, 536), invariant.random(2, 24, 520, scale=0.04)
    )


def test_log_softmax_does_not_depend_on_a_rows_alignment(invariant, monkeypatch):
    monkeypatch.setattr("crossfeed.models.kernels.triton.ops._ROW_BLOCK", 512)
    logits = 5 * torch.randn(3, 1203, device=invariant.device)
    [logprobs] = check_rows(lambda rows: invariant.triton(ops.log_softmax)(logits[rows].clone()), 3)
    torch.testing.assert_close(logprobs, logits.log_softmax(-1))


def test_a_pp_stage_ends_with_the_sum_that_the_fused_norm_makes(invariant):
    (residual, update), weight = invariant.random(2, 3, 7168), invariant.random(7168)
    added = invariant.triton(ops.add_scaled_)(residual.clone(), update, 0.22)
    normed = invariant.triton(fused_add_rms_norm)(residual, update, 0.22, weight, 1e-6)
    assert torch.equal(added, residual) and torch.equal(
        invariant.triton(rms_norm)(added, weight, 1e-6), normed
    )


def check_experts(harness, tokens, experts, top_k, hidden, width):
    """One rank's sum must equal that of rows which an all-to-all has sent to one expert each."""
    x, weights = harness.random(tokens, hidden), torch.rand(tokens, top_k, device=harness.device)
    ids = torch.rand(tokens, experts, device=harness.device).topk(top_k).indices.int()
    w13 = harness.random(experts, 2 * width, hidden, scale=hidden**-0.5)
    w2, run = harness.random(experts, hidden, width, scale=width**-0.5), harness.triton(fused_experts)
    [sums] = check_rows(lambda rows: run(x[rows], ids[rows].clone(), weights[rows].clone(), w13, w2), tokens)
    row_ids, ones = ids.view(-1, 1), weights.new_ones(ids.numel(), 1)
    rows = run(x.repeat_interleave(top_k, 0), row_ids, ones, w13, w2, expected_ids=ids.numel())
    assert torch.equal(harness.triton(sum_experts)(rows.view(tokens, top_k, hidden), ids, weights), sums)


def test_a_weights_products_with_bfloat16_are_exact():
    weights, values = 3 * torch.rand(4096), torch.randn(4096).bfloat16()
    cut = truncate_topk_weights(weights, torch.bfloat16)
    assert torch.equal((cut * values).double(), cut.double() * values.double())
    torch.testing.assert_close(cut, weights, atol=0, rtol=2**-15)
    assert torch.equal(truncate_topk_weights(weights, torch.float32), weights)


def test_experts_add_up_alike_on_one_rank_and_on_several(invariant):
    check_experts(invariant, tokens=3, experts=3, top_k=3, hidden=32, width=16)


@pytest.mark.gpu
def test_experts_at_full_size(gpu):
    check_experts(gpu, tokens=4096, experts=64, top_k=6, hidden=2048, width=1408)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(2048, 10944), (49155, 1024)])
def test_every_tile_of_a_gemm_adds_alike(gpu, n, k):
    """Tiles of up to 32 tokens use mma, and larger ones wgmma."""
    x, weight = gpu.random(4096, k), gpu.random(n, k, scale=k**-0.5)
    [output] = check_rows(lambda rows: gpu.triton(linear)(x[rows], weight), 4096)
    gpu.assert_close(output, gpu.reference(linear, x, weight))


@pytest.mark.gpu
def test_the_gate_at_full_size(gpu):
    x, weight = gpu.random(8192, 7168), gpu.random(256, 7168, scale=0.01)
    config = GateConfig(8, "sigmoid", groups=8, kept_groups=4, group_top=2)
    check_rows(lambda rows: gpu.triton(select_experts)(x[rows], weight, config), 8192)


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_heads", "group", "size", "fp8"), [(8, 2, 64, False), (4, 5, 128, True)])
def test_gqa_at_full_size(gpu, kv_heads, group, size, fp8):
    contexts, options = (packed_contexts, {"groups": 2}) if fp8 else (paged_contexts, {})
    batch, cache = contexts(gpu, *LONG_CONTEXTS, page_size=32, width=2 * size, heads=kv_heads, **options)
    queries = gpu.random(len(batch.positions), kv_heads * group, size)
    check_attention(gpu, paged_attention, queries, cache, batch, size**-0.5)
    blocks = any_entries(batch, 128, 16)[:, None].repeat(1, kv_heads, 1)
    blocks[..., 0] = 0
    check_attention(gpu, block_sparse_attention, queries, cache, batch, size**-0.5, blocks, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("heads", "top_k"), [(16, None), (20, None), (128, None), (128, 2048)])
def test_mla_at_full_size(gpu, heads, top_k, fp8):
    contexts, options = (packed_contexts, {"rope_dim": 64}) if fp8 else (paged_contexts, {})
    batch, cache = contexts(gpu, *LONG_CONTEXTS, page_size=32, width=576, **options)
    queries = fp8_rows(gpu, len(batch.positions), heads, 576, values=512)
    kernel, rest = (
        (sparse_mla_attention, [any_entries(batch, 1, top_k)]) if top_k else (mla_absorbed_attention, [])
    )
    tolerance = 1e-2 if fp8 else 1e-4  # FP8 wgmma sums in 14 bits
    check_attention(gpu, kernel, queries, cache, batch, 512**-0.5, 512, *rest, lse_tolerance=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(("ratio", "top_k"), [(None, None), (4, None), (4, 1024)])
def test_the_sliding_window_at_full_size(gpu, ratio, top_k):
    check_window(gpu, *LONG_CONTEXTS, heads=64, width=512, window=128, ratio=ratio, top_k=top_k)
