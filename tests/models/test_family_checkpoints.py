"""Each family's checkpoint is served in every layout that it comes in, or refused with the cause."""

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.models.checkpoint import Checkpoint
from tests.support.cases import cases_for
from tests.support.one_process import OneProcess
from tests.support.tiny import CONFIGS, RELATIVES, changed, read_checkpoint, write_config, write_tensors


@pytest.mark.parametrize("family", CONFIGS)
def test_as_transformers_saves_it_in_shards(oracle, tmp_path, family):
    oracle(family).model.save_pretrained(tmp_path, max_shard_size="400KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    OneProcess(tmp_path).check(cases_for(oracle(family)).long)


def test_minimax_as_transformers_saves_its_language_model_alone(oracle, tmp_path):
    from transformers import AutoModelForCausalLM

    whole = oracle("minimax_m3").model
    text_only = AutoModelForCausalLM.from_config(whole.config.text_config)
    text_only.model, text_only.lm_head = whole.model.language_model, whole.lm_head
    text_only.save_pretrained(tmp_path)

    config, tensors = read_checkpoint(tmp_path)
    assert config["model_type"] == "minimax_m3_vl_text"
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors
    OneProcess(tmp_path).check(cases_for(oracle("minimax_m3")).long)


def test_minimax_with_its_language_settings_and_names_at_the_top(tiny, oracle, tmp_path):
    config, tensors = read_checkpoint(tiny("minimax_m3"))
    language = {n.removeprefix("language_model."): t for n, t in tensors.items() if "language_model" in n}
    folder = write_tensors(tmp_path, config["text_config"], language)
    OneProcess(folder).check(cases_for(oracle("minimax_m3")).medium)


@pytest.mark.parametrize(
    ("stated", "dtype"), [(None, "bfloat16"), ("float16", "bfloat16"), ("float32", "float32")]
)
def test_auto_is_float32_only_if_the_config_says_so(tmp_path, stated, dtype):
    """MiniMax M2.5's config names no dtype."""
    config = RELATIVES["minimax_m2"] | {"torch_dtype": stated}
    assert Checkpoint(write_config(tmp_path, config)).natural_dtype == dtype


@pytest.mark.parametrize("family", CONFIGS | RELATIVES)
def test_an_absent_key_that_no_tensor_reveals_has_transformers_default(tmp_path, family):
    from transformers import AutoConfig

    names = ("rms_norm_eps", "routed_scaling_factor", "norm_topk_prob", "swiglu_limit", "rope_interleave")
    config = (CONFIGS | RELATIVES)[family]
    text = {k: v for k, v in config.get("text_config", config).items() if k not in (*names, "rope_theta")}
    folder = write_config(tmp_path, config | {"text_config": text} if "text_config" in config else text)
    ours, theirs = Checkpoint(folder).config, AutoConfig.from_pretrained(folder).get_text_config()
    for name in names:
        if hasattr(ours, name) and hasattr(theirs, name):
            assert getattr(ours, name) == getattr(theirs, name), name
    rope = theirs.rope_parameters
    assert ours.rope_parameters.rope_theta == rope.get("main", rope)["rope_theta"]


def test_an_unknown_model_type_falls_back_to_the_architecture(tiny, oracle, tmp_path):
    config, tensors = read_checkpoint(tiny("deepseek_v4"))
    folder = write_tensors(tmp_path, config | {"model_type": "deepseek_ref"}, tensors)
    OneProcess(folder).check(cases_for(oracle("deepseek_v4")).short)


@pytest.mark.parametrize(
    ("family", "key", "prefix"),
    [
        ("deepseek_v3", "num_nextn_predict_layers", "model.layers.3"),
        ("deepseek_v32", "num_nextn_predict_layers", "model.layers.3"),
        ("deepseek_v4", "num_nextn_predict_layers", "mtp.0"),
        ("minimax_m3", "num_mtp_modules", "language_model.model.mtp.layers.0"),
    ],
)
def test_mtp_layers_are_skipped_but_no_other_tensor_is(tiny, oracle, tmp_path, family, key, prefix):
    config, tensors = read_checkpoint(tiny(family))
    config = changed(config, {key: 1})
    tensors |= {f"{prefix}.{name}.weight": torch.full([8], torch.nan) for name in ("enorm", "hnorm")}
    OneProcess(write_tensors(tmp_path / "draft", config, tensors)).check(cases_for(oracle(family)).short)

    stray = next(name for name in tensors if "layers.1." in name) + "_stray"
    with pytest.raises(SetupError, match=f"unexpected tensor {stray}"):
        Checkpoint(write_tensors(tmp_path / "stray", config, tensors | {stray: torch.ones(1)})).verify()


def test_v4s_vision_variant_serves_text(tiny, oracle, tmp_path):
    config, tensors = read_checkpoint(tiny("deepseek_v4"))
    for_images = ["vision.norm.weight", "aligner.w1.bias", "image_start", "layers.0.ffn.gate.bias"]
    for_images += [f"layers.{layer}.ffn.gate.bias_vl" for layer in range(5)]
    tensors |= {name: torch.full([12], torch.nan) for name in for_images}
    OneProcess(write_tensors(tmp_path, config, tensors)).check(cases_for(oracle("deepseek_v4")).short)


def test_vision_tensors_are_skipped(tiny):
    checkpoint, (_, tensors) = Checkpoint(tiny("minimax_m3")), read_checkpoint(tiny("minimax_m3"))
    checkpoint.verify()
    skipped = {name.split(".")[0] for name in tensors.keys() - checkpoint.tensor_shapes().keys()}
    assert skipped == {"vision_tower", "multi_modal_projector", "patch_merge_mlp"}


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("deepseek_v2", "topk_method", "random"),
        ("deepseek_v2", "mlp_bias", True),
        ("deepseek_v3", "scoring_func", "tanh"),
        ("deepseek_v3", "hidden_act", "gelu"),
        ("deepseek_v3", "attention_bias", True),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "topk_group", 5),
        ("deepseek_v3", "num_experts_per_tok", 13),
        ("deepseek_v3", "rope_scaling", {"type": "dynamic", "factor": 2}),
        ("deepseek_v32", "q_lora_rank", None),
        ("deepseek_v32", "index_topk_freq", 2),
        ("deepseek_v4", "compress_ratios", [0, 4, 128, 8, 128, 0]),
        ("deepseek_v4", "compress_ratios", [0, 4]),
        ("deepseek_v4", "num_key_value_heads", 2),
        ("deepseek_v4", "o_groups", 4),
        ("deepseek_v4", "hidden_act", "gelu"),
        ("deepseek_v4", "scoring_func", "tanh"),
        ("deepseek_v4", "topk_method", "group_limited_greedy"),
        ("sarvam_mla", "hidden_act", "relu"),
        ("sarvam_moe", "use_bias", True),
        ("sarvam_moe", "use_qkv_bias", True),
        ("sarvam_moe", "score_function", "tanh"),
        ("minimax_m3", "attention_output_gate", True),
        ("minimax_m3", "hidden_act", "gelu"),
        ("minimax_m3", "scoring_func", "tanh"),
        ("minimax_m3", "qk_norm_type", "per_token"),
        ("minimax_m3", "qk_norm_type", "per_layer"),  # not in sparse layers
        ("minimax_m3", "sparse_score_type", "mean"),
        ("minimax_m3", "sparse_num_index_heads", 3),
        ("minimax_m3", "sparse_init_block", 3),  # with the local block, more than the top-k
        ("minimax_m3", "sparse_attention_freq", [0, 1]),
        ("minimax_m3", "moe_layer_freq", [0, 1]),
    ],
    ids=str,
)
def test_maths_that_is_not_implemented_is_refused_by_name(tmp_path, family, key, value):
    folder = write_config(tmp_path, changed(CONFIGS[family], {key: value}))
    with pytest.raises(SetupError, match=value["type"] if key == "rope_scaling" else key):
        Checkpoint(folder).outline("float32", Layout(1))
