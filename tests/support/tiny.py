"""Tiny random checkpoints in which every feature affects the output."""

import json
import zlib

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

SPECIAL_TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>"]
EOS = 1
VOCAB_SIZE = 389
MAX_CONTEXT = 1024

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": MAX_CONTEXT,
    "hidden_act": "silu",
    "eos_token_id": EOS,
    "bos_token_id": 2,
    "pad_token_id": 0,
    "torch_dtype": "float32",
}

# Keys are spelled as in the published files. Sizes are deliberately not all powers of two.
CONFIGS = {
    "granite": _COMMON
    | {
        "model_type": "granitemoe",
        "architectures": ["GraniteMoeForCausalLM"],
        "num_hidden_layers": 3,
        "hidden_size": 192,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "intermediate_size": 48,
        "num_local_experts": 12,
        "num_experts_per_tok": 3,
        "rope_theta": 5000.0,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.25,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "llama": _COMMON
    | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 2,
        "hidden_size": 80,
        "head_dim": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "intermediate_size": 112,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        "tie_word_embeddings": False,
    },
}


def text_of(token_ids):
    return " ".join(f"t{token}" for token in token_ids)


def random_prompt(length, seed=0):
    generator = torch.Generator().manual_seed(seed * 100_003 + length)
    return torch.randint(len(SPECIAL_TOKENS), VOCAB_SIZE, (length,), generator=generator).tolist()


def write_checkpoint(name, folder, **changes):
    """transformers decides the tensors' names and shapes; the values are drawn here."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder.mkdir(parents=True)
    config = json.dumps(CONFIGS[name] | changes)
    (folder / "config.json").write_text(config)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    (folder / "config.json").write_text(config)  # saving respells the keys

    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    stored = load_file(folder / "model.safetensors")
    tensors = {key: _draw(key, stored[key].shape, generator) for key in sorted(stored)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder, VOCAB_SIZE)
    return folder


def _draw(name, shape, generator):
    values = torch.randn(shape, generator=generator)
    if name == "model.norm.weight":
        return 2 * values.sign()  # mixed signs keep a tied head from echoing its input
    if len(shape) == 1:
        return 1 + values / 4
    values *= shape[-1] ** -0.5
    if "embed_tokens" in name or "lm_head" in name:
        values[: len(SPECIAL_TOKENS)] = 0  # greedy decoding then never picks a special token
    return values


def write_tokenizer(folder, vocab_size):
    """Token 7 is the word "t7"."""
    words = SPECIAL_TOKENS + [f"t{token}" for token in range(len(SPECIAL_TOKENS), vocab_size)]
    tokenizer = Tokenizer(
        models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<eos>", "chat_template": template})
    )
