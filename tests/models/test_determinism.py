"""With `deterministic`, every family's tokens and logprobs are the same bit for bit, however the work is cut up."""

import functools
import itertools
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import ExpertOptions, Fp8Options
from crossfeed.core.protocol.request import Admitted, EngineRequest, PromptLogprobs, TokenOutput
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.families import FAMILIES
from crossfeed.models.kernels import batch_invariance
from crossfeed.models.parallel import RoutedTokens, SingleRank, TorchAllToAll
from crossfeed.models.parallel.expert_group import ExpertGroup
from crossfeed.models.platform import CPU
from tests.support.cases import cases_for
from tests.support.determinism import OPTIONS, OUTPUT_TOKENS, PROMPTS, OnlyExactOps
from tests.support.drafts import eager, rig_drafts, with_dspark, with_prediction_layer
from tests.support.library_compressed import quantize_with_compressed_tensors, scheme
from tests.support.marks import exhaustive
from tests.support.one_process import OneProcess
from tests.support.quantised import FORMATS, write_quantised
from tests.support.tiny import CONFIGS, RELATIVES, read_checkpoint, write_checkpoint, write_tensors

KINDS_OF_ATTENTION = ["granite", "deepseek_v3", "deepseek_v32", "deepseek_v4", "minimax_m3"]
FP8 = Fp8Options(cache=True, products=True)
_IDS = itertools.count()


def every_family(*by_default):
    return [name if name in by_default else exhaustive(name) for name in CONFIGS | RELATIVES]


def request(index, output=(), **changes):
    """With `output`, it resumes as after a failover."""
    sampling = replace(SamplingParams(OUTPUT_TOKENS, **OPTIONS[index]), **changes)
    return EngineRequest(next(_IDS), [*PROMPTS[index], *output], len(PROMPTS[index]), sampling)


def output_of(events):
    return [(event.token_id, event.logprobs) for event in events if isinstance(event, TokenOutput)]


def alone_and_under_load(folder, monkeypatch, speculation=eager("ngram"), **options):  # noqa: B008
    """The requests' outputs one at a time, and in chunks with prefix hits, a preemption and drafts."""
    start = functools.partial(OneProcess, folder, **{"dtype": "bfloat16", "deterministic": True} | options)
    engine = start(prefix_caching=False)
    alone = [output_of(engine.serve(request(index))[0]) for index in range(len(PROMPTS))]
    texts = {seed: PROMPTS[seed] + [token for token, _ in output] for seed, output in enumerate(alone)}
    rig_drafts(texts, "mixed", monkeypatch.setattr)

    engine = start(
        page_size=128,
        cache_tokens=512,
        snapshot_interval=128,
        max_step_tokens=199,
        overlap=True,
        speculation=speculation,
    )
    served = engine.serve(*map(request, range(len(PROMPTS))))
    [resumed] = engine.serve(request(1, texts[1][len(PROMPTS[1]) :][:9]))
    hits = [event.cached_tokens for event in itertools.chain(*served, resumed) if isinstance(event, Admitted)]
    assert any(hits) and engine.mixed_steps and engine.scheduler.load().preemptions
    assert engine.scheduler.load().draft_tokens and all(len(output) == OUTPUT_TOKENS for output in alone)
    return [*alone, alone[1][9:]], [*map(output_of, served), output_of(resumed)]


def check_invariant(folder, monkeypatch, **options):
    alone, under_load = alone_and_under_load(folder, monkeypatch, **options)
    assert alone == under_load


def inexact_ops(folder, **options):
    engine = OneProcess(folder, **{"dtype": "bfloat16", "deterministic": True} | options)
    with OnlyExactOps() as guard:
        engine.serve(request(2, max_tokens=2, prompt_logprobs=1), request(3, max_tokens=2, top_p=0.9))
    return guard.others


@pytest.mark.parametrize("family", every_family(*KINDS_OF_ATTENTION))
def test_an_output_is_the_same_alone_and_under_load(tiny, family, monkeypatch):
    check_invariant(tiny(family), monkeypatch)


@pytest.mark.parametrize("family", CONFIGS | RELATIVES)
def test_a_family_uses_no_operation_that_is_not_batch_invariant(tiny, family):
    assert inexact_ops(tiny(family)) == set()


def test_every_family_is_tested(tiny):
    assert {Checkpoint(tiny(name)).family.model_types for name in CONFIGS | RELATIVES} == {
        family.model_types for family in FAMILIES
    }


def test_without_the_setting_both_checks_fail(tiny, monkeypatch):
    """MLA's prefill and decode round differently on any CPU."""
    alone, under_load = alone_and_under_load(tiny("deepseek_v3"), monkeypatch, deterministic=False)
    assert alone != under_load
    assert {"log_softmax", "topk"} <= inexact_ops(tiny("deepseek_v3"), deterministic=False)


@pytest.mark.parametrize("family", every_family("deepseek_v32"))
def test_the_output_is_still_that_of_transformers(tiny, oracle, family):
    OneProcess(tiny(family), max_step_tokens=97, deterministic=True).check(cases_for(oracle(family)).medium)


@pytest.mark.parametrize("family", [exhaustive(name) for name in KINDS_OF_ATTENTION])
@pytest.mark.parametrize(
    "options", [{"dtype": "float32"}, {"fp8": Fp8Options(cache=True)}], ids=["float32", "fp8 cache"]
)
def test_other_dtypes(tiny, family, options, monkeypatch):
    check_invariant(tiny(family), monkeypatch, **options)
    assert inexact_ops(tiny(family), **options) == set()


