"""The drafters against reference implementations, step by step through the real scheduler, and what is refused."""

import json
import math

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import two_batch_overlap
from tests.support.cases import cases_for, clear_case
from tests.support.drafts import (
    AUX_HIDDEN_LAYERS,
    DraftWatch,
    check_acceptance,
    eager,
    speculating,
    with_dspark,
    with_prediction_layer,
    write_dflash,
    write_eagle3,
)
from tests.support.one_process import OneProcess
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.published import PUBLISHED
from tests.support.reference import deepseek_v4, minimax_m3
from tests.support.reference.drafters import PREDICTIONS, DFlash, DSpark, Eagle3
from tests.support.reference.pieces import Weights
from tests.support.tiny import changed, random_prompt, read_checkpoint, write_config, write_tensors


def check_drafts(reference, cases, monkeypatch, folder, **options):
    """Every draft's logits, through chunks, rejections, a page's edge and a prefix hit."""
    served = [cases.medium, cases.short, cases.medium.advanced(7)]
    watch = DraftWatch(served, monkeypatch)
    engine = OneProcess(
        folder, page_size=128, snapshot_interval=128, max_step_tokens=50, overlap=True, **options
    )
    engine.check(*served[:2])
    load = engine.scheduler.load()
    check_acceptance("mixed", load.draft_tokens, load.accepted_draft_tokens)
    assert engine.check(served[2]) == [128]
    assert {(seed, depth) for seed, _, depth, _ in watch.seen} >= {(0, 2), (1, 2), (2, 0)}
    watch.check(reference)


@pytest.mark.parametrize("family", PREDICTIONS)
def test_mtp_logits_match_the_reference(tiny, oracle, tmp_path, monkeypatch, family):
    folder = with_prediction_layer(tiny(family), tmp_path / "mtp")
    reference = PREDICTIONS[family](folder)
    check_drafts(reference, cases_for(oracle(family)), monkeypatch, folder, speculation=eager("mtp"))


def test_the_reference_matches_transformers_mtp_layer(tiny, tmp_path):
    from transformers.modeling_layers import MtpModel

    folder, tokens = with_prediction_layer(tiny("deepseek_v3"), tmp_path / "mtp"), random_prompt(20)
    model = Oracle(tiny("deepseek_v3")).model
    model.config.name_or_path, model.config.num_mtp_layers = str(folder), 1
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\."]  # it knows the published number only
    ids = torch.tensor([tokens])
    with torch.no_grad():
        hidden = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
        _, logits, _ = MtpModel.from_pretrained(model)(
            ids[:, 1:], hidden, None, torch.arange(1, 20)[None], None
        )
    reference = PREDICTIONS["deepseek_v3"](folder)
    expected = reference.logits(reference.first_states(ids[0]), tokens, [])
    torch.testing.assert_close(logits[0, 0], expected, atol=TOLERANCE, rtol=0)


def aux_states_of(tiny, oracle, family):
    """A function from tokens to the aux hidden states."""
    (config, tensors), model = read_checkpoint(tiny(family)), oracle(family).model

    @torch.no_grad()
    def aux_hidden_states(tokens):
        if family == "minimax_m3":
            states = minimax_m3.states(config["text_config"], Weights(tensors), tokens)
            return [states[layer] for layer in AUX_HIDDEN_LAYERS]
        if family == "deepseek_v4":
            streams = deepseek_v4.states(config, Weights(tensors), tokens)
            return [streams[layer].mean(1) for layer in AUX_HIDDEN_LAYERS]
        states = []
        hooks = [
            layer.register_forward_hook(lambda *call: states.append(call[2][0]))
            for layer in model.model.layers
        ]
        model(tokens[None])
        for hook in hooks:
            hook.remove()
        return [states[layer - 1] for layer in AUX_HIDDEN_LAYERS]

    return aux_hidden_states


@pytest.mark.parametrize(
    ("family", "speculators"),
    [("granite", False), ("deepseek_v3", False), ("deepseek_v4", True), ("minimax_m3", True)],
)
def test_eagle3_logits_match_the_reference(tiny, oracle, tmp_path, monkeypatch, family, speculators):
    draft, (_, tensors) = write_eagle3(tiny(family), tmp_path, speculators), read_checkpoint(tiny(family))
    reference = Eagle3(draft, aux_states_of(tiny, oracle, family), tensors.get("model.embed_tokens.weight"))
    options = {"speculation": eager("eagle3"), "draft": draft}
    check_drafts(reference, cases_for(oracle(family)), monkeypatch, tiny(family), **options)


