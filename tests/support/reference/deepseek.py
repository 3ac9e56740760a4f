"""DeepSeek V2, V3 and V3.2, with the latent expanded into keys and values."""

import math

import torch
import torch.nn.functional as F

from tests.support.reference.pieces import (
    attend,
    best,
    causal,
    index_scores,
    mix_experts,
    mlp,
    rope_angles,
    rotate,
    split_heads,
)


def logits(config, weights, tokens):
    return weights("lm_head", weights.norm("model.norm", states(config, weights, tokens)[-1]))


def states(config, weights, tokens):
    """Each layer's input, and the last one's output."""
    found = [weights["model.embed_tokens.weight"][tokens]]
    for index in range(config["num_hidden_layers"]):
        sparse = index >= config["first_k_dense_replace"] and index % config["moe_layer_freq"] == 0
        found.append(decoder_layer(config, weights / f"model.layers.{index}", found[-1], sparse))
    return found


def decoder_layer(config, layer, x, sparse):
    x = x + attention(config, layer / "self_attn", layer.norm("input_layernorm", x))
    normed = layer.norm("post_attention_layernorm", x)
    return x + (experts(config, layer / "mlp", normed) if sparse else mlp(layer / "mlp", normed, swiglu))


def attention(config, weights, x):
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    positions, yarn = torch.arange(len(x)), config["rope_scaling"]
    angles = rope_angles(positions, rotary, config["rope_theta"], yarn)
    adjacent = config.get("rope_interleave", True)

    if config["q_lora_rank"]:
        query_latent = weights.norm("q_a_layernorm", weights("q_a_proj", x))
        q = weights("q_b_proj", query_latent)
    else:
        q = weights("q_proj", x)
    q = rotate(split_heads(q, plain + rotary), angles, adjacent, start=plain)
    if growth := config.get("llama_4_scaling"):
        periods = positions // growth["original_max_position_embeddings"]
        q = q * (1 + growth["beta"] * torch.log(1 + periods))[:, None, None]

    latent, shared_key = weights("kv_a_proj_with_mqa", x).split([config["kv_lora_rank"], rotary], -1)
    expanded = weights("kv_b_proj", weights.norm("kv_a_layernorm", latent))
    k, v = split_heads(expanded, plain + value).split([plain, value], -1)
    k = torch.cat([k, rotate(shared_key[:, None], angles, adjacent).expand(-1, k.shape[1], -1)], -1)

    visible = causal(len(x))
    if "index_topk" in config:
        scores = indexer(config, weights / "indexer", x, query_latent, angles)
        visible = best(scores, config["index_topk"], visible)
    magnitude = 1 + 0.1 * yarn["mscale_all_dim"] * math.log(yarn["factor"])
    return weights("o_proj", attend(q, k, v, magnitude**2 / math.sqrt(plain + rotary), visible).flatten(1))


def indexer(config, weights, x, query_latent, angles):
    size, adjacent = config["index_head_dim"], config.get("indexer_rope_interleave", False)
    queries = split_heads(weights("wq_b", query_latent), size)
    keys = F.layer_norm(weights("wk", x), [size], weights["k_norm.weight"], weights["k_norm.bias"], 1e-6)
    queries, keys = rotate(queries, angles, adjacent), rotate(keys[:, None], angles, adjacent)
    return index_scores(queries, keys, weights("weights_proj", x))


def experts(config, weights, x):
    gate, method = weights("gate", x), config["topk_method"]
    scores = gate.softmax(-1) if config["scoring_func"] == "softmax" else gate.sigmoid()
    ranking = scores + weights["gate.e_score_correction_bias"] if method == "noaux_tc" else scores
    allowed = None
    if method != "greedy":
        groups = ranking.unflatten(-1, (config["n_group"], -1)).sort(descending=True).values
        group_scores = groups[..., : 2 if method == "noaux_tc" else 1].sum(-1)
        allowed = best(group_scores, config["topk_group"]).repeat_interleave(groups.shape[-1], -1)
    chosen = best(ranking, config["num_experts_per_tok"], allowed)
    routed = mix_experts(config, scores, chosen, lambda e: mlp(weights / f"experts.{e}", x, swiglu))
    return routed + mlp(weights / "shared_experts", x, swiglu)


def swiglu(gate, up):
    return F.silu(gate) * up
