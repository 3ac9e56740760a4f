"""Published model shapes with seeded random weights, for timing where no real checkpoint is at hand."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import save_file

from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.quantization.storage import SCALE
from tests.support.published import PUBLISHED, VARIANTS
from tests.support.random_model import RandomCheckpoint, last_layers
from tests.support.tiny import changed, write_tokenizer

# Those that fit one GPU.
SHAPES = {name: PUBLISHED[name] for name in ("granite-1b", "deepseek-v2-lite", "sarvam-30b")}
_EP8 = {"n_routed_experts": 32}
_V3_RANK = _EP8 | {"num_hidden_layers": 15, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0}
# One rank's work in a group of eight.
RANK_SHAPES = {
    "v3-rank": PUBLISHED["deepseek-v3"] | _V3_RANK,
    "v3-nvfp4-rank": VARIANTS["deepseek-v3-nvfp4"] | _V3_RANK,
    "v3-int4-rank": VARIANTS["deepseek-v3-int4"] | _V3_RANK,
    "v32-rank": PUBLISHED["deepseek-v3.2"] | _V3_RANK,
    "v4-flash-rank": PUBLISHED["deepseek-v4-flash"] | _EP8,
    "m3-rank": changed(last_layers(PUBLISHED["minimax-m3"], 15), {"num_local_experts": 16}),
}
_TENSORS_PER_SHARD = 256


def write_shape(config: dict, folder: Path, device: torch.device) -> Path:
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, config.get("text_config", config)["vocab_size"])
    torch.manual_seed(0)
    shapes = list(Checkpoint(folder).tensor_shapes().items())
    for start in range(0, len(shapes), _TENSORS_PER_SHARD):
        tensors = {
            key: _draw(key, shape, device) for key, shape in shapes[start : start + _TENSORS_PER_SHARD]
        }
        save_file(tensors, folder / f"model-{start}.safetensors")
    return folder


def write_quantized_shape(config: dict, folder: Path, device: torch.device) -> Path:
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, config.get("text_config", config)["vocab_size"])
    tensors, writes = RandomCheckpoint(config).tensors(device), []
    is_v4 = config["model_type"] == "deepseek_v4"  # whose scales are published under a shorter name
    with ThreadPoolExecutor() as threads:
        while shard := {
            name.replace(SCALE, "scale") if is_v4 else name: tensor.cpu()
            for name, tensor in islice(tensors, _TENSORS_PER_SHARD)
        }:
            writes.append(threads.submit(save_file, shard, folder / f"model-{len(writes)}.safetensors"))
    for write in writes:
        write.result()
    return folder


def _draw(name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    if len(shape) == 1:
        return (torch.zeros if name.endswith("bias") else torch.ones)(shape, dtype=torch.bfloat16)
    # Unit embeddings and a quiet attention keep tokens distinct, so that routing spreads over the experts.
    spread = 1.0 if "embed" in name else 0.005 if "o_proj" in name and shape[0] > 1024 else 0.02
    return (torch.randn(shape, device=device) * spread).bfloat16().cpu()
