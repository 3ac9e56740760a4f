"""Quantizes a checkpoint with compressed-tensors, which chooses the scales, rounds, packs and writes the config."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.quantised import CheckpointPair

NEVER_QUANTIZED = r"re:.*(embed|head$|\.gate$|router|compressor|weights_proj|vision|projector|patch_merge)"


def scheme(preset, targets=("Linear",), **changes):
    """One of the library's presets, with `changes` to its weights."""
    from compressed_tensors.quantization import preset_name_to_scheme

    result = preset_name_to_scheme(preset, list(targets))
    result.weights = type(result.weights)(**result.weights.model_dump() | changes)
    return result


@torch.no_grad()
def quantize_with_compressed_tensors(source, folder, *schemes, ignore=(NEVER_QUANTIZED,)):
    """Returns the quantized checkpoint, and one with the library's dequantized weights."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tensors = {name: t for shard in source.glob("*.safetensors") for name, t in load_file(shard).items()}
    model, others = _as_modules(_granite_experts_apart(tensors))
    groups = {f"group_{number}": each for number, each in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for name, module in model.named_modules():
        if hasattr(module, "quantization_scheme"):
            replace_matrix(tensors, name, _calibrate(module))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)

    pair = CheckpointPair(folder / "quantized", folder / "plain")
    for target, content in zip(pair, (model.state_dict() | others, tensors), strict=True):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("model*"))
        contiguous = {name: tensor.contiguous() for name, tensor in content.items()}
        save_file(contiguous, target / "model.safetensors", metadata={"format": "pt"})
    compressor.update_config(pair.quantised)
    assert "quantization_config" in json.loads((pair.quantised / "config.json").read_text())
    return pair


def _as_modules(tensors):
    """A tree of modules with a `Linear` for each matrix, and the other tensors."""
    model, others = nn.Module(), {}
    for name, tensor in tensors.items():
        if tensor.ndim != 2 or not name.endswith(".weight"):
            others[name] = tensor
            continue
        parent, (*path, leaf, _) = model, name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        linear = nn.Linear(*reversed(tensor.shape), bias=False, device="meta")
        linear.weight = nn.Parameter(tensor.clone(), requires_grad=False)
        parent.add_module(leaf, linear)
    return model, others


def _calibrate(module):
    """Sets the scales from each block's extremes. Returns the weight as the library rounds it."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, settings, global_scale = module.weight, module.quantization_scheme.weights, None
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.fill_(0 if "zero_point" in name else 1)
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    block = settings.block_structure or (
        len(weight) if settings.strategy == "tensor" else 1,
        settings.group_size or weight.shape[1],
    )
    lows, highs = (
        sign * nn.functional.max_pool2d(sign * weight[None], tuple(block), ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    scales, zero_points = calculate_qparams(lows, highs, settings, global_scale)
    scales = module.weight_scale.copy_(scales.view_as(module.weight_scale))
    zero_points = zero_points.view_as(scales)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zero_points)
    return fake_quantize(weight, scales, zero_points, settings, global_scale=global_scale)


def _granite_experts_apart(tensors):
    """The library quantizes only `Linear`s, so each of Granite's experts becomes three."""
    apart = {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*)\.(input|output)_linear\.weight", name):
            projections = ("gate", "up") if found[2] == "input" else ("down",)
            for expert, matrix in enumerate(tensor):
                for projection, part in zip(projections, matrix.chunk(len(projections)), strict=True):
                    apart[f"{found[1]}.experts.{expert}.{projection}_proj.weight"] = part
        else:
            apart[name] = tensor
    return apart


def replace_matrix(tensors, module, weight):
    if f"{module}.weight" in tensors:
        tensors[f"{module}.weight"] = weight
        return
    layer, expert, projection = re.fullmatch(r"(.*)\.experts\.(\d+)\.(\w+)_proj", module).groups()
    stack = tensors[f"{layer}.{'output' if projection == 'down' else 'input'}_linear.weight"]
    stack[int(expert)].split(len(weight))[projection == "up"].copy_(weight)
