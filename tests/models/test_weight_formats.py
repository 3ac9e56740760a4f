"""Checkpoints that compressed-tensors wrote give transformers' output on the weights that it dequantized.

Other libraries' formats are here as those weights, stored their way. `tests/quantizers` has their own files.
"""

import functools
import json
import logging

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.core.model_options import Fp8Options
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.kernels.fp8_gemm import is_w8a8
from crossfeed.models.parallel import SingleRank
from tests.support.cases import clear_case
from tests.support.library_compressed import quantize_with_compressed_tensors, scheme
from tests.support.one_process import OneProcess
from tests.support.oracle import Oracle
from tests.support.tiny import (
    CONFIGS,
    RELATIVES,
    read_checkpoint,
    write_checkpoint,
    write_config,
    write_tensors,
)

# Whole groups of 32, which two TP ranks cut in the MLPs and in `o_proj`.
V3 = {"hidden_size": 96, "q_lora_rank": 32, "intermediate_size": 160, "moe_intermediate_size": 32}
V3 |= {"num_hidden_layers": 2, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
EXPERTS = [r"re:.*\.experts\."]
SCHEMES = {
    "nvfp4": lambda: [scheme("NVFP4")],
    "int4": lambda: [scheme("W4A16", group_size=32)],
    "int4-zero-points": lambda: [scheme("W4A16_ASYM", group_size=32)],
    "fp8-per-tensor": lambda: [scheme("FP8")],
    "fp8-per-channel": lambda: [scheme("FP8_DYNAMIC")],
    "mxfp4": lambda: [scheme("MXFP4")],
    "int8-blocks": lambda: [scheme("W8A8", strategy="block", block_structure=[32, 32])],
    "mxfp8-and-nvfp4": lambda: [scheme("MXFP8"), scheme("NVFP4", EXPERTS)],
    "fp8-and-int4": lambda: [scheme("FP8_BLOCK"), scheme("W4A16", EXPERTS, group_size=32)],
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint("deepseek_v3", tmp_path_factory.mktemp("source"), **V3)


@pytest.fixture(scope="module")
def written(source, tmp_path_factory):
    """By a name in SCHEMES: the quantized checkpoint, and a case from its dequantized twin."""

    @functools.cache
    def write(name):
        pair = quantize_with_compressed_tensors(source, tmp_path_factory.mktemp(name), *SCHEMES[name]())
        return pair.quantised, clear_case(Oracle(pair.plain), length=20, new_tokens=3)

    return write


def check_output_and_size(folder, case):
    engine = OneProcess(folder)
    engine.check(case)
    assert Checkpoint(folder).outline("float32", Layout(1)).weight_bytes == engine.model.weight_bytes
    return engine.model


@pytest.mark.parametrize("name", SCHEMES)
def test_a_format_equals_its_dequantized_twin_and_stays_packed(written, name):
    folder, case = written(name)
    [experts] = check_output_and_size(folder, case).expert_layers
    values = 4 * 3 * 96 * 32
    assert sum(stack.values.nbytes for stack in experts.weights) == values // (2 if "4" in name else 1)


@pytest.mark.parametrize("name", ["nvfp4", "int4-zero-points", "fp8-per-tensor", "fp8-per-channel"])
def test_tp_may_cut_a_group(ranks, written, name):
    folder, case = written(name)
    ranks.check(folder, Layout(2, tp_size=2), case, case)


def test_tp_may_not_cut_a_byte(tmp_path):
    config = CONFIGS["llama"] | {"intermediate_size": 110, "quantization_config": {"quant_algo": "NVFP4"}}
    with pytest.raises(SetupError, match="tensor_parallel: 110 channels of 4-bit weights"):
        Checkpoint(write_config(tmp_path, config)).outline("float32", Layout(1, tp_size=2))


def test_targets_name_modules_as_they_are_stored(tiny, tmp_path):
    """Kimi K2.5's names have a prefix, which the library puts into the expressions that it writes."""
    pair = quantize_with_compressed_tensors(
        tiny("kimi_k25"), tmp_path, scheme("FP8"), scheme("NVFP4", EXPERTS)
    )
    check_output_and_size(pair.quantised, clear_case(Oracle(pair.plain), length=20, new_tokens=3))


def test_granites_experts_and_a_quantized_embedding_and_gate(tmp_path):
    source = write_checkpoint("granite", tmp_path / "source", num_hidden_layers=1, num_local_experts=4)
    pair = quantize_with_compressed_tensors(source, tmp_path, scheme("NVFP4"), ignore=())
    OneProcess(pair.quantised).check(clear_case(Oracle(pair.plain), length=20, new_tokens=3))


@pytest.mark.parametrize(("name", "is_expected"), [("fp8-per-tensor", True), ("fp8-per-channel", False)])
def test_which_fp8_weights_run_w8a8(written, name, is_expected):
    checkpoint = Checkpoint(written(name)[0], Fp8Options(products=True))
    [experts] = checkpoint.load("float32", torch.device("cpu"), SingleRank()).expert_layers
    assert is_w8a8(experts.weights[1]) is checkpoint.has_w8a8_experts is is_expected


def renamed(tensors, names):
    parts = ((*name.rpartition("."), tensor) for name, tensor in tensors.items())
    return {module + dot + names.get(leaf, leaf): tensor for module, dot, leaf, tensor in parts}


def as_modelopt(tensors):
    tensors = {name: 1 / t[0] if name.endswith("global_scale") else t for name, t in tensors.items()}
    names = {
        "weight_packed": "weight",
        "weight_global_scale": "weight_scale_2",
        "input_global_scale": "input_scale",
    }
    return renamed(tensors, names) | {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.02)}


def with_inverse_scales(tensors, spare=" "):
    spared = {name: tensor for name, tensor in tensors.items() if spare in name}
    others = {name: tensor for name, tensor in tensors.items() if name not in spared}
    return spared | renamed(others, {"weight_scale": "weight_scale_inv"})


def as_w4afp8(tensors):
    for name in [name for name in tensors if name.endswith("weight_packed")]:
        pairs = tensors[name].view(torch.uint8).int()
        tensors[name] = ((pairs % 16 - 8) % 16 + 16 * (pairs // 16 - 8)).to(torch.int8)
    return renamed(tensors, {"weight_packed": "weight", "weight_scale": "weight_scale_inv"})


_MXFP8_LAYERS = ("0", "1.self_attn", "1.mlp.shared_experts")
_MIXED_LAYERS = {f"model.layers.{name}": {"quant_algo": "MXFP8"} for name in _MXFP8_LAYERS}
_MIXED_LAYERS["model.layers.1.mlp.experts"] = {"quant_algo": "NVFP4", "group_size": 16}
_QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK = {"quant_method": "quark", "export": {"weight_format": "real_quantized"}}
OTHERS = {
    "modelopt": ("nvfp4", as_modelopt, {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}),
    "modelopt-mixed": (
        "mxfp8-and-nvfp4",
        as_modelopt,
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED_LAYERS},
    ),
    "minimax-m3.1": (
        "mxfp8-and-nvfp4",
        functools.partial(with_inverse_scales, spare=".experts."),
        {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"},
    ),
    "static-fp8": ("fp8-per-tensor", dict, {"quant_method": "fp8", "activation_scheme": "static"}),
    "w4afp8": ("fp8-and-int4", as_w4afp8, {"quant_method": "w4afp8", "group_size": 32}),
    "block-int8": (
        "int8-blocks",
        with_inverse_scales,
        {"quant_method": "blockwise_int8", "weight_block_size": [32, 32]},
    ),
    "quark": (
        "mxfp4",
        lambda tensors: renamed(tensors, {"weight_packed": "weight"}),
        QUARK | {"global_quant_config": {"weight": _QUARK_MXFP4}},
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_same_weights_as_another_library_stores_them(written, tmp_path, name):
    twin, convert, stated = OTHERS[name]
    folder, case = written(twin)
    config, tensors = read_checkpoint(folder)
    in_config = stated if "quant_method" in stated else None
    write_tensors(tmp_path, config | {"quantization_config": in_config}, convert(tensors))
    if not in_config:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    check_output_and_size(tmp_path, case)


def compressed(layout="pack-quantized", **changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | changes
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        (compressed(num_bits=3), "num_bits = 3"),
        (compressed(num_bits=8), "format = 'pack-quantized' with int8 by group"),
        (compressed("int-quantized", symmetric=False), "asymmetric int4 by group"),
        (compressed(actorder="group"), "actorder = 'group'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config = .*"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config = .*"),
        (GPTQ | {"desc_act": True}, "desc_act = True"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, r"dynamic.* = \{'bits': 8\}"),
        (GPTQ | {"quant_method": "awq", "version": "gemv"}, "version = 'gemv'"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}},
            "'W4A8_AWQ'",
        ),
        (QUARK | {"global_quant_config": {"weight": _QUARK_MXFP4 | {"dtype": "fp6_e2m3"}}}, "'fp6_e2m3'"),
        (QUARK | {"global_quant_config": {}, "algo_config": [{"name": "rotation"}]}, "name = 'rotation'"),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(tmp_path, stated, cause):
    with pytest.raises(SetupError, match=f"{cause} is not supported.*--engine vllm"):
        Checkpoint(write_config(tmp_path, CONFIGS["llama"] | {"quantization_config": stated}))


@pytest.mark.parametrize(
    ("name", "part"), [("nvfp4", "weight_global_scale"), ("int4-zero-points", "weight_zero_point")]
)
def test_a_missing_part_of_a_matrix_is_refused_by_name(written, tmp_path, name, part):
    config, tensors = read_checkpoint(written(name)[0])
    del tensors[f"model.layers.0.mlp.up_proj.{part}"]
    with pytest.raises(SetupError, match=f"missing tensor model.layers.0.mlp.up_proj.{part}"):
        Checkpoint(write_tensors(tmp_path, config, tensors)).verify()


def test_zero_points_that_the_config_denies_are_refused(written, tmp_path):
    (config, _), (_, tensors) = (read_checkpoint(written(name)[0]) for name in ("int4", "int4-zero-points"))
    with pytest.raises(SetupError, match=r"unexpected tensors .*weight_zero_point"):
        Checkpoint(write_tensors(tmp_path, config, tensors)).verify()


def header_of(checkpoint):
    """The header that a checkpoint's config implies, for GPTQ."""
    dtypes = dict.fromkeys(("qweight", "qzeros", "g_idx"), "I32")
    shapes = checkpoint.tensor_shapes()
    return {name: (dtypes.get(name.rpartition(".")[2], "F16"), shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v2_lite"])
def test_autogptqs_biases_are_accepted_beside_its_matrices_and_nowhere_else(tmp_path, family):
    config = (CONFIGS | RELATIVES)[family] | {"quantization_config": GPTQ}
    checkpoint = Checkpoint(write_config(tmp_path, config))
    header = header_of(checkpoint)
    for name in [name for name in header if name.endswith(".qweight")]:
        header[name.replace("qweight", "bias")] = "F16", header[name][1][1:]
    checkpoint.verify_headers({tmp_path: header})
    with pytest.raises(SetupError, match=r"unexpected tensor model\.norm\.bias"):
        checkpoint.verify_headers({tmp_path: header | {"model.norm.bias": header["model.norm.weight"]}})


def test_a_smoothing_scale_is_refused_since_the_output_depends_on_it(written, tmp_path):
    config, tensors = read_checkpoint(written("nvfp4")[0])
    tensors["model.layers.0.mlp.up_proj.pre_quant_scale"] = torch.rand(V3["hidden_size"])
    with pytest.raises(SetupError, match=r"unexpected tensor .*pre_quant_scale.*--engine vllm"):
        Checkpoint(write_tensors(tmp_path, config, tensors)).verify()


@pytest.mark.parametrize(
    ("scale", "notice"),
    [(None, None), ("input_scale", "static activation scales"), ("k_scale", "KV cache scales")],
)
def test_unused_scales_are_logged_once(written, tmp_path, caplog, monkeypatch, scale, notice):
    config, tensors = read_checkpoint(written("fp8-per-channel")[0])
    if scale:
        tensors[f"model.layers.0.self_attn.o_proj.{scale}"] = torch.tensor(0.02)
    monkeypatch.setattr(logging.getLogger("crossfeed"), "propagate", True)
    with caplog.at_level(logging.INFO, "crossfeed.models"):
        for _ in range(2):
            Checkpoint(write_tensors(tmp_path, config, tensors)).verify()
    logged = [record.message for record in caplog.records if record.name.startswith("crossfeed")]
    assert [notice in message for message in logged] == [True] * bool(scale)


def test_a_sparsity_config_with_dense_storage_is_served(written, tmp_path):
    folder, case = written("int4")
    config, tensors = read_checkpoint(folder)
    config["quantization_config"]["sparsity_config"] = {"format": "dense", "global_sparsity": 0.14}
    check_output_and_size(write_tensors(tmp_path, config, tensors), case)
