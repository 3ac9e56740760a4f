"""Tiny draft models, and drafts of a known quality, made from outputs that were generated without any."""

import json
import shutil
from functools import partial

import torch
from safetensors.torch import save_file

from crossfeed.core.scheduler import drafts
from crossfeed.core.scheduler.speculation import SpeculativeConfig
from crossfeed.workers.native.runner import draft_proposer
from tests.support.cases import CLEAR_GAP, _NarrowestGap
from tests.support.oracle import TOLERANCE
from tests.support.tiny import VOCAB_SIZE, changed, draw, read_checkpoint, write_config

QUALITIES = ("right", "wrong", "mixed")
AUX_HIDDEN_LAYERS = [1, 2, 3]  # the layers whose inputs the tiny EAGLE-3 and DFlash take
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def eager(method, tokens=3):
    """Never backs off."""
    return SpeculativeConfig(method, tokens, max_batch=64, min_acceptance=0)


def rig_drafts(texts, quality, patch=setattr, seen=None):
    """`texts` are whole prompts and outputs, each under its request's seed. Returns draft(seed, position).

    A draft model still runs, and `seen` is given its logits.
    """

    def draft(seed, position):
        is_right = quality == "right" or (quality == "mixed" and hash((seed, position)) % 3)
        return (texts[seed][min(position, len(texts[seed]) - 1)] + (not is_right)) % VOCAB_SIZE

    def continuation(tokens, count):
        fitting = (seed for seed, text in texts.items() if text[: len(tokens)] == list(tokens))
        seed = next(fitting, 0)  # a wrong output must fail its test, not its engine
        return [draft(seed, len(tokens) + ahead) for ahead in range(count)]

    def sample_tokens(logits, temperatures, seeds, positions):
        places = list(zip(seeds.tolist(), positions.tolist(), strict=True))
        if seen:
            seen(places, logits)
        return torch.tensor([[draft(*place) for place in places]], dtype=torch.int32, device=logits.device)

    patch(drafts, "continuation", continuation)
    patch(draft_proposer, "sample_tokens", sample_tokens)
    return draft


class DraftWatch:
    """Mixed drafts for cases that are served under their index as the seed. It keeps the draft model's logits."""

    def __init__(self, cases, monkeypatch):
        self.seen = []  # seed, position, depth, logits
        self._texts, self._first = [case.prompt + case.answer for case in cases], {}
        run = draft_proposer.DraftProposer.run

        def run_from_the_first(*arguments):
            self._first = {}  # by seed: the position of this step's first draft
            run(*arguments)

        monkeypatch.setattr(draft_proposer.DraftProposer, "run", run_from_the_first)
        self._draft = rig_drafts(dict(enumerate(self._texts)), "mixed", monkeypatch.setattr, self._note)

    def check(self, reference):
        first_states = [reference.first_states(torch.tensor(text)) for text in self._texts]
        for seed, position, depth, logits in self.seen:
            known = position - depth
            earlier = [self._draft(seed, at) for at in range(known, position)]
            with _NarrowestGap() as narrowest:
                expected = reference.logits(first_states[seed], self._texts[seed][:known], earlier)
            assert narrowest.gap > CLEAR_GAP / 10
            torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)

    def _note(self, places, logits):
        for (seed, position), row in zip(places, logits, strict=True):
            self.seen.append((seed, position, position - self._first.setdefault(seed, position), row))


def check_acceptance(quality, verified, accepted):
    assert verified > 0
    assert {"right": accepted == verified, "wrong": accepted == 0, "mixed": 0 < accepted < verified}[quality]


def speculating(checkpoint, method, folder):
    """The model's folder, and the draft's if it has its own."""
    if method == "mtp":
        return with_prediction_layer(checkpoint, folder / "mtp"), None
    if method == "dspark":
        return with_dspark(checkpoint, folder / "dspark"), None
    write = {"eagle3": write_eagle3, "dflash": write_dflash}.get(method)
    return checkpoint, write and write(checkpoint, folder / method)


def with_prediction_layer(checkpoint, folder):
    """Copies a checkpoint and adds an MTP layer, with the published names and the model's own layer shapes."""
    shutil.copytree(checkpoint, folder)
    config, tensors = read_checkpoint(folder)
    hidden = config.get("text_config", config)["hidden_size"]

    like = partial(_shapes_like, tensors)

    if config["model_type"] == "deepseek_v4":
        own, count = "mtp.0.", "num_nextn_predict_layers"
        shapes = (
            like("layers.0.", own) | like("layers.2.ffn.", f"{own}ffn.") | like("hc_head", f"{own}hc_head")
        )
        del shapes[f"{own}ffn.gate.tid2eid"]
        extras = {"e_proj": (hidden, hidden), "h_proj": (hidden, hidden), "norm": (hidden,)}
    elif config["model_type"] == "minimax_m3_vl":
        own, count = "language_model.model.mtp.layers.0.", "num_mtp_modules"
        shapes = like("language_model.model.layers.2.", f"{own}transformer_layer.")
        extras = {"eh_proj": (hidden, 2 * hidden), "final_layernorm": (hidden,)}
    else:
        own, count = "model.layers.3.", "num_nextn_predict_layers"
        shapes, table = like("model.layers.2.", own), (VOCAB_SIZE, hidden)
        extras = {"eh_proj": (hidden, 2 * hidden), "shared_head.norm": (hidden,)}
        extras |= {"embed_tokens": table, "shared_head.head": table}  # copies, where published
    extras |= {"enorm": (hidden,), "hnorm": (hidden,)}
    shapes |= {f"{own}{name}.weight": shape for name, shape in extras.items()}
    return _write(folder, changed(config, {count: 1}), shapes, tensors)