@pytest.mark.parametrize("buckets", [(), (4, 8, 16, 24, 64)], ids=["eager", "padded"])
def test_dspark_logits_match_the_reference(tiny, oracle, tmp_path, monkeypatch, buckets):
    """Every pass is split for two-batch overlap, which must cut no block."""
    load = Checkpoint.load
    monkeypatch.setattr(two_batch_overlap, "FEWEST_TOKENS", 2)
    monkeypatch.setattr(
        Checkpoint, "load", lambda *call: two_batch_overlap.with_two_batch_overlap(load(*call))
    )
    folder, cases = with_dspark(tiny("deepseek_v4"), tmp_path / "dspark"), cases_for(oracle("deepseek_v4"))
    options = {"speculation": eager("dspark", 5), "buckets": buckets}
    check_drafts(DSpark(folder, block_size=5), cases, monkeypatch, folder, **options)


def test_the_published_dspark_drafter_has_its_tensors_and_parameters(tmp_path):
    """DeepSeek V4-Flash-0731's shards have 4,705 tensors under `mtp`. One is the confidence head, which is not read."""
    config = PUBLISHED["deepseek-v4-flash"] | {"dspark_block_size": 5, "dspark_noise_token_id": 128799}
    config |= {"dspark_target_layer_ids": [40, 41, 42], "dspark_markov_rank": 256}
    shapes = Checkpoint(write_config(tmp_path, config), speculation=eager("dspark", 5)).tensor_shapes()
    own = {name: math.prod(shape) for name, shape in shapes.items() if name.startswith("mtp.")}
    assert len(own) + 1 == 4705
    assert shapes["mtp.0.main_proj.weight"] == (4096, 12288)
    assert shapes["mtp.2.markov_head.markov_w2.weight"] == (129280, 256)
    values = (
        size * (2 if ".experts." in name else 1) for name, size in own.items() if "scale_inv" not in name
    )
    assert sum(values) + 4096 + 256 == 19_845_850_983  # a routed expert's byte is two FP4 values


@pytest.mark.parametrize(
    ("family", "speculators", "tokens", "buckets"),
    [("deepseek_v3", False, 7, (4, 16, 32, 64)), ("granite", True, 4, ())],
)
def test_dflash_logits_match_the_reference(
    tiny, oracle, tmp_path, monkeypatch, family, speculators, tokens, buckets
):
    """A block of 8 runs as 4 tokens of 2 rows, and a block of 5 as 5 tokens."""
    draft, (_, tensors) = write_dflash(tiny(family), tmp_path, speculators), read_checkpoint(tiny(family))
    shared = tensors["model.embed_tokens.weight"], tensors.get("lm_head.weight")
    reference = DFlash(draft, 1 + tokens, aux_states_of(tiny, oracle, family), *shared)
    options = {"speculation": eager("dflash", tokens), "draft": draft, "buckets": buckets}
    check_drafts(reference, cases_for(oracle(family)), monkeypatch, tiny(family), **options)


@pytest.mark.parametrize("method", ["dspark", "dflash"])
def test_a_block_drafters_logits_survive_preemption(tiny, oracle, tmp_path, monkeypatch, method):
    """DFlash's block of 6 spans pages of 4."""
    family = "deepseek_v4" if method == "dspark" else "granite"
    (folder, draft), cases = speculating(tiny(family), method, tmp_path), cases_for(oracle(family))
    if method == "dspark":
        reference, served, pool = DSpark(folder, 5), [cases.medium.advanced(2)] * 2, (128, 384)
    else:
        table = read_checkpoint(folder)[1]["model.embed_tokens.weight"]
        reference = DFlash(draft, 6, aux_states_of(tiny, oracle, family), table, table)
        served, pool = [clear_case(oracle(family), length, 24) for length in (3, 4)], (4, 40)
    watch = DraftWatch(served, monkeypatch)
    options = {"speculation": eager(method, 5), "draft": draft, "overlap": True, "prefix_caching": False}
    engine = OneProcess(folder, page_size=pool[0], cache_tokens=pool[1], **options)
    seen_before, enqueue = [], engine.scheduler.enqueue

    def note_preemption(sequence):
        seen_before.extend([len(watch.seen)] * sequence.preempted)
        enqueue(sequence)

    monkeypatch.setattr(engine.scheduler, "enqueue", note_preemption)
    engine.check(*served)
    assert 1 in {
        seed for seed, *_ in watch.seen[seen_before[0] :]
    }  # the newer is preempted, and drafts again
    watch.check(reference)


def test_the_published_dflash_drafter_has_its_parameters(tmp_path):
    """z-lab/Qwen3-8B-DFlash-b16, which has neither an embedding nor a head."""
    qwen3 = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
    qwen3 |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 40960}
    own = {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]}
    folder = write_config(tmp_path / "model", qwen3 | {"num_hidden_layers": 36})
    draft = write_config(tmp_path, qwen3 | {"num_hidden_layers": 5, "block_size": 16, "dflash_config": own})
    plain, both = (
        checkpoint.outline("bfloat16", Layout()).weight_bytes
        for checkpoint in (Checkpoint(folder), Checkpoint(folder, speculation=eager("dflash"), draft=draft))
    )
    assert both - plain == 2 * 1_048_626_432


