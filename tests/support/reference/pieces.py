"""What the references share. Every activation has the tokens of one sequence as its first axis."""

import math

import torch


class Weights:
    """`weights / "mlp"` is a scope, `weights["name"]` a tensor, and `weights("name", x)` applies a matrix."""

    def __init__(self, tensors, prefix=""):
        self._tensors, self._prefix = tensors, prefix

    def __truediv__(self, scope):
        return Weights(self._tensors, f"{self._prefix}{scope}.")

    def __getitem__(self, name):
        return self._tensors[self._prefix + name]

    def __call__(self, name, x):
        return x @ self[f"{name}.weight"].T

    def norm(self, name, x):
        return rms(x) * self[f"{name}.weight"]


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def split_heads(x, size):
    return x.unflatten(-1, (-1, size))


def rope_angles(positions, width, theta, yarn=None):
    """[positions, 1, width / 2]"""
    pair = torch.arange(width // 2)
    frequency = theta ** (-2 * pair / width)
    if yarn:

        def pair_that_turns(times):
            wavelength = yarn["original_max_position_embeddings"] / times
            return width * math.log(wavelength / (2 * math.pi)) / (2 * math.log(theta))

        low = max(math.floor(pair_that_turns(yarn["beta_fast"])), 0)
        high = min(math.ceil(pair_that_turns(yarn["beta_slow"])), width - 1)
        ramp = ((pair - low) / (high - low)).clamp(0, 1)
        frequency = frequency * (1 - ramp + ramp / yarn["factor"])
    return positions[:, None, None] * frequency


def rotate(x, angles, adjacent, start=0):
    """Turns pairs of channels of x [tokens, heads, size], from `start` on. A negative `start` is from the end."""
    pairs = angles.shape[-1]
    first = start + torch.arange(pairs) * (2 if adjacent else 1)
    second = first + (1 if adjacent else pairs)
    turned = x.clone()
    turned[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    turned[..., second] = x[..., first] * angles.sin() + x[..., second] * angles.cos()
    return turned


def causal(tokens):
    return torch.ones(tokens, tokens, dtype=torch.bool).tril()


def attend(q, k, v, scale, visible, sinks=None):
    """`visible` is [queries, keys] or [heads, queries, keys]. Consecutive heads share a head of k and v."""
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = (torch.einsum("thd,shd->hts", q, k) * scale).masked_fill(~visible, -math.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks[:, None, None])
    return torch.einsum("hts,shd->thd", (scores - lse).exp(), v)


def best(scores, count, allowed=None):
    """True for the `count` highest of each row's allowed scores."""
    allowed = torch.ones_like(scores, dtype=torch.bool) if allowed is None else allowed
    chosen = scores.masked_fill(~allowed, -math.inf).topk(min(count, scores.shape[-1])).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True) & allowed


def index_scores(queries, keys, head_weights):
    """DeepSeek's indexer: [queries, keys]"""
    return torch.einsum("th,ths->ts", head_weights, (queries @ keys[:, 0].T).relu())


def mlp(weights, x, activation, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = names
    return weights(down, activation(weights(gate, x), weights(up, x)))


def mix_experts(config, scores, chosen, expert):
    """`scores` and `chosen` are [tokens, experts]. `expert(e)` is that expert's output for every token."""
    weights = scores * chosen
    if config.get("norm_topk_prob", True):
        weights = weights / weights.sum(-1, keepdim=True)
    weights = weights * config["routed_scaling_factor"]
    return sum(weights[:, [e]] * expert(e) for e in range(weights.shape[1]))
