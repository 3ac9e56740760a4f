"""The tiny checkpoints in the published quantized formats, each with a dequantized float32 copy."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.support.tiny import read_checkpoint, write_tensors

E2M1_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_NEVER_QUANTIZED = re.compile(r"embed|head\.|\.gate\.|compressor|weights_proj|vision|projector|patch_merge")
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_POWER_OF_TWO_FP8 = _FP8 | {"scale_fmt": "ue8m0"}
_MXFP8 = {
    "quant_method": "mxfp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [1, 32],
    "ignored_layers": [
        "lm_head",
        "model.embed_tokens",
        "vision_tower",
        "multi_modal_projector",
        "patch_merge_mlp",
        "language_model.model.layers.1.block_sparse_moe.gate",
        "language_model.model.layers.2.block_sparse_moe.gate",
        "language_model.model.layers.2.self_attn.o_proj",
    ],
}


class Format(NamedTuple):
    family: str
    quantization_config: dict
    scale_name: str  # in place of a matrix's "weight"
    scale_dtype: torch.dtype
    fp4_experts: bool = False


# Few of the tiny matrices have sides that 128 divides, so most have partial blocks at their edges.
FORMATS = {
    "v3-fp8": Format("deepseek_v3", _FP8, "weight_scale_inv", torch.float32),
    "v32-fp8-e8m0": Format("deepseek_v32", _POWER_OF_TWO_FP8, "weight_scale_inv", torch.float8_e8m0fnu),
    "v4-fp8": Format("deepseek_v4", _POWER_OF_TWO_FP8, "scale", torch.float32),
    "v4-mxfp4": Format("deepseek_v4", _POWER_OF_TWO_FP8, "scale", torch.float8_e8m0fnu, fp4_experts=True),
    "m3-mxfp8": Format("minimax_m3", _MXFP8, "weight_scale_inv", torch.uint8),
    "sarvam-mla-fp8": Format("sarvam_mla", _FP8, "weight_scale_inv", torch.float32),
    "sarvam-moe-fp8": Format("sarvam_moe", _FP8, "weight_scale_inv", torch.float32),
}


class CheckpointPair(NamedTuple):
    quantised: Path
    plain: Path


def write_quantised(form, source, folder):
    """`source` is the tiny checkpoint of the format's family."""
    config, tensors = read_checkpoint(source)
    generator, stated = torch.Generator().manual_seed(0), form.quantization_config
    stored, plain = dict(tensors), dict(tensors)
    for name, weight in sorted(tensors.items()):
        module = name.removesuffix(".weight")
        if weight.ndim != 2 or module == name or _NEVER_QUANTIZED.search(name):
            continue
        if module in stated.get("ignored_layers", ()):
            continue
        fp4 = form.fp4_experts and ".experts." in name
        block = (1, 32) if fp4 else stated["weight_block_size"]
        scales = _choose_scales(weight, block, 6 if fp4 else 448, generator)
        if "scale_fmt" in stated or form.scale_dtype != torch.float32:
            scales = 2 ** scales.log2().ceil()
        per_value = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        per_value = per_value[: weight.shape[0], : weight.shape[1]]
        stored[name], dequantized = (_to_e2m1 if fp4 else _to_e4m3)(weight / per_value)
        stored[f"{module}.{form.scale_name}"] = _stored_scales(scales, form.scale_dtype)
        plain[name] = dequantized * per_value

    keys = {"quantization_config": stated} | ({"expert_dtype": "fp4"} if form.fp4_experts else {})
    return CheckpointPair(
        write_tensors(folder / "quantized", config | keys, stored),
        write_tensors(folder / "plain", config, plain),
    )


def _choose_scales(weight, block, largest_value, generator):
    """With random headroom: otherwise neighbouring scales would be equal, and a wrong one would do."""
    peaks = F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    headroom = 1 + torch.rand(peaks.shape, generator=generator) * largest_value / 6
    return peaks / largest_value * headroom


def _stored_scales(scales, dtype):
    if dtype == torch.float32:
        return scales
    return (scales.log2().round() + 127).to(torch.uint8).view(dtype)


def _to_e4m3(values):
    stored = values.to(torch.float8_e4m3fn)
    return stored, stored.float()


def _to_e2m1(values):
    """Two to a byte, the even column in the low half."""
    nearest = (values.abs()[..., None] - E2M1_MAGNITUDES).abs().argmin(-1)
    codes = nearest + 8 * (values < 0)
    stored = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    return stored, E2M1_MAGNITUDES[nearest] * values.sign()
