import subprocess
import sys
from functools import partial

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.kernels.mla_decode import indexer_topk, mla_absorbed_attention, sparse_mla_attention
from tests.models.kernels.contexts import (
    assert_partials_agree,
    assert_same_topk,
    few_programs,
    packed_contexts,
    paged_contexts,
    strided,
)
from tests.models.kernels.harness import KernelHarness

pytestmark = pytest.mark.usefixtures(few_programs.__name__)


def check_indexer(harness, batch, cache, heads, top_k, tokens_per_entry=1, may_differ=0.0):
    tokens = len(batch.positions)
    args = (
        strided(harness, tokens, heads, cache.shape[3]),
        strided(harness, tokens, heads),
        cache,
        batch,
        top_k,
    )
    selected = harness.triton(indexer_topk)(*args, tokens_per_entry)
    assert_same_topk(selected, harness.reference(indexer_topk, *args, tokens_per_entry), may_differ)
    return selected


def test_decodes_of_a_mixed_batch(harness):
    batch, cache = paged_contexts(harness, [0, 170, 31], [(5, 3)], page_size=64, width=48)
    assert_partials_agree(harness, mla_absorbed_attention, strided(harness, 3, 18, 48), cache, batch, 0.3, 32)


def test_a_token_sees_only_complete_entries(harness):
    batch, cache = paged_contexts(harness, [0, 290], [(2, 3)], page_size=8, width=64, tokens_per_entry=4)
    assert_partials_agree(
        harness, mla_absorbed_attention, strided(harness, 5, 6, 64), cache, batch, 0.3, 64, 4
    )


def test_selected_entries_may_have_gaps_or_be_none(harness):
    batch, cache = paged_contexts(harness, [90, 200], [(100, 2)], page_size=16, width=80)
    selected = torch.rand(4, 90, device=harness.device).argsort()[:, :70].int()
    selected[0], selected[1, :40], selected[2, 5:] = -1, -1, -1
    assert_partials_agree(
        harness, sparse_mla_attention, strided(harness, 4, 6, 80), cache, batch, 0.3, 64, selected
    )


@pytest.mark.parametrize(
    ("decodes", "chunks", "tokens_per_entry"), [([0, 600], [(5, 3)], 1), ([], [(26, 3), (70, 2)], 4)]
)
def test_the_indexer_selects_the_top_k(harness, decodes, chunks, tokens_per_entry):
    batch, cache = paged_contexts(harness, decodes, chunks, 12, 32, tokens_per_entry=tokens_per_entry)
    check_indexer(harness, batch, cache, 24, 6, tokens_per_entry)


