"""The drafters, without a cache: every draft computes its whole context again."""

import torch

from tests.support.reference import deepseek, deepseek_v4, minimax_m3
from tests.support.reference.pieces import Weights, attend, causal, mlp, rope_angles, rotate, split_heads
from tests.support.tiny import read_checkpoint


class _Drafter:
    """An entry is a state and the next token.

    A subclass has `first_states(tokens)`, and `layer(states, next_tokens)`, which gives states and logits.
    """

    def logits(self, first_states, tokens, drafts):
        """For the draft that follows `drafts`, when the target has computed all `tokens` but the last."""
        states, following = first_states[: len(tokens) - 1], tokens[1:]
        for draft in drafts:
            states = torch.cat([states, self.layer(states, torch.tensor(following))[0][-1:]])
            following = [*following, draft]
        return self.layer(states, torch.tensor(following))[1][-1]


class _MTP(_Drafter):
    def __init__(self, folder):
        config, tensors = read_checkpoint(folder)
        self.config, self.weights = config.get("text_config", config), Weights(tensors)


class DeepseekMTP(_MTP):
    def first_states(self, tokens):
        return self.weights.norm("model.norm", deepseek.states(self.config, self.weights, tokens)[-1])

    def layer(self, states, next_tokens):
        own = self.weights / f"model.layers.{self.config['num_hidden_layers']}"
        embedded = self.weights["model.embed_tokens.weight"][next_tokens]
        x = own("eh_proj", torch.cat([own.norm("enorm", embedded), own.norm("hnorm", states)], -1))
        x = own.norm("shared_head.norm", deepseek.decoder_layer(self.config, own, x, sparse=True))
        return x, self.weights("lm_head", x)


class V4MTP(_MTP):
    def first_states(self, tokens):
        return deepseek_v4.states(self.config, self.weights, tokens)[-1]

    def layer(self, states, next_tokens):
        own = self.weights / "mtp.0"
        token = own("e_proj", own.norm("enorm", self.weights["embed.weight"][next_tokens]))
        streams = own("h_proj", own.norm("hnorm", states)) + token[:, None]
        streams = deepseek_v4.decoder_layer(self.config, own, streams, ratio=0, hashed=None)
        return streams, self.weights("head", deepseek_v4.collapse(self.config, own, streams))


class M3MTP(_MTP):
    def first_states(self, tokens):
        x = minimax_m3.states(self.config, self.weights, tokens)[-1]
        return minimax_m3.norm(self.config, self.weights, "language_model.model.norm", x)

    def layer(self, states, next_tokens):
        def norm(name, x):
            return minimax_m3.norm(self.config, own, name, x)

        whole, own = self.weights / "language_model", self.weights / "language_model.model.mtp.layers.0"
        embedded = whole["model.embed_tokens.weight"][next_tokens]
        x = own("eh_proj", torch.cat([norm("enorm", embedded), norm("hnorm", states)], -1))
        x = minimax_m3.decoder_layer(self.config, own / "transformer_layer", x, index=-1)
        return x, whole("lm_head", norm("final_layernorm", x))


PREDICTIONS = {
    "deepseek_v3": DeepseekMTP,
    "deepseek_v32": DeepseekMTP,
    "deepseek_v4": V4MTP,
    "minimax_m3": M3MTP,
}


class Eagle3(_Drafter):
    def __init__(self, folder, target_states, target_embedding):
        """`target_states(tokens)` are the aux hidden states, each [tokens, hidden]."""
        self.outer, tensors = read_checkpoint(folder)
        self.config, self.weights = self.outer.get("transformer_layer_config", self.outer), Weights(tensors)
        self.embedding, self.target_states = (
            tensors.get("embed_tokens.weight", target_embedding),
            target_states,
        )
        self.own = self.weights / ("midlayer" if "midlayer.hidden_norm.weight" in tensors else "layers.0")

    def first_states(self, tokens):
        return self.weights("fc", torch.cat(self.target_states(tokens), -1))

    def layer(self, states, next_tokens):
        own, size, normed = self.own, self.config["head_dim"], self.own.norm("hidden_norm", states)
        both = torch.cat([own.norm("input_layernorm", self.embedding[next_tokens]), normed], -1)
        q, k, v = (split_heads(own(f"self_attn.{name}_proj", both), size) for name in "qkv")
        angles = rope_angles(torch.arange(len(both)), size, self.config["rope_theta"])
        q, k = (rotate(heads, angles, adjacent=False) for heads in (q, k))
        x = normed if self.outer.get("norm_before_residual") else states
        x = x + own("self_attn.o_proj", attend(q, k, v, size**-0.5, causal(len(both))).flatten(1))
        x = x + mlp(own / "mlp", own.norm("post_attention_layernorm", x), deepseek.swiglu)
        return x, _in_the_targets_vocabulary(self.config, self.weights, self.weights.norm("norm", x))