def test_a_page_is_shared_only_if_the_token_after_it_is_the_same(tiny, tmp_path):
    draft, page = write_eagle3(tiny("granite"), tmp_path), random_prompt(8)
    engine = OneProcess(tiny("granite"), page_size=8, speculation=eager("eagle3"), draft=draft)
    endings = [[5, 6], [6, 6], [5, 7]]
    assert [engine.generate((page + ending, 2))[0][0].cached_tokens for ending in endings] == [0, 0, 8]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("granite", {}, "which no granitemoe checkpoint has"),
        ("deepseek_v3", {}, "num_nextn_predict_layers is 0 or missing"),
        ("deepseek_v4", {"num_nextn_predict_layers": 1, "dspark_block_size": 5}, "a DSpark drafter instead"),
        ("deepseek_v4", {"num_nextn_predict_layers": 1}, r"the tensors mtp\.0\.\* were left out"),
        (
            "minimax_m3",
            {"num_mtp_modules": 7},
            r"num_mtp_modules: 7, but the tensors .*mtp\.layers\.0\.\* were",
        ),
    ],
)
def test_a_checkpoint_without_an_mtp_layer_is_refused(tiny, tmp_path, family, changes, cause):
    config, tensors = read_checkpoint(tiny(family))
    with pytest.raises(SetupError, match=f"^speculation.method: mtp needs .*{cause}"):
        Checkpoint(
            write_tensors(tmp_path, changed(config, changes), tensors), speculation=eager("mtp")
        ).verify()


_DSPARK = {"dspark_block_size": 5, "dspark_noise_token_id": 7, "dspark_markov_rank": 8}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("deepseek_v3", {}, "which no deepseek_v3 checkpoint has"),
        ("deepseek_v4", {}, "dspark_block_size is 0 or missing"),
        ("deepseek_v4", _DSPARK | {"dspark_noise_token_id": 389}, "389, is not in the vocabulary"),
        ("deepseek_v4", _DSPARK | {"dspark_markov_rank": None}, "dspark_markov_rank is None"),
        ("deepseek_v4", _DSPARK | {"dspark_target_layer_ids": [4, 5]}, "not layers of the model"),
        ("deepseek_v4", _DSPARK | {"dspark_target_layer_ids": [4]}, r"the tensors mtp\.0\.\* were left out"),
    ],
)
def test_a_checkpoint_without_a_dspark_drafter_is_refused(tiny, tmp_path, family, changes, cause):
    config, tensors = read_checkpoint(tiny(family))
    with pytest.raises(SetupError, match=f"^speculation.method: dspark needs .*{cause}"):
        Checkpoint(write_tensors(tmp_path, config | changes, tensors), speculation=eager("dspark")).verify()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 64}, "a hidden size of 64, but the model's are 389 and 192"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}}, "but the model has 3 layers"),
        ({"num_hidden_layers": 2}, "num_hidden_layers = 2 is not supported"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state = False is not supported"),
        ({"intermediate_size": 8}, "tensor midlayer.mlp.gate_proj.weight has shape"),
    ],
)
def test_an_eagle3_checkpoint_that_does_not_fit_is_refused(tiny, tmp_path, changes, cause):
    config = json.loads((write_eagle3(tiny("granite"), tmp_path) / "config.json").read_text())
    with pytest.raises(SetupError, match=f"^speculation.model: .*{cause}"):
        Checkpoint(
            tiny("granite"), speculation=eager("eagle3"), draft=write_config(tmp_path, config | changes)
        ).verify()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dflash_config": None}, "mask_token_id is missing; target_layer_ids is missing"),
        ({"dflash_config": {"mask_token_id": 389, "target_layer_ids": [0]}}, "389, is not in the vocabulary"),
        ({"dflash_config": {"mask_token_id": 7, "target_layer_ids": [2, 1, 0]}}, "not in rising order"),
        ({"dflash_config": {"mask_token_id": 7, "target_layer_ids": [0, 1, 3]}}, "the model has 3 layers"),
        ({"layer_types": ["sliding_attention"] * 2}, "'sliding_attention' is not supported"),
        ({"markov_rank": 256}, "markov_rank = 256 is not supported"),
        ({"num_hidden_layers": 1}, "unexpected tensors layers.1."),
    ],
)
def test_a_dflash_checkpoint_that_does_not_fit_is_refused(tiny, tmp_path, changes, cause):
    config = json.loads((write_dflash(tiny("granite"), tmp_path) / "config.json").read_text())
    with pytest.raises(SetupError, match=f"^speculation.model: .*{cause}"):
        Checkpoint(
            tiny("granite"), speculation=eager("dflash"), draft=write_config(tmp_path, config | changes)
        ).verify()
