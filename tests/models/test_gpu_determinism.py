"""With `deterministic`, every kernel gives a token the same bits alone, in any batch, chunk or CUDA graph."""

from typing import NamedTuple

import pytest
import torch

from crossfeed.core.model_options import NO_FP8, Fp8Options
from crossfeed.models.kernels.activation import SILU
from crossfeed.models.kernels.batch_invariance import batch_invariant_mode
from crossfeed.models.kernels.fused_moe import batched_experts, fused_experts
from crossfeed.models.platform import CPU, CUDA
from tests.support.published import PUBLISHED, RELATIVE_SHAPES, VARIANTS
from tests.support.random_model import RandomCheckpoint, last_layers
from tests.support.tiny import CONFIGS, RELATIVES
from tests.support.traced import GRAPH_DECODES, TracedModel

PRODUCTS, CACHE = Fp8Options(products=True), Fp8Options(cache=True)
BOTH = Fp8Options(products=True, cache=True)
SHAPES = {
    "granite": ("granite-1b", NO_FP8),
    "granite-fp8-cache": ("granite-1b", CACHE),
    "v2-lite": ("deepseek-v2-lite", NO_FP8),
    "v2-lite-fp8-cache": ("deepseek-v2-lite", CACHE),
    "v3-w8a8": ("deepseek-v3", PRODUCTS),
    "v3-nvfp4": ("deepseek-v3-nvfp4", NO_FP8),
    "v3-int4": ("deepseek-v3-int4", NO_FP8),
    "v32-w8a8": ("deepseek-v3.2", PRODUCTS),
    "v32-w8a8-fp8-cache": ("deepseek-v3.2", BOTH),
    "v4-w4a8-fp8-cache": ("deepseek-v4-flash", BOTH),
    "v4-w4a8": ("deepseek-v4-flash", PRODUCTS),
    "v4-weight-only": ("deepseek-v4-flash", NO_FP8),
    "sarvam-105b": ("sarvam-105b", NO_FP8),
    "sarvam-30b": ("sarvam-30b", NO_FP8),
    "sarvam-105b-w8a8": ("sarvam-105b-fp8", PRODUCTS),
    "sarvam-30b-w8a8": ("sarvam-30b-fp8", PRODUCTS),
    "m3": ("minimax-m3", NO_FP8),
    "m3-mxfp8": ("minimax-m3-mxfp8", PRODUCTS),
}


class Step(NamedTuple):
    """Some of the text's next tokens, after `others` of another sequence."""

    tokens: int
    as_decodes: bool = False
    others: int = 0
    bucket: int | None = None


ALONE = Step(1, as_decodes=True)
# Each text is 4,200 tokens long, past every top-k and past a round of splits. Steps cross 512, 2,048 and 4,096.
SCHEDULES = {
    # These take only large tiles, so they tell attention's faults from those of the GEMMs.
    "large": [
        Step(3, others=500),
        Step(101, others=400),
        Step(1900, others=141),
        Step(97, True, 400),
        Step(2099),
    ],
    "decodes": [
        *[ALONE] * 3,
        Step(508, others=3),
        *[ALONE] * 2,
        Step(7, True, 9),
        Step(1480, others=600),
        Step(100, True, 28),
        Step(1995, others=60),
        *[ALONE] * 2,
        Step(103, True),
    ],
    "graphs": [
        Step(1, True, bucket=1),
        Step(9, bucket=GRAPH_DECODES),
        Step(101, others=21, bucket=128),
        Step(2400, others=33, bucket=2560),
        Step(1, True, bucket=1),
        Step(4, True, 7, bucket=GRAPH_DECODES),
        Step(1600, others=2, bucket=2560),
        Step(84, bucket=128),
    ],
}
SHORT = {"mixed": [ALONE, Step(5, others=3), Step(2, True, 1), Step(12, others=19, bucket=48)]}


def scheduled(schedules, text, other):
    """Yields each step's name, the text's positions in it, and the arguments of `TracedModel.step`."""
    for number, (name, steps) in enumerate(schedules.items(), 1):
        own = others = range(0)
        for step in steps:
            own, others = (
                range(own.stop, own.stop + step.tokens),
                range(others.stop, others.stop + step.others),
            )
            pieces = [(other, others, 2 * number + 1)] * bool(others) + [(text, own, 2 * number)]
            yield (
                f"{name}, {step}",
                own,
                (pieces, [], step.bucket) if step.as_decodes else ([], pieces, step.bucket),
            )