def _in_the_targets_vocabulary(config, weights, x):
    logits = torch.full((len(x), config["vocab_size"]), -torch.inf)
    for word, scores in enumerate(weights("lm_head", x).T):
        logits[:, word + weights["d2t"][word]] = scores
    return logits


class DFlash:
    def __init__(self, folder, block_size, target_states, target_embedding, target_head):
        """`target_states(tokens)` are the aux hidden states, each [tokens, hidden]."""
        outer, tensors = read_checkpoint(folder)
        self.config, self.weights = outer.get("transformer_layer_config", outer), Weights(tensors)
        self.masks = [outer.get("dflash_config", outer)["mask_token_id"]] * (block_size - 1)
        self.embedding, self.target_states = (
            tensors.get("embed_tokens.weight", target_embedding),
            target_states,
        )
        self.target_head = None if "lm_head.weight" in tensors else target_head

    def first_states(self, tokens):
        return self.weights.norm("hidden_norm", self.weights("fc", torch.cat(self.target_states(tokens), -1)))

    def logits(self, first_states, tokens, drafts):
        context, x = first_states[: len(tokens) - 1], self.embedding[[tokens[-1], *self.masks]]
        size, length = self.config["head_dim"], len(context) + len(x)
        angles = rope_angles(torch.arange(length), size, self.config["rope_theta"])
        for number in range(self.config["num_hidden_layers"]):
            own = self.weights / f"layers.{number}"
            attention, both = own / "self_attn", torch.cat([context, own.norm("input_layernorm", x)])
            q, k, v = (split_heads(attention(f"{name}_proj", both), size) for name in "qkv")
            q = rotate(attention.norm("q_norm", q), angles, adjacent=False)[len(context) :]
            k = rotate(attention.norm("k_norm", k), angles, adjacent=False)
            everything = torch.ones(len(x), length, dtype=torch.bool)
            x = x + attention("o_proj", attend(q, k, v, size**-0.5, everything).flatten(1))
            x = x + mlp(own / "mlp", own.norm("post_attention_layernorm", x), deepseek.swiglu)
        x = self.weights.norm("norm", x)[[1 + len(drafts)]]
        if self.target_head is None:
            return _in_the_targets_vocabulary(self.config, self.weights, x)[0]
        return self.target_head @ x[0]


class DSpark:
    def __init__(self, folder, block_size):
        self.config, tensors = read_checkpoint(folder)
        self.weights, self.block_size = Weights(tensors), block_size

    def first_states(self, tokens):
        streams, own = deepseek_v4.states(self.config, self.weights, tokens), self.weights / "mtp.0"
        outputs = [streams[layer + 1].mean(1) for layer in self.config["dspark_target_layer_ids"]]
        return own.norm("main_norm", own("main_proj", torch.cat(outputs, -1)))

    def logits(self, first_states, tokens, drafts):
        config, context = self.config, first_states[: len(tokens) - 1]
        positions = torch.arange(len(context) + self.block_size)
        visible = (positions >= len(context) - config["sliding_window"]).expand(len(positions), -1)

        def attention(config, weights, x, ratio):
            both = torch.cat([context, x])
            return deepseek_v4.attention(config, weights, both, ratio, visible)[len(context) :]

        block = [tokens[-1]] + [config["dspark_noise_token_id"]] * (self.block_size - 1)
        streams = self.weights["embed.weight"][block][:, None].expand(-1, config["hc_mult"], -1)
        for number in range(config["n_mtp_layers"]):
            own = self.weights / f"mtp.{number}"
            streams = deepseek_v4.hyper_connection(config, own, "attn", streams, attention, 0)
            streams = deepseek_v4.hyper_connection(config, own, "ffn", streams, deepseek_v4.experts, None)
        base = self.weights("head", deepseek_v4.collapse(config, own, streams))[len(drafts)]
        previous = own["markov_head.markov_w1.weight"][[*tokens, *drafts][-1]]
        return base + own("markov_head.markov_w2", previous)
