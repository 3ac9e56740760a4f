"""DeepSeek V4."""

import torch
import torch.nn.functional as F

from tests.support.reference.pieces import (
    attend,
    best,
    causal,
    index_scores,
    mix_experts,
    mlp,
    rms,
    rope_angles,
    rotate,
    split_heads,
)


def logits(config, weights, tokens):
    return weights("head", collapse(config, weights, states(config, weights, tokens)[-1]))


def states(config, weights, tokens):
    """The streams that enter each layer, and those that leave the last."""
    found = [weights["embed.weight"][tokens, None].expand(-1, config["hc_mult"], -1)]
    for index in range(config["num_hidden_layers"]):
        layer, ratio = weights / f"layers.{index}", config["compress_ratios"][index]
        hashed = tokens if index < config["num_hash_layers"] else None
        found.append(decoder_layer(config, layer, found[-1], ratio, hashed))
    return found


def decoder_layer(config, layer, streams, ratio, hashed):
    streams = hyper_connection(config, layer, "attn", streams, attention, ratio)
    return hyper_connection(config, layer, "ffn", streams, experts, hashed)


def collapse(config, weights, streams):
    mixes = rms(streams.flatten(1)) @ weights["hc_head_fn"].T
    gates = torch.sigmoid(weights["hc_head_scale"] * mixes + weights["hc_head_base"]) + config["hc_eps"]
    return weights.norm("norm", torch.einsum("ti,tid->td", gates, streams))


def hyper_connection(config, layer, name, streams, sublayer, argument):
    n, eps = config["hc_mult"], config["hc_eps"]
    scale = layer[f"hc_{name}_scale"].repeat_interleave(torch.tensor([n, n, n * n]))
    mixes = scale * (rms(streams.flatten(1)) @ layer[f"hc_{name}_fn"].T) + layer[f"hc_{name}_base"]
    pre, post, carry = mixes.split([n, n, n * n], -1)

    carry = carry.unflatten(-1, (n, n)).softmax(-1) + eps
    carry = carry / (carry.sum(-2, keepdim=True) + eps)
    for _ in range(config["hc_sinkhorn_iters"] - 1):
        carry = carry / (carry.sum(-1, keepdim=True) + eps)
        carry = carry / (carry.sum(-2, keepdim=True) + eps)

    x = layer.norm(f"{name}_norm", torch.einsum("ti,tid->td", pre.sigmoid() + eps, streams))
    y = sublayer(config, layer / name, x, argument)
    return torch.einsum("tj,td->tjd", 2 * post.sigmoid(), y) + torch.einsum("tij,tid->tjd", carry, streams)


def attention(config, weights, x, ratio, visible=None):
    size, rotary, positions = config["head_dim"], config["qk_rope_head_dim"], torch.arange(len(x))
    rope = (config["compress_rope_theta"], config["rope_scaling"]) if ratio else (config["rope_theta"],)

    def turn(heads, at):
        return rotate(heads, rope_angles(at, rotary, *rope), adjacent=True, start=-rotary)

    query_latent = weights.norm("q_norm", weights("wq_a", x))
    q = turn(rms(split_heads(weights("wq_b", query_latent), size)), positions)
    kv = turn(weights.norm("kv_norm", weights("wkv", x))[:, None], positions)
    if visible is None:
        visible = causal(len(x)).triu(1 - config["sliding_window"])

    if ratio and len(x) >= ratio:
        starts = torch.arange(len(x) // ratio) * ratio
        entries = turn(compress(weights / "compressor", x, ratio), starts)
        finished = starts + ratio - 1 <= positions[:, None]
        if ratio == 4:
            indexer = weights / "indexer"
            queries = turn(split_heads(indexer("wq_b", query_latent), config["index_head_dim"]), positions)
            keys = turn(compress(indexer / "compressor", x, ratio), starts)
            scores = index_scores(queries, keys, indexer("weights_proj", x))
            finished = best(scores, config["index_topk"], finished)
        kv, visible = torch.cat([kv, entries]), torch.cat([visible, finished], -1)

    heads = turn(attend(q, kv, kv, size**-0.5, visible, weights["attn_sink"]), -positions)
    groups = heads.reshape(len(x), config["o_groups"], -1)
    per_group = weights["wo_a.weight"].unflatten(0, (config["o_groups"], -1))
    return weights("wo_b", torch.einsum("tgd,grd->tgr", groups, per_group).flatten(1))


def compress(weights, x, ratio):
    """[finished groups, 1, size]"""
    values = weights("wkv", x)
    gates = weights("wgate", x) + weights["ape"][torch.arange(len(x)) % ratio]

    def rows_of(tensor, start):
        if ratio != 4:
            return tensor[start : start + ratio]
        for_next_group, for_own_group = tensor.chunk(2, -1)
        return torch.cat(
            [for_next_group[max(start - ratio, 0) : start], for_own_group[start : start + ratio]]
        )

    starts = range(0, len(x) - ratio + 1, ratio)
    pooled = [(rows_of(gates, start).softmax(0) * rows_of(values, start)).sum(0) for start in starts]
    return weights.norm("norm", torch.stack(pooled))[:, None]


def experts(config, weights, x, hashed_tokens):
    def expert(name):
        return mlp(weights / name, x, clamped_swiglu, names=("w1", "w3", "w2"))

    def clamped_swiglu(gate, up):
        limit = config["swiglu_limit"]
        return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    scores = F.softplus(weights("gate", x)).sqrt()
    if hashed_tokens is None:
        chosen = best(scores + weights["gate.bias"], config["num_experts_per_tok"])
    else:
        chosen = torch.zeros_like(scores).scatter(-1, weights["gate.tid2eid"][hashed_tokens], 1)
    routed = mix_experts(config, scores, chosen, lambda e: expert(f"experts.{e}"))
    return routed + expert("shared_experts") if config["n_shared_experts"] else routed
