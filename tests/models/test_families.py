"""Every family gives transformers' outputs in one process, however the work is cut up."""

import pytest

from crossfeed.core.scheduler import step_shape
from tests.support.cases import cases_for, clear_case
from tests.support.one_process import OneProcess
from tests.support.oracle import Oracle
from tests.support.tiny import CONFIGS, RELATIVES, write_checkpoint


@pytest.fixture(params=CONFIGS)
def family(request):
    return request.param


@pytest.fixture
def cases(family, oracle):
    return cases_for(oracle(family))


def test_whole_prompts(tiny, family, cases):
    engine = OneProcess(tiny(family), prefix_caching=False)
    for case in (cases.long, cases.short, cases.medium, cases.long.advanced(6)):
        engine.check(case)
    assert engine.mixed_steps == 0


@pytest.mark.parametrize("step_tokens", [7, 83])  # 83 leaves a last chunk of one token
def test_chunked_prefill(tiny, family, cases, step_tokens):
    OneProcess(tiny(family), max_step_tokens=step_tokens).check(cases.long)


def test_a_context_too_long_to_attend_to_at_once(tiny, family, cases, monkeypatch):
    monkeypatch.setattr("crossfeed.models.kernels.partial_attention._SCORES_AT_ONCE", 20_000)
    monkeypatch.setattr("crossfeed.models.kernels.mla_prefill._EXPANDED_AT_ONCE", 64)
    OneProcess(tiny(family), max_step_tokens=150).check(cases.long)


@pytest.mark.parametrize("overlap", [False, True])
def test_steps_that_mix_decode_and_prefill(tiny, family, cases, overlap):
    engine = OneProcess(tiny(family), max_step_tokens=97, max_running=3, overlap=overlap)
    engine.check(*cases)
    assert engine.mixed_steps > 3


def test_steps_padded_as_for_cuda_graphs(tiny, family, cases):
    """The first five rows take the decode kernels, prompt tokens too. Chunks and padding share the rest."""
    engine = OneProcess(
        tiny(family), max_step_tokens=97, max_running=5, overlap=True, buckets=(2, 5, 64, 128)
    )
    engine.check(cases.short)
    engine.check(cases.short, cases.long, cases.medium)
    assert engine.check(cases.brief_fork, cases.long_fork) == [128, 128]
    assert engine.mixed_steps > 3 and engine.buckets_used == {2, 5, 64, 128}


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "deepseek_v4", "granite"])
def test_gqa_and_sparse_attention_take_any_prefix_in_a_graph(tiny, family, cases, monkeypatch):
    monkeypatch.setattr(step_shape, "_MAX_GRAPH_PREFIX", 0)
    engine = OneProcess(tiny(family), max_step_tokens=97, buckets=(4, 128))
    engine.check(cases.long)
    assert (None in engine.buckets_used) == (family == "deepseek_v3")


def test_a_prefix_hit(tiny, family, cases):
    engine = OneProcess(tiny(family))
    assert engine.check(cases.long) == [0]
    engine.check(cases.medium)  # overwrites what the first request left in its slot
    assert engine.check(cases.brief_fork, cases.long_fork) == [128, 128]


def test_a_prefix_hit_just_before_the_last_token(tiny, family, cases):
    engine, case = OneProcess(tiny(family), max_step_tokens=100), cases.long.advanced(7)
    assert [engine.check(case) for _ in range(2)] == [[0], [256]]


def test_a_v4_prefix_hit_ends_at_a_snapshot(tiny, oracle):
    """The first prompt's last page edge is 256, which the fork does not share."""
    cases = cases_for(oracle("deepseek_v4"))
    for interval, cached in ((4096, 0), (128, 128)):
        engine = OneProcess(tiny("deepseek_v4"), snapshot_interval=interval, overlap=True)
        engine.check(cases.long.advanced(7))
        assert engine.check(cases.brief_fork) == [cached]


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_preemption(tiny, family, cases, prefix_caching):
    """Both requests need another page, and only one is left."""
    engine = OneProcess(tiny(family), page_size=128, cache_tokens=512, prefix_caching=prefix_caching)
    engine.check(cases.medium, cases.long)
    assert engine.scheduler.load().preemptions == 1


@pytest.mark.parametrize("family", RELATIVES)
def test_a_relative_chunked_preempted_and_from_a_prefix_hit(tiny, oracle, family):
    """Both requests need a second page, and only one is left."""
    first, second = (clear_case(oracle(family), length, 6) for length in (30, 29))
    engine = OneProcess(tiny(family), page_size=32, cache_tokens=96, max_step_tokens=23)
    engine.check(first, second)
    assert engine.mixed_steps and engine.scheduler.load().preemptions == 1
    assert engine.check(second.advanced(4)) == [32]


@pytest.mark.parametrize(
    ("family", "changes", "page_size"),
    [
        ("deepseek_v32", {"index_topk": 200}, 4),
        ("deepseek_v4", {"sliding_window": 128, "compress_ratios": [128, 128, 4, 0, 4, 0]}, 256),
        ("deepseek_v4", {"hc_mult": 2, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "rms_norm_eps": 0.01}, 128),
        ("minimax_m3", {"sparse_block_size": 128, "sparse_topk_blocks": 2}, None),
        ("minimax_m3", {"sparse_local_block": 2, "sparse_index_dim": 16, "rms_norm_eps": 0.01}, 64),
        (
            "minimax_m3",
            {"sparse_attention_freq": [1, 1, 1], "sparse_disable_index_value": [1, 1, 1]},
            16,
        ),  # M3.1
        ("sarvam_mla", {"n_group": 3, "topk_group": 1}, 8),
        ("sarvam_moe", {"n_group": 3, "topk_group": 2, "partial_rotary_factor": 0.5}, 8),
        ("sarvam_moe", {"use_qk_norm": False, "norm_topk_prob": False}, 8),
        ("deepseek_v3", {"rope_scaling": None, "tie_word_embeddings": True}, 8),
        ("deepseek_v3", {"rope_scaling": CONFIGS["deepseek_v3"]["rope_scaling"] | {"mscale": 2.0}}, 8),
    ],
    ids=str,
)
def test_other_settings_and_page_sizes(tmp_path, family, changes, page_size):
    folder = write_checkpoint(family, tmp_path, **changes)
    case = clear_case(Oracle(folder), length=300, new_tokens=5)
    OneProcess(folder, page_size=page_size, max_step_tokens=141).check(case)