def differences(
    config, fp8, platform, monkeypatch, schedules=SCHEDULES, deterministic=True, dtype="bfloat16"
):
    """For each step that differs from one prefill of the whole text, the first operation at which it does."""
    model = RandomCheckpoint(config, fp8, deterministic).draw(dtype, platform.device)
    [length] = {sum(step.tokens for step in steps) for steps in schedules.values()}
    traced = TracedModel(model, platform, 1 + 2 * len(schedules), 2 * length, monkeypatch)
    text, other = torch.randint(model.vocab_size, (2, 2 * length)).tolist()
    whole, steps = ([], [(text, range(length), 1)], None), list(scheduled(schedules, text, other))
    if platform is CUDA:
        traced.prepare([whole, *(arguments for _, _, arguments in steps)])
    expected, found = traced.step(*whole), []
    assert expected[:, -1].all(), "the logits are not finite"
    for name, positions, arguments in steps:
        differs = traced.step(*arguments)[-len(positions) :] != expected[positions.start : positions.stop]
        if differs.any():
            first = int(differs.any(0).nonzero()[0])
            rows = differs[:, first].nonzero()[:, 0].tolist()
            found.append(
                f"{name}: {traced.operations[first]}, at {len(rows)} positions from {positions[rows[0]]}"
            )
    return found


def few_layers(name):
    """The published widths, but fewer experts and tokens, so that several such tests fit one GPU."""

    def shrink(config):
        limits = {"n_routed_experts": 32, "num_experts": 32, "num_local_experts": 16, "eos_token_id": 1}
        limits["vocab_size"] = 2**12 + config.get("vocab_size", 0) % 16
        smaller = {key: min(config[key], limit) for key, limit in limits.items() if key in config}
        return (
            config
            | smaller
            | ({"text_config": shrink(config["text_config"])} if "text_config" in config else {})
        )

    return last_layers(shrink((PUBLISHED | VARIANTS | RELATIVE_SHAPES)[name]), 2)


@pytest.fixture(autouse=True)
def _free_the_gpu():
    yield
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_a_published_shape(shape, monkeypatch):
    name, fp8 = SHAPES[shape]
    found = differences(few_layers(name), fp8, CUDA, monkeypatch)
    assert not found, "\n".join(found)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["v2-lite", "v3-w8a8", "v3-nvfp4", "v3-int4", "v4-w4a8", "v4-weight-only"])
@torch.inference_mode()
def test_an_expert_gives_the_same_bits_in_deepeps_low_latency_layout(shape):
    name, fp8 = SHAPES[shape]
    config = last_layers(few_layers(name), 1)
    weights = RandomCheckpoint(config, fp8, True).draw("bfloat16", CUDA.device).expert_layers[0].weights
    experts, capacity = config["n_routed_experts"], 256
    hidden = torch.randn(experts, capacity, config["hidden_size"], device=CUDA.device).bfloat16()
    ids = torch.arange(experts, dtype=torch.int32, device=CUDA.device).repeat_interleave(capacity)[:, None]
    with batch_invariant_mode():
        rows = fused_experts(hidden.flatten(0, 1), ids, torch.ones_like(ids).float(), *weights).view_as(
            hidden
        )
        for count in (1, 37, capacity):
            counts = ids.new_full((experts,), count)
            batched = batched_experts(hidden, counts, *weights, SILU, experts * count)
            assert torch.equal(batched[:, :count], rows[:, :count]), count


@pytest.mark.gpu
def test_without_the_setting_the_check_fails(monkeypatch):
    schedules = {"decodes": SCHEDULES["decodes"]}
    assert differences(few_layers("granite-1b"), NO_FP8, CUDA, monkeypatch, schedules, deterministic=False)


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("family", CONFIGS | RELATIVES)
def test_a_tiny_model(family, dtype, monkeypatch):
    found = differences((CONFIGS | RELATIVES)[family], NO_FP8, CUDA, monkeypatch, dtype=dtype)
    assert not found, "\n".join(found)


def test_the_check_names_the_operation_that_follows_the_batch(monkeypatch):
    """On the CPU, with an activation that is made to."""
    with monkeypatch.context() as patch:
        assert not differences(CONFIGS["llama"], NO_FP8, CPU, patch, SHORT)

    def swiglu(gate_up, activation):
        return gate_up.chunk(2, dim=1)[0] * len(gate_up)

    swiglu.__wrapped__, swiglu.__module__ = None, "crossfeed.models.kernels.activation"
    monkeypatch.setattr("crossfeed.models.layers.mlp.swiglu", swiglu)
    found = differences(CONFIGS["llama"], NO_FP8, CPU, monkeypatch, SHORT)
    assert len(found) == len(SHORT["mixed"]) and all("swiglu in GatedMLP" in line for line in found)