def test_the_indexer_batches_tokens_when_scratch_is_short(harness, monkeypatch):
    monkeypatch.setattr("crossfeed.models.kernels.triton.indexer._MAX_SCORES", 1)
    batch, cache = paged_contexts(harness, [40, 20], [(12, 4)], page_size=16, width=32)
    check_indexer(harness, batch, cache, heads=24, top_k=6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, for NaN
def test_a_long_row_is_prefiltered_and_even_nan_gives_valid_entries(harness):
    batch, cache = paged_contexts(harness, [4500], [], page_size=64, width=32)
    check_indexer(harness, batch, cache, heads=24, top_k=6)
    nan_weights = harness.random(1, 24).fill_(torch.nan)
    chosen = harness.triton(indexer_topk)(harness.random(1, 24, 32), nan_weights, cache, batch, 6)
    assert len(set(chosen[0].tolist()) & set(range(4501))) == 6


def test_ties_fill_the_places_that_better_entries_leave(harness):
    batch, cache = paged_contexts(harness, [600], [], page_size=16, width=32)
    cache.fill_(1)
    cache[batch.page_table[0, 36], 0, 3] = 2
    queries = torch.ones_like(harness.random(1, 2, 32))
    selected = harness.triton(indexer_topk)(queries, queries[..., 0], cache, batch, 4)
    chosen = set(selected[0].tolist())
    assert len(chosen) == 4 and 36 * 16 + 3 in chosen and chosen <= set(range(601))


@pytest.mark.parametrize(("width", "v_head_dim", "cause"), [(64, 48, "values, not 48"), (72, 64, "not 8")])
def test_an_unsupported_width_is_named(harness, width, v_head_dim, cause):
    batch, cache = paged_contexts(harness, [3], [], page_size=4, width=width)
    with pytest.raises(SetupError, match=cause):
        harness.triton(mla_absorbed_attention)(harness.random(1, 2, width), cache, batch, 1.0, v_head_dim)


@pytest.mark.parametrize("heads", [16, 40, 128])
def test_mla_decode_at_full_size(gpu_harness, heads):
    for sequences in (1, 7, 64, 300):
        decodes = [70_000, *torch.randint(2000, (sequences - 1,)).tolist()]
        batch, cache = paged_contexts(gpu_harness, decodes, [], page_size=32, width=576)
        queries = gpu_harness.random(sequences, heads, 576)
        assert_partials_agree(gpu_harness, mla_absorbed_attention, queries, cache, batch, 0.08, 512)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_a_kernel_that_another_process_preempts_repeats_its_bits(fp8):
    """The kernel outlasts several time slices."""
    gpu = KernelHarness("cuda", torch.bfloat16)
    contexts, options = (packed_contexts, {"rope_dim": 64}) if fp8 else (paged_contexts, {})
    batch, cache = contexts(gpu, [], [(1000, 6000)], page_size=32, width=576, **options)
    attend = partial(mla_absorbed_attention, gpu.random(6000, 128, 576), cache, batch, 0.05, 512)
    alone = attend().output
    spin = "import torch\nx = torch.ones(4096, 4096).cuda()\nx @ x\nprint(flush=True)\nwhile True: x @ x"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        try:
            assert all(torch.equal(attend().output, alone) for _ in range(10))
        finally:
            other.kill()


def test_heavily_compressed_attention_at_full_size(gpu_harness):
    batch, cache = paged_contexts(
        gpu_harness, [5, 90_000], [(0, 1100), (9000, 200)], 128, 512, tokens_per_entry=128
    )
    queries = gpu_harness.random(len(batch.positions), 64, 512)
    assert_partials_agree(gpu_harness, mla_absorbed_attention, queries, cache, batch, 0.08, 512, 128)


@pytest.mark.parametrize(("heads", "width", "top_k", "ratio"), [(128, 576, 2048, 1), (64, 512, 512, 4)])
def test_sparse_attention_at_full_size(gpu_harness, heads, width, top_k, ratio):
    for chunks in ([], [(1500, 1101), (40_000, 77)]):
        batch, keys = paged_contexts(
            gpu_harness, [0, 3000, 200_000], chunks, 128, 128, tokens_per_entry=ratio
        )
        selected = check_indexer(gpu_harness, batch, keys, 64, top_k, ratio, may_differ=0.02)
        cache = gpu_harness.random(*keys.shape[:3], width)
        queries = gpu_harness.random(len(selected), heads, width)
        assert_partials_agree(gpu_harness, sparse_mla_attention, queries, cache, batch, 0.08, 512, selected)


def test_a_batch_too_large_for_split_kv(gpu_harness):
    batch, cache = paged_contexts(
        gpu_harness, torch.randint(300, (600,)).tolist(), [], page_size=32, width=64
    )
    check_indexer(gpu_harness, batch, cache, heads=24, top_k=6, may_differ=0.01)
    assert_partials_agree(
        gpu_harness, mla_absorbed_attention, gpu_harness.random(600, 6, 64), cache, batch, 0.2, 64
    )


def test_entries_beyond_two_billion_elements(gpu_harness):
    first_page = 2**31 // (2 * 32 * 64) + 1
    batch, cache = paged_contexts(gpu_harness, [0, 200], [(70, 9)], 32, 64, first_page=first_page)
    queries, selected = gpu_harness.random(11, 6, 64), check_indexer(gpu_harness, batch, cache, 24, 6)
    assert_partials_agree(gpu_harness, mla_absorbed_attention, queries, cache, batch, 0.2, 64)
    assert_partials_agree(gpu_harness, sparse_mla_attention, queries, cache, batch, 0.2, 64, selected)


def test_latents_beyond_two_billion_elements(gpu_harness):
    """Heads enough for Hopper's own kernel."""
    first_page = 2**31 // (2 * 32 * 576) + 1
    batch, cache = paged_contexts(gpu_harness, [0, 200], [], 32, 576, first_page=first_page)
    assert_partials_agree(
        gpu_harness, mla_absorbed_attention, gpu_harness.random(2, 64, 576), cache, batch, 0.08, 512
    )


def test_a_cuda_graph_follows_the_contexts(gpu_harness):
    batch, cache = paged_contexts(gpu_harness, [9000, 700, 3], [], page_size=32, width=64)
    queries, weights = gpu_harness.random(3, 24, 64), gpu_harness.random(3, 24)

    def step():
        selected = indexer_topk(queries, weights, cache, batch, 24)
        sparse = sparse_mla_attention(queries, cache, batch, 0.2, 64, selected)
        return selected, *sparse, *mla_absorbed_attention(queries, cache, batch, 0.2, 64)

    expected, positions, graph = step(), batch.positions.clone(), torch.cuda.CUDAGraph()
    batch.positions.zero_()
    with torch.cuda.graph(graph):
        replayed = step()
    batch.positions.copy_(positions)
    graph.replay()
    assert all(map(torch.equal, replayed, expected))