@pytest.mark.parametrize(
    ("name", "fp8"),
    [
        (name, fp8) if (name, fp8) == ("m3-mxfp8", FP8) else exhaustive(name, fp8)
        for name in FORMATS
        for fp8 in (Fp8Options(), FP8)
    ],
)
def test_fp8_and_fp4_weights(tiny, tmp_path, name, fp8, monkeypatch):
    folder = write_quantised(FORMATS[name], tiny(FORMATS[name].family), tmp_path).quantised
    check_invariant(folder, monkeypatch, fp8=fp8)
    assert inexact_ops(folder, fp8=fp8) == set()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "changes"), [("NVFP4", {}), ("W4A16_ASYM", {"group_size": 16})])
def test_nvfp4_and_int4_weights(tiny, tmp_path, name, changes, monkeypatch):
    folder = quantize_with_compressed_tensors(
        tiny("deepseek_v3"), tmp_path, scheme(name, **changes)
    ).quantised
    check_invariant(folder, monkeypatch)
    assert inexact_ops(folder) == set()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v32", {"index_n_heads": 1}),  # half of the indexer's scores tie at zero
        ("deepseek_v4", {"index_n_heads": 1}),
        ("deepseek_v3", {"llama_4_scaling": {"original_max_position_embeddings": 16, "beta": 0.1}}),
        ("minimax_m3", {"sparse_score_type": "lse", "sparse_init_block": 1}),
    ],
    ids=str,
)
def test_other_settings(tmp_path, family, changes, monkeypatch):
    check_invariant(folder := write_checkpoint(family, tmp_path, **changes), monkeypatch)
    assert inexact_ops(folder) == set()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "method"),
    [("deepseek_v3", "mtp"), ("deepseek_v4", "mtp"), ("minimax_m3", "mtp"), ("deepseek_v4", "dspark")],
)
def test_a_draft_model_changes_nothing(tiny, tmp_path, family, method, monkeypatch):
    folder = (with_dspark if method == "dspark" else with_prediction_layer)(tiny(family), tmp_path / method)
    check_invariant(folder, monkeypatch, speculation=eager(method))


def test_prompt_logprobs_are_those_that_the_sampler_gave(tiny):
    """So a trainer that scores an output finds the logprobs with which it was sampled."""
    engine = OneProcess(tiny("deepseek_v3"), dtype="bfloat16", deterministic=True)
    tokens, logprobs = zip(*output_of(engine.serve(request(2))[0]), strict=True)
    text = [*PROMPTS[2], *tokens]
    [events] = engine.serve(EngineRequest(next(_IDS), text, len(text), SamplingParams(1, prompt_logprobs=20)))
    [scored] = [event for event in events if isinstance(event, PromptLogprobs)]
    assert list(scored.logprobs)[-OUTPUT_TOKENS:] == list(logprobs)


def dispatch_the_largest_graph(folder):
    """Whether the all-to-all counted its rows, for which a GPU's host would wait."""
    config = Checkpoint(folder).config
    limits = {"max_tokens": 64, "max_decodes": 4}
    group = ExpertGroup.join(
        ExpertOptions(), dist.group.WORLD, CPU, config=config, dtype="bfloat16", deterministic=True, **limits
    )
    count, ranks = group.max_graph_tokens, group.all_to_all.ranks
    ids = torch.zeros(count, config.num_experts_per_tok, dtype=torch.int32)
    tokens = RoutedTokens(torch.zeros(count, config.hidden_size), ids, ids.float())
    counting = TorchAllToAll._to_chosen_ranks
    with patch.object(TorchAllToAll, "_to_chosen_ranks", autospec=True, side_effect=counting) as counted:
        group.all_to_all.dispatch(tokens, 1, (count,) * ranks)()
    return count > 0, counted.called


def test_a_graph_has_room_for_a_row_for_each_expert(tiny, peers):
    assert set(peers.run(dispatch_the_largest_graph, tiny("granite"))) == {(True, False)}


def test_tied_logprobs_are_listed_by_token_id(tiny, tmp_path):
    config, tensors = read_checkpoint(tiny("llama"))
    folder = write_tensors(tmp_path, config, tensors | {"lm_head.weight": tensors["lm_head.weight"] * 0})
    for events in OneProcess(folder, deterministic=True).serve(
        request(1, max_tokens=1), request(2, max_tokens=1)
    ):
        [(_, logprobs)] = output_of(events)
        assert [token for token, _ in logprobs.top] == list(range(len(logprobs.top))) != []


@pytest.mark.parametrize(
    ("device", "cause"), [("cuda", "NVIDIA GPU .* gfx942"), ("cpu", "could not be built with `cc`")]
)
def test_a_device_without_invariant_kernels_is_refused(tiny, monkeypatch, device, cause):
    monkeypatch.setattr(batch_invariance, "load_library", lambda: None)
    monkeypatch.setattr(batch_invariance, "architecture_of", lambda device: "gfx942")
    with pytest.raises(SetupError, match=f"deterministic: .*{cause}"):
        Checkpoint(tiny("llama"), deterministic=True).load("bfloat16", torch.device(device), SingleRank())
