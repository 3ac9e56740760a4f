"""Tiny random checkpoints in which every feature affects the output."""

import json
import shutil
import zlib

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.oracle import auto_class
from tests.support.tiny_configs import CONFIGS, EOS, MAX_CONTEXT, RELATIVES, SPECIAL_TOKENS, VOCAB_SIZE

__all__ = ["CONFIGS", "EOS", "MAX_CONTEXT", "RELATIVES", "SPECIAL_TOKENS", "VOCAB_SIZE"]


def text_of(token_ids):
    return " ".join(f"t{token}" for token in token_ids)


def random_prompt(length, seed=0):
    generator = torch.Generator().manual_seed(seed * 100_003 + length)
    return torch.randint(len(SPECIAL_TOKENS), VOCAB_SIZE, (length,), generator=generator).tolist()


def changed(config, changes):
    """Each key goes where it belongs: MiniMax nests its language settings. `...` removes a key."""
    if "text_config" in config:
        return config | {"text_config": changed(config["text_config"], changes)}
    if "sparse_attention_config" in config:
        sparse = {key: changes[key] for key in changes if key.startswith("sparse_") and "config" not in key}
        rest = {key: changes[key] for key in changes.keys() - sparse}
        changes = {"sparse_attention_config": changed(config["sparse_attention_config"], sparse)} | rest
    return {key: value for key, value in (config | changes).items() if value is not ...}


def write_checkpoint(name, folder, **changes):
    """transformers decides the tensors' names and shapes; the values are drawn here."""
    from transformers import AutoConfig

    config = changed((CONFIGS | RELATIVES)[name], changes)
    write_config(folder, config)
    auto_class(folder).from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)

    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    stored = load_file(folder / "model.safetensors")
    if name == "deepseek_v4":
        stored = {_published_v4_name(key): tensor for key, tensor in stored.items()}
    tensors = {key: draw(key, stored[key].shape, config, generator) for key in sorted(stored)}
    return write_tensors(folder, config, tensors)  # with the config again, since saving respells its keys


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tensors(folder, config, tensors):
    write_config(folder, config)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder, VOCAB_SIZE)
    return folder


def read_checkpoint(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def _published_v4_name(saved):
    name = saved.removeprefix("model.").replace("embed_tokens.", "embed.").replace("hc_head.hc_", "hc_head_")
    return name.replace(".attn.norm.", ".attn.kv_norm.")


def draw(name, shape, config, generator):
    """Values at a scale where the tensor matters. A fresh model's zeros and ones would hide mistakes."""
    config = config.get("text_config", config)
    values = torch.randn(shape, generator=generator)
    if name.endswith("tid2eid"):
        order = torch.rand(shape[0], config["n_routed_experts"], generator=generator).argsort(-1)
        return order[:, : shape[1]].contiguous()
    if name.endswith(("attn_sink", "ape", "base")):
        return values
    if name.endswith("bias"):
        return values / 6
    if name.removeprefix("language_model.").removeprefix("model.") == "norm.weight":
        values = 2 * values.sign()  # mixed signs keep a tied head from echoing its input
    elif len(shape) == 1:
        values = 1 + values / 4
    else:
        values *= shape[-1] ** -0.5
        if name.endswith(("embed_tokens.weight", "head.weight")):
            values[: len(SPECIAL_TOKENS)] = 0  # greedy decoding then never picks a special token
        return values
    return values - 1 if config.get("use_gemma_norm") else values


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


def with_other_weights(checkpoint, folder, shift=1):
    """A copy in which every tensor's values have moved along by `shift`, as if after a step of training."""
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {
        name: tensor.flatten()
        .view(torch.uint8)
        .roll(shift * tensor.itemsize)
        .view(tensor.dtype)
        .view_as(tensor)
        for name, tensor in load_file(checkpoint / "model.safetensors").items()
    }
    save_file(tensors, folder / "next", metadata={"format": "pt"})
    (folder / "next").replace(folder / "model.safetensors")
    return folder