def with_dspark(checkpoint, folder):
    """Copies a DeepSeek V4 checkpoint and adds a DSpark drafter of two layers, with the published names."""
    shutil.copytree(checkpoint, folder)
    config, tensors = read_checkpoint(folder)
    hidden, rank, like = config["hidden_size"], 24, partial(_shapes_like, tensors)
    shapes = like("hc_head", "mtp.1.hc_head")
    for own in ("mtp.0.", "mtp.1."):
        shapes |= like("layers.0.", own) | like("layers.2.ffn.", f"{own}ffn.")
        del shapes[f"{own}ffn.gate.tid2eid"]
    extras = {"0.main_proj": (hidden, 3 * hidden), "0.main_norm": (hidden,), "1.norm": (hidden,)}
    extras |= {f"1.markov_head.markov_w{number}": (VOCAB_SIZE, rank) for number in (1, 2)}
    extras |= {"1.confidence_head.proj": (1, hidden + rank)}
    shapes |= {f"mtp.{name}.weight": shape for name, shape in extras.items()}
    config |= {"num_nextn_predict_layers": 1, "n_mtp_layers": 2, "dspark_block_size": 5}
    config |= {"dspark_target_layer_ids": [1, 3, 4], "dspark_noise_token_id": 77, "dspark_markov_rank": rank}
    return _write(folder, config, shapes, tensors)


def _shapes_like(tensors, source, target):
    return {
        target + name[len(source) :]: each.shape for name, each in tensors.items() if name.startswith(source)
    }


def write_eagle3(checkpoint, folder, speculators=False):
    """Writes an EAGLE-3 checkpoint as SpecForge does, or as `speculators` does, with its own embedding and width."""
    target = json.loads((checkpoint / "config.json").read_text())
    target_hidden, draft_vocab = target.get("text_config", target)["hidden_size"], 300
    hidden, layer = (64, "layers.0") if speculators else (target_hidden, "midlayer")
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": hidden,
        "intermediate_size": 72,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "rope_theta": 500.0,
    }
    matrices = {"fc": (hidden, 3 * target_hidden), "lm_head": (draft_vocab, hidden), "norm": (hidden,)}
    within = {
        **{
            f"self_attn.{name}_proj": (rows, 2 * hidden)
            for name, rows in zip("qkv", (96, 48, 48), strict=True)
        },
        "self_attn.o_proj": (hidden, 96),
        "mlp.gate_proj": (72, hidden),
        "mlp.up_proj": (72, hidden),
        "mlp.down_proj": (hidden, 72),
        **dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], (hidden,)),
    }
    matrices |= {f"{layer}.{name}": shape for name, shape in within.items()}
    if speculators:
        matrices["embed_tokens"] = (VOCAB_SIZE, hidden)
        config = {
            "transformer_layer_config": config,
            "norm_before_residual": True,
            _LAYER_IDS: AUX_HIDDEN_LAYERS,
        }
        config |= {"speculators_model_type": "eagle3", "target_hidden_size": target_hidden}
    else:
        config |= {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_config": {_LAYER_IDS: [t - 1 for t in AUX_HIDDEN_LAYERS]},
        }
    shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    return _write(
        folder, config | {"draft_vocab_size": draft_vocab}, shapes, _reduced_vocabulary(draft_vocab)
    )


def write_dflash(checkpoint, folder, speculators=False):
    """Writes a DFlash checkpoint as its authors do, or as `speculators` does, with its own embedding and head."""
    target = json.loads((checkpoint / "config.json").read_text())
    hidden, draft_vocab = target.get("text_config", target)["hidden_size"], 300
    config = {"model_type": "qwen3", "num_hidden_layers": 2, "vocab_size": VOCAB_SIZE, "hidden_size": hidden}
    config |= {"intermediate_size": 72, "num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 16}
    config |= {"max_position_embeddings": 2048, "rope_theta": 500.0, "layer_types": ["full_attention"] * 2}
    within = {f"self_attn.{x}_proj": (rows, hidden) for x, rows in zip("qkv", (384, 32, 32), strict=True)}
    within |= {"self_attn.o_proj": (hidden, 384), "self_attn.q_norm": (16,), "self_attn.k_norm": (16,)}
    within |= {"mlp.gate_proj": (72, hidden), "mlp.up_proj": (72, hidden), "mlp.down_proj": (hidden, 72)}
    within |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,))
    matrices = {"fc": (hidden, 3 * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    matrices |= {f"layers.{number}.{name}": shape for number in (0, 1) for name, shape in within.items()}
    if speculators:
        matrices |= {"embed_tokens": (VOCAB_SIZE, hidden), "lm_head": (draft_vocab, hidden)}
        config = {"speculators_model_type": "dflash", "transformer_layer_config": config, "mask_token_id": 77}
        config |= {"aux_hidden_state_layer_ids": AUX_HIDDEN_LAYERS, "draft_vocab_size": draft_vocab}
    else:
        outputs = [layer - 1 for layer in AUX_HIDDEN_LAYERS]
        config |= {"dflash_config": {"mask_token_id": 77, "target_layer_ids": outputs}}
    config |= {"architectures": ["DFlashDraftModel"], "block_size": 8}
    shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    return _write(folder, config, shapes, _reduced_vocabulary(draft_vocab) if speculators else {})


def _reduced_vocabulary(size):
    kept = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))[:size].sort().values
    return {"d2t": kept - torch.arange(size), "t2d": torch.isin(torch.arange(VOCAB_SIZE), kept)}


def _write(folder, config, shapes, tensors):
    generator = torch.Generator().manual_seed(1)
    drawn = {name: draw(name, shapes[name], config, generator) for name in sorted(shapes)}
    save_file(tensors | drawn, write_config(folder, config) / "model.safetensors", metadata={"format": "pt"})
    return folder
