from dataclasses import replace
from unittest import mock

import pytest
import torch

from crossfeed.models.kernels.activation import GatedActivation, swiglu
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.fp8_gemm import fake_quantize, with_fp8_inputs
from crossfeed.models.kernels.fused_moe import fused_experts
from crossfeed.models.kernels.linear import linear
from crossfeed.models.quantization.quantized import Quantized, join_rows
from tests.models.kernels.formats import random_quantized
from tests.models.kernels.test_fused_moe import expert_inputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FP8 = torch.float8_e4m3fn
KINDS = [("fp8", "float"), ("fp8-e8m0", "power of two")]


def stack(harness, kind, *shape):
    return replace(random_quantized(harness, kind[0], *shape), input_scales=kind[1])


def error(actual, expected):
    """The relative error of the worst row."""
    return ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)).max()


def uneven(harness, tokens, width):
    """Each group of channels has a size of its own, so that a wrong scale shows."""
    sizes = 4 ** -torch.rand(tokens, -(-width // 128), device=harness.device)
    return (harness.random(tokens, width) * sizes.repeat_interleave(128, 1)[:, :width]).to(harness.dtype)


def check_linear(harness, kind, tokens, inputs, outputs):
    x, weight = uneven(harness, tokens, inputs), stack(harness, kind, 1, outputs, inputs)[0]
    actual = harness.triton(linear)(x, weight)
    # A GPU's FP8 tensor cores keep about 14 bits of a sum, and its division may round a value the other way.
    assert actual.dtype == harness.dtype and error(actual, harness.reference(linear, x, weight)) < 0.008
    assert 0.015 < error(actual, x.float() @ dense(weight, torch.float32).T) < 0.06


def check_experts(harness, kind, tokens, experts, top_k, hidden, width):
    _, topk_ids, topk_weights, _, _ = expert_inputs(harness, tokens, experts, top_k, 1, 1)
    w13, w2 = stack(harness, kind, experts, 2 * width, hidden), stack(harness, kind, experts, hidden, width)
    arguments = (
        uneven(harness, tokens, hidden),
        topk_ids,
        topk_weights,
        w13,
        w2,
        GatedActivation(7, 1.702, 1),
    )
    # Activations reach FP8 by way of the model's dtype, which moves some a whole step: up to an eighth of their value.
    with mock.patch(
        "crossfeed.models.kernels.fused_moe.swiglu", lambda *both: swiglu(*both).to(harness.dtype).float()
    ):
        actual, expected = (
            harness.triton(fused_experts)(*arguments),
            harness.reference(fused_experts, *arguments),
        )
    exact = harness.reference(
        fused_experts, *arguments[:3], *(replace(m, input_scales=None) for m in (w13, w2)), arguments[5]
    )
    assert error(actual, expected) < 0.04
    assert (actual - expected).norm() < (actual - exact).norm() / 2


@pytest.mark.parametrize(
    ("kind", "shape"), [(KINDS[0], (130, 300, 140)), (KINDS[1], (129, 256, 24))], ids=str
)
def test_linear(harness, kind, shape):
    check_linear(harness, kind, *shape)


@pytest.mark.parametrize(("kind", "experts"), [(KINDS[0], 2), (KINDS[1], 8)], ids=str)
def test_experts(harness, kind, experts):
    check_experts(harness, kind, 129, experts, top_k=2, hidden=160, width=128)


@pytest.mark.parametrize("tokens", [129, 1000, 4099])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_bucket_at_full_size(gpu_harness, kind, tokens):
    check_linear(gpu_harness, kind, tokens, 7168, 2112)
    check_experts(gpu_harness, kind, tokens, experts=32, top_k=8, hidden=7168, width=2048)


def test_few_tokens_and_cut_blocks_skip_act_quant(harness):
    whole = stack(harness, KINDS[0], 1, 24, 128)[0]
    for tokens, weight in ((128, whole), (129, join_rows([whole, whole]))):
        x = harness.random(tokens, 128)
        harness.assert_close(harness.triton(linear)(x, weight), x.float() @ dense(weight, torch.float32).T)
        harness.assert_agree(linear, x, weight)


def test_each_group_of_128_inputs_has_its_own_scale():
    """With an amax of 500, the scale is 500 / 448 or else 2. FP8 has 88, 96 and 104, and 48, 52, 240 and 256."""
    x = torch.zeros(1, 130)
    x[0, :2], x[0, 128:] = torch.tensor([500, -103]), torch.tensor([448, 103]) * 2**-20
    weight = Quantized(torch.zeros(1, 130).to(FP8), torch.ones(1, 2), (128, 128))
    for pow2_scales, first in ((False, [500, -96 * 500 / 448]), (True, [512, -104])):
        numbers = fake_quantize(x, with_fp8_inputs(weight, pow2_scales))[0]
        assert numbers[:2].tolist() == pytest.approx(first)
        assert (numbers[128:] * 2**20).tolist() == pytest.approx([448, 104])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mxfp8_in_square_blocks_keeps_all_but_its_tiniest_values(device):
    generator = torch.Generator().manual_seed(0)
    values = (100 * torch.randn(150, 200, generator=generator)).clamp(-448, 448).to(FP8)
    scales = torch.randint(110, 120, (150, 7), generator=generator, dtype=torch.uint8)
    stored = Quantized(values.to(device), scales.to(device), (1, 32))
    square = with_fp8_inputs(stored, pow2_scales=True)
    before, after = dense(stored, torch.float32), dense(square, torch.float32)
    amax = before.abs().max()
    assert square.block == (128, 128)
    assert torch.equal(after[before.abs() > amax / 2**13], before[before.abs() > amax / 2**13])
    assert 0 < (after - before).abs().max() < amax / 2**17
