"""Published model shapes with seeded random weights, for timing where no real checkpoint is at hand."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from crossfeed.models.checkpoint import Checkpoint
from tests.support.published import PUBLISHED
from tests.support.tiny import write_tokenizer

# Those that fit one GPU.
SHAPES = {name: PUBLISHED[name] for name in ("granite-1b", "deepseek-v2-lite", "sarvam-30b")}


def write_shape(name: str, folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    write_tokenizer(folder, SHAPES[name]["vocab_size"])
    torch.manual_seed(0)
    tensors = {key: _draw(key, shape) for key, shape in Checkpoint(folder).tensor_shapes().items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def _draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    # Unit embeddings keep tokens distinct through the stack, so that routing spreads over the experts.
    spread = 1.0 if "embed_tokens" in name else 0.02
    return (
        (torch.randn(shape, device="cuda" if torch.cuda.is_available() else "cpu") * spread).bfloat16().cpu()
    )
