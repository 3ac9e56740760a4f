"""The drafters against reference implementations, step by step through the real scheduler, and what is refused."""

import json
import math

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.models.checkpoint import Checkpoint
from tests.support.cases import cases_for
from tests.support.drafts import (
    AUX_HIDDEN_LAYERS,
    DraftWatch,
    check_acceptance,
    eager,
    with_dspark,
    with_prediction_layer,
    write_eagle3,
)
from tests.support.one_process import OneProcess
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.published import PUBLISHED
from tests.support.reference import deepseek_v4, minimax_m3
from tests.support.reference.drafters import PREDICTIONS, DSpark, Eagle3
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


@pytest.mark.parametrize(
    ("family", "speculators"),
    [("granite", False), ("deepseek_v3", False), ("deepseek_v4", True), ("minimax_m3", True)],
)
def test_eagle3_logits_match_the_reference(tiny, oracle, tmp_path, monkeypatch, family, speculators):
    draft, model = write_eagle3(tiny(family), tmp_path, speculators), oracle(family).model
    config, tensors = read_checkpoint(tiny(family))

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

    reference = Eagle3(draft, aux_hidden_states, tensors.get("model.embed_tokens.weight"))
    options = {"speculation": eager("eagle3"), "draft": draft}
    check_drafts(reference, cases_for(oracle(family)), monkeypatch, tiny(family), **options)


@pytest.mark.parametrize("buckets", [(), (4, 8, 16, 24, 64)], ids=["eager", "padded"])
def test_dspark_logits_match_the_reference(tiny, oracle, tmp_path, monkeypatch, buckets):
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
