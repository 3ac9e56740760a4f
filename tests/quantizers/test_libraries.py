"""Files that ModelOpt, Quark, AutoAWQ and AutoGPTQ wrote give transformers' output on their dequantized weights."""

import copy
import importlib
import importlib.util
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.models.checkpoint import Checkpoint
from tests.support.cases import clear_case
from tests.support.library_compressed import replace_matrix
from tests.support.one_process import OneProcess
from tests.support.oracle import Oracle
from tests.support.tiny import random_prompt, read_checkpoint, write_checkpoint, write_tensors

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 1}
CALIBRATION = torch.tensor([random_prompt(64)])
GROUP = 128


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint("llama", tmp_path_factory.mktemp("llama"), **SIZES)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return write_checkpoint("granite", tmp_path_factory.mktemp("granite"), **SIZES, num_local_experts=4)


def check(quantized, source, matrices):
    """`matrices` are the dequantized weights, by module. Returns the case."""
    config, tensors = read_checkpoint(source)
    assert len(matrices) >= 7
    for module, matrix in matrices.items():
        replace_matrix(tensors, module, matrix.float().contiguous())
    case = clear_case(Oracle(write_tensors(quantized / "plain", config, tensors)), length=20, new_tokens=3)
    engine = OneProcess(quantized)
    engine.check(case)
    assert Checkpoint(quantized).outline("float32", Layout(1)).weight_bytes == engine.model.weight_bytes
    return case


def dequantize_modelopt(recipe, stored, module):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

    values, scales = stored[f"{module}.weight"], stored[f"{module}.weight_scale"]
    shape = torch.Size([len(values), values.shape[1] * (2 if "FP4" in recipe else 1)])
    if recipe.startswith("NVFP4"):
        options = {"double_scale": stored[f"{module}.weight_scale_2"], "block_sizes": {-1: 16}}
        return NVFP4QTensor(shape, torch.float32, values).dequantize(scale=scales, **options)
    if recipe.startswith("MXFP4"):
        blocks = MXFP4QTensor(shape, torch.float32, values)
        return blocks.dequantize(scale=scales.view(-1, 1), block_sizes={-1: 32})
    if recipe.startswith("MXFP8"):
        return MXFP8QTensor(shape, torch.float32, values).dequantize(scale=scales)
    if "BLOCKWISE" in recipe:
        return values.float() * torch.kron(scales.view(shape[0] // 128, -1), torch.ones(128, 128))
    return values.float() * scales.view(-1, 1)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("granite", "NVFP4_DEFAULT_CFG"),
        ("llama", "NVFP4_DEFAULT_CFG"),
        ("llama", "MXFP4_DEFAULT_CFG"),
        ("llama", "MXFP8_DEFAULT_CFG"),
        ("granite", "FP8_DEFAULT_CFG"),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        ("llama", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    ],
)
def test_modelopt_with_kv_scales(request, tmp_path, family, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    source, settings = request.getfixturevalue(family), copy.deepcopy(getattr(mtq, recipe))
    settings["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    mtq.quantize(model, settings, lambda model: model(CALIBRATION))
    export_hf_checkpoint(model, export_dir=tmp_path)
    config, stored = read_checkpoint(tmp_path)
    assert settings["algorithm"] is None or any(name.endswith(".k_scale") for name in stored)
    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
    case = check(
        tmp_path, source, {module: dequantize_modelopt(recipe, stored, module) for module in modules}
    )

    del config["quantization_config"]  # as older releases write it, with only hf_quant_config.json
    (tmp_path / "config.json").write_text(json.dumps(config))
    OneProcess(tmp_path).check(case)


@pytest.mark.parametrize(("scheme", "kv_scheme"), [("mxfp4", None), ("fp8", "fp8"), ("ptpc_fp8", None)])
def test_quark(llama, tmp_path, scheme, kv_scheme):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    quantizer = ModelQuantizer(LLMTemplate.get("llama").get_config(scheme, kv_cache_scheme=kv_scheme))
    model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(CALIBRATION))
    linears = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    matrices = {
        name: linear.get_quant_weight(linear.weight).detach().clone() for name, linear in linears.items()
    }
    export_safetensors(quantizer.freeze(model), tmp_path)
    check(tmp_path, llama, matrices)


def import_alone(name):
    """Skips the package's `__init__`, which needs an older transformers."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def write_packed(source, folder, pack, stated):
    """`pack` takes a float16 `Linear`, and returns the library's module and its dequantized weight."""
    (config, tensors), matrices = read_checkpoint(source), {}
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(f"{name}.weight")
        linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
        linear.weight.data = weight.half()
        packed, matrices[name] = pack(linear)
        tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in packed.state_dict().items()}
    write_tensors(folder, config | {"quantization_config": stated}, tensors)
    return matrices


def test_awq(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "awq.utils.calib_data", SimpleNamespace(get_calib_dataset=None))
    monkeypatch.setitem(sys.modules, "awq.quantize.scale", SimpleNamespace(apply_scale=None, apply_clip=None))
    gemm, quantizer = import_alone("awq.modules.linear.gemm"), import_alone("awq.quantize.quantizer")
    settings = SimpleNamespace(w_bit=4, group_size=GROUP, zero_point=True)

    def pack(linear):
        linear.weight.data, scales, zeros = quantizer.AwqQuantizer.pseudo_quantize_tensor(
            settings, linear.weight.data
        )
        packed = gemm.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
        return packed, gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T

    stated = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    check(tmp_path, llama, write_packed(llama, tmp_path, pack, stated))


def gptq_packer(group, sym, shuffled=False):
    qlinear = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    quantizer = import_alone("auto_gptq.quantization.quantizer").Quantizer()
    quantizer.configure(4, perchannel=True, sym=sym)

    def pack(linear):
        outputs, inputs = linear.weight.shape
        size = inputs if group == -1 else group
        groups = linear.weight.data.float().view(-1, size)
        quantizer.find_params(groups, weight=True)
        quantizer.scale = quantizer.scale.half().float()
        matrix = linear.weight.data = quantizer.quantize(groups).view(outputs, inputs)
        packed = qlinear.QuantLinear(4, group, inputs, outputs, bias=True)
        order = torch.randperm(inputs) if shuffled else torch.arange(inputs)
        scales, zeros = quantizer.scale.view(outputs, -1), quantizer.zero.view(outputs, -1)
        packed.pack(linear, scales, zeros, (order // size).int())
        packed.scales = packed.scales.half()
        return packed, matrix

    return pack


@pytest.mark.parametrize(("group", "sym"), [(GROUP, True), (32, False), (-1, False)])
def test_gptq(llama, tmp_path, group, sym):
    matrices = write_packed(llama, tmp_path, gptq_packer(group, sym), None)
    stated = {"bits": 4, "group_size": group, "sym": sym, "desc_act": group == -1}
    (tmp_path / "quantize_config.json").write_text(json.dumps(stated))
    assert "model.layers.0.mlp.up_proj.bias" in load_file(tmp_path / "model.safetensors")
    check(tmp_path, llama, matrices)


def test_an_activation_order_that_the_config_denies_is_refused(llama, tmp_path):
    stated = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
    write_packed(llama, tmp_path, gptq_packer(GROUP, True, shuffled=True), stated)
    with pytest.raises(SetupError, match="g_idx is in activation order"):
        OneProcess(tmp_path)
