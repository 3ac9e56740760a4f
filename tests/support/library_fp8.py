"""Quantizes a checkpoint to block FP8 with transformers' own quantizer."""

import json
from types import SimpleNamespace

from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

_QUANTIZED = ("_proj.weight", "_linear.weight")  # not the embedding, the head or the MoE gate


def quantize_with_transformers(source, target, device="cpu"):
    config = FineGrainedFP8Config()
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    for shard in source.glob("*.safetensors"):
        tensors = load_file(shard)
        for name in [name for name in tensors if name.endswith(_QUANTIZED)]:
            tensors |= {
                key: t.cpu() for key, t in quantizer.convert({name: tensors[name].to(device)}).items()
            }
        save_file(tensors, target / shard.name)
    stated = json.loads((source / "config.json").read_text()) | {"quantization_config": config.to_dict()}
    (target / "config.json").write_text(json.dumps(stated))
    return target
