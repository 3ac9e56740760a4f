"""What `speculation.method: auto` stands for, and how many tokens are drafted by default."""

import json

import pytest
import torch

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.native_spec import resolve_spec
from crossfeed.core.errors import SetupError
from crossfeed.core.protocol.roles import Role
from crossfeed.core.scheduler.speculation import NO_SPECULATION
from crossfeed.models.checkpoint import Checkpoint
from tests.support.drafts import speculating
from tests.support.tiny import changed, read_checkpoint, write_config, write_tensors


def resolved(folder, draft=None, **keys):
    """The settings that a rank is given."""
    speculation = {"method": "auto", "model": draft and str(draft)} | keys
    spec = resolve_spec(Deployment(model=str(folder), speculation=speculation))
    return spec.worker_settings(Role.DECODE, "cpu").limits.speculation


@pytest.mark.parametrize(
    ("family", "method", "tokens"),
    [
        ("deepseek_v3", "mtp", 3),
        ("deepseek_v4", "mtp", 3),
        ("minimax_m3", "mtp", 3),
        ("granite", "eagle3", 3),
        ("deepseek_v4", "dspark", 5),
        ("granite", "dflash", 7),
    ],
)
def test_auto_takes_the_drafter_that_is_there(tiny, tmp_path, family, method, tokens):
    folders = speculating(tiny(family), method, tmp_path)
    assert resolved(*folders) == resolved(*folders, method=method) == (method, tokens, 32, 0.3)
    assert resolved(*folders, tokens=2).tokens == 2


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granite", {}),
        ("deepseek_v3", {}),
        ("deepseek_v3", {"num_nextn_predict_layers": 1}),
        ("minimax_m3", {"num_mtp_modules": 7}),  # as published
    ],
)
def test_auto_warns_and_does_not_speculate_without_a_drafters_tensors(
    tiny, tmp_path, caplog, family, changes
):
    config, tensors = read_checkpoint(tiny(family))
    assert resolved(write_tensors(tmp_path, changed(config, changes), tensors)) == NO_SPECULATION
    assert "auto found no drafter" in caplog.text


def test_auto_needs_no_weights(tiny, tmp_path):
    config, tensors = read_checkpoint(tiny("deepseek_v3"))
    folder = write_config(tmp_path, config | {"num_nextn_predict_layers": 1})
    assert resolved(folder).method == "mtp"
    for names, method in ((tensors, "none"), ([*tensors, "model.layers.3.enorm.weight"], "mtp")):
        index = {"weight_map": dict.fromkeys(names, "absent.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        assert resolved(folder).method == method


@pytest.mark.parametrize("with_shards", [(), ("model",), ("draft",), ("model", "draft")], ids=str)
def test_one_dry_build_checks_the_headers_that_are_there(tiny, tmp_path, monkeypatch, with_shards):
    sources = dict(zip(("model", "draft"), speculating(tiny("granite"), "eagle3", tmp_path), strict=True))
    builds, build = [], Checkpoint._build

    def spec_with_a_stray_tensor_in(faulty):
        for name, source in sources.items():
            config, tensors = read_checkpoint(source)
            write_config(tmp_path / name, config)
            if name in with_shards:
                write_tensors(
                    tmp_path / name, config, tensors | ({"stray": torch.ones(1)} if name == faulty else {})
                )
        speculation = {"method": "eagle3", "model": str(tmp_path / "draft")}
        return resolve_spec(Deployment(model=str(tmp_path / "model"), speculation=speculation))

    for name in with_shards:
        prefix = "speculation.model: " * (name == "draft")
        with pytest.raises(SetupError, match=f"^{prefix}the checkpoint has unexpected tensor stray"):
            spec_with_a_stray_tensor_in(name).verify_headers()
    spec = spec_with_a_stray_tensor_in(None)
    monkeypatch.setattr(Checkpoint, "_build", lambda *call: builds.append(call) or build(*call))
    spec.verify_headers()
    assert len(builds) == bool(with_shards)


def test_a_step_that_is_too_small_for_a_block_drafter_is_refused(tiny, tmp_path):
    folder, _ = speculating(tiny("deepseek_v4"), "dspark", tmp_path)
    limits = {"max_step_tokens": 9, "max_running": 2}
    with pytest.raises(SetupError, match=r"max_step_tokens \(9\) is less than dspark's smallest pass \(10\)"):
        resolve_spec(Deployment(model=str(folder), speculation={"method": "dspark"}, limits=limits))
