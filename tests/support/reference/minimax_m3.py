"""MiniMax M3's language model."""

import math

import torch

from tests.support.reference.pieces import (
    attend,
    best,
    causal,
    mix_experts,
    mlp,
    rms,
    rope_angles,
    rotate,
    split_heads,
)


def logits(config, weights, tokens):
    x, weights = states(config, weights, tokens)[-1], weights / "language_model"
    return weights("lm_head", norm(config, weights, "model.norm", x))


def states(config, weights, tokens):
    """Each layer's input, and the last one's output."""
    weights = weights / "language_model.model"
    found = [weights["embed_tokens.weight"][tokens]]
    for index in range(config["num_hidden_layers"]):
        found.append(decoder_layer(config, weights / f"layers.{index}", found[-1], index))
    return found


def decoder_layer(config, layer, x, index):
    def activation(gate, up):
        if config["hidden_act"] == "silu":
            return gate * torch.sigmoid(gate) * up
        limit = config["swiglu_limit"]
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * torch.sigmoid(config["swiglu_alpha"] * gate) * (up + 1)

    x = x + attention(config, layer / "self_attn", norm(config, layer, "input_layernorm", x), index)
    normed = norm(config, layer, "post_attention_layernorm", x)
    if config["moe_layer_freq"][index]:
        return x + experts(config, layer / "block_sparse_moe", normed, activation)
    return x + mlp(layer / "mlp", normed, activation)


def norm(config, weights, name, x):
    return rms(x) * (weights[f"{name}.weight"] + (1 if config["use_gemma_norm"] else 0))


def attention(config, weights, x, index):
    size, sparse = config["head_dim"], config["sparse_attention_config"]
    angles = rope_angles(torch.arange(len(x)), config["rotary_dim"], config["rope_theta"])

    def normed_heads(name, size):
        projected = weights(f"{name}_proj", x)
        if config["qk_norm_type"] == "per_layer":
            heads = split_heads(weights.norm(f"{name}_norm", projected), size)
        else:  # the weight is [size] for `per_head`, and [heads, size] for `multi_head`
            heads = norm(config, weights, f"{name}_norm", split_heads(projected, size))
        return rotate(heads, angles, adjacent=False)

    q, k, v = normed_heads("q", size), normed_heads("k", size), split_heads(weights("v_proj", x), size)
    visible, from_index = causal(len(x)), 0
    if sparse["sparse_attention_freq"][index]:
        index_size = sparse["sparse_index_dim"]
        index_q, index_k = normed_heads("index_q", index_size), normed_heads("index_k", index_size)
        if "sparse_disable_index_value" not in sparse or not sparse["sparse_disable_index_value"][index]:
            index_v = weights("index_v_proj", x)[:, None]
            attended = attend(index_q, index_k, index_v, index_size**-0.5, visible)
            from_index = weights("index_o_proj", attended.flatten(1))
        by_kv_head = selected_keys(sparse, index_q, index_k).unflatten(0, (k.shape[1], -1)).any(1)
        visible = visible & by_kv_head.repeat_interleave(q.shape[1] // k.shape[1], 0)
    return weights("o_proj", attend(q, k, v, size**-0.5, visible).flatten(1)) + from_index


def selected_keys(sparse, queries, keys):
    """[index heads, queries, keys]: whether the key lies in a block that the head keeps for the query."""
    tokens, block_size = len(queries), sparse["sparse_block_size"]
    scores = torch.einsum("thd,sd->hts", queries, keys[:, 0]) * sparse["sparse_index_dim"] ** -0.5
    scores = scores.masked_fill(~causal(tokens), -math.inf)
    pool = {"max": torch.amax, "lse": torch.logsumexp}[sparse["sparse_score_type"]]
    block_scores = torch.stack([pool(block, -1) for block in scores.split(block_size, -1)], -1)

    block_of = torch.arange(tokens) // block_size
    block = torch.arange(block_scores.shape[-1])
    age = block_of[:, None] - block
    forced = (block < sparse["sparse_init_block"]) | (age < sparse["sparse_local_block"])
    kept = best(block_scores.masked_fill(forced, math.inf), sparse["sparse_topk_blocks"], allowed=age >= 0)
    return kept[..., block_of]


def experts(config, weights, x, activation):
    def expert(e):
        return mlp(weights / f"experts.{e}", x, activation, names=("w1", "w3", "w2"))

    scores = weights("gate", x).sigmoid()
    bias = weights["e_score_correction_bias"] if config["use_routing_bias"] else 0
    chosen = best(scores + bias, config["num_experts_per_tok"])
    return mix_experts(config, scores, chosen, expert) + mlp(weights / "shared_experts", x, activation)
