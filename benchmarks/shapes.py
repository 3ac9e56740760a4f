"""Published model shapes with seeded random weights, for timing where no real checkpoint is at hand."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from crossfeed.models.checkpoint import Checkpoint
from tests.support.tiny import write_tokenizer

SHAPES = {
    "granite-1b": {
        "model_type": "granitemoe",
        "architectures": ["GraniteMoeForCausalLM"],
        "vocab_size": 49155,
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 1500000.0,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.015625,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        "eos_token_id": 0,
    },
}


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
