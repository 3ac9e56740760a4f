from dataclasses import replace
from unittest import mock

import pytest
import torch

from crossfeed.models.kernels.act_quant import QuantizedInput, from_fp8, quantize, to_fp8
from crossfeed.models.kernels.activation import GatedActivation, swiglu_quantized
from crossfeed.models.kernels.bmm import bmm_per_head_quantized
from crossfeed.models.kernels.dequantize import dense
from crossfeed.models.kernels.fp8_gemm import fake_quantize, with_act_quant
from crossfeed.models.kernels.fused_moe import batched_experts, fused_experts
from crossfeed.models.kernels.linear import grouped_linear, linear
from crossfeed.models.kernels.norm import rms_norm_quantized
from crossfeed.models.quantization.quantized import ActQuant, Encoding, Quantized, join_rows
from tests.models.kernels.formats import random_quantized
from tests.models.kernels.test_fused_moe import expert_inputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FP8 = torch.float8_e4m3fn
FLOAT, POW2 = ActQuant(FP8, pow2_scales=False), ActQuant(FP8, pow2_scales=True)
KINDS = {"float": ("fp8", FLOAT), "pow2": ("fp8-e8m0", POW2)}
CLAMPED = GatedActivation(7, 1.702, 1)


def stack(harness, kind, *shape):
    name, quant = KINDS[kind]
    return with_act_quant(random_quantized(harness, name, *shape), quant)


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


def expert_weights(harness, kind, experts, hidden, width):
    return stack(harness, kind, experts, 2 * width, hidden), stack(harness, kind, experts, hidden, width)


def check_experts(harness, kind, tokens, experts, top_k, hidden, width):
    _, topk_ids, topk_weights, _, _ = expert_inputs(harness, tokens, experts, top_k, 1, 1)
    routed = uneven(harness, tokens, hidden), topk_ids, topk_weights
    weights = expert_weights(harness, kind, experts, hidden, width)
    actual = harness.triton(fused_experts)(*routed, *weights, CLAMPED)
    # Activations reach FP8 by way of the model's dtype, which moves some a whole step: up to an eighth of their value.
    expected = fused_experts.__wrapped__(*routed, *weights, CLAMPED).float()
    exact = harness.reference(fused_experts, *routed, *(replace(m, act_quant=None) for m in weights), CLAMPED)
    assert error(actual, expected) < 0.04
    assert (actual - expected).norm() < (actual - exact).norm() / 2


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("float", (130, 300, 140)), ("pow2", (129, 256, 24)), ("float", (3, 272, 200))],
    ids=str,
)
def test_linear(harness, kind, shape):
    check_linear(harness, kind, *shape)


def test_grouped_linear(harness):
    x, weight = uneven(harness, 5, 2 * 256), stack(harness, "pow2", 1, 2 * 256, 256)[0]
    actual = harness.triton(grouped_linear)(x, weight, 2)
    assert error(actual, harness.reference(grouped_linear, x, weight, 2)) < 0.008
    assert error(actual, harness.reference(grouped_linear, x, replace(weight, act_quant=None), 2)) > 0.015


@pytest.mark.parametrize(("kind", "tokens", "experts"), [("float", 70, 2), ("pow2", 9, 5)], ids=str)
def test_experts(harness, kind, tokens, experts):
    check_experts(harness, kind, tokens, experts, top_k=2, hidden=160, width=128)


@pytest.mark.parametrize("tokens", [1, 77, 1000, 4099])
def test_buckets_at_full_size(gpu_harness, tokens):
    kind = "float" if tokens % 2 else "pow2"
    check_linear(gpu_harness, kind, tokens, 7168, 2112)
    check_experts(gpu_harness, kind, tokens, experts=32, top_k=8, hidden=7168, width=2048)


@pytest.mark.parametrize("w8a8", [True, False])
@pytest.mark.parametrize("fp8_dispatch", [True, False])
def test_sparse_rows_from_an_all_to_all_in_chunks(harness, monkeypatch, w8a8, fp8_dispatch):
    """Rows without a local expert hold NaN, and the chunks that bound memory end inside a block of counts."""
    from crossfeed.models.kernels.triton import fused_moe

    monkeypatch.setattr(fused_moe, "_MAX_VALUES_AT_ONCE", 1024 * 2 * 128)
    _, ids, topk_weights, _, _ = expert_inputs(harness, 1100, 3, 2, 1, 1)
    ids[torch.arange(1100) % 97 > 0] = -1
    used = (ids >= 0).any(1)
    hidden = uneven(harness, 1100, 128).masked_fill(~used[:, None], torch.nan)
    if fp8_dispatch:
        hidden = QuantizedInput(*to_fp8.__wrapped__(hidden, FP8), 1100, harness.dtype)
    weights = [
        replace(m, act_quant=FLOAT if w8a8 else None) for m in expert_weights(harness, "float", 3, 128, 128)
    ]
    monkeypatch.setattr(fused_moe, "moe_sum", mock.Mock(wraps=fused_moe.moe_sum))
    actual = harness.triton(fused_experts)(hidden, ids, topk_weights, *weights, CLAMPED, 16)
    expected = fused_experts.__wrapped__(hidden, ids, topk_weights, *weights, CLAMPED, 16)
    assert error(actual[used], expected[used].float()) < 0.04
    assert fused_moe.moe_sum.call_count == 2


@pytest.mark.parametrize("w8a8", [True, False])
@pytest.mark.parametrize("fp8_dispatch", [True, False])
def test_rows_batched_by_expert(harness, w8a8, fp8_dispatch):
    counts, capacity = torch.tensor([3, 0, 20], dtype=torch.int32, device=harness.device), 20
    used = torch.arange(capacity, device=harness.device) < counts[:, None]
    hidden = uneven(harness, 3 * capacity, 256).masked_fill(~used.view(-1, 1), torch.nan)
    if fp8_dispatch:  # DeepEP's scales are column-major within each expert
        values, scales = to_fp8.__wrapped__(hidden, FP8)
        hidden = QuantizedInput(
            values, scales.view(3, capacity, 2).mT.contiguous().mT, len(values), harness.dtype
        )
    else:
        hidden = hidden.view(3, capacity, 256)
    weights = [
        replace(m, act_quant=FLOAT if w8a8 else None) for m in expert_weights(harness, "float", 3, 256, 128)
    ]
    arguments = hidden, counts, *weights, CLAMPED, 8
    actual, expected = harness.triton(batched_experts)(*arguments), batched_experts.__wrapped__(*arguments)
    assert error(actual[used], expected[used].float()) < 0.04


@pytest.mark.gpu
def test_every_hopper_tile_gives_the_same_bits():
    """So a row's result does not depend on its batch."""
    from crossfeed.models.kernels.triton.hopper import fp8_gemm as hopper
    from tests.models.kernels.harness import KernelHarness

    harness = KernelHarness("cuda", torch.bfloat16)
    _, ids, topk_weights, _, _ = expert_inputs(harness, 333, 5, 2, 1, 1)
    x, matrix = uneven(harness, 333, 1024), stack(harness, "float", 1, 4000, 1024)[0]
    weights, results = expert_weights(harness, "float", 5, 1024, 1536), []
    for tile in hopper.TILE_MICROSECONDS:
        with mock.patch.object(hopper, "choose_tile", return_value=tile):
            results.append(torch.cat([linear(x, matrix), fused_experts(x, ids, topk_weights, *weights)], 1))
    assert error(results[0][:, :4000], harness.reference(linear, x, matrix)) < 0.008
    assert [torch.equal(result, results[0]) for result in results] == [True] * len(results)


@pytest.mark.parametrize("quant", [FLOAT, POW2], ids=["float", "pow2"])
def test_quantization_fused_into_the_kernel_before(harness, quant):
    def check(kernel, *arguments):
        expected = harness.reference(kernel, *arguments, quant)
        actual = harness.triton(kernel)(*arguments, quant)
        values, scales = actual.values[: len(actual)], actual.scales[: len(actual)]
        assert actual.dtype == harness.dtype and values.float().abs().amax(1).min() >= 224
        assert (scales.log2() % 1 == 0).all() == quant.pow2_scales
        numbers = (
            from_fp8(x.values[: len(x)], x.scales[: len(x)], torch.float32) for x in (actual, expected)
        )
        assert error(*numbers) < 0.04
        return actual, expected

    check(quantize, uneven(harness, 3, 300))
    check(swiglu_quantized, uneven(harness, 3, 600), CLAMPED)
    for tokens, width in ((3, 128), (19, 256), (3, 40)):
        check(bmm_per_head_quantized, harness.random(tokens, 2, 144), harness.random(2, width, 144))
    for width, update in ((40, None), (300, harness.random(3, 300))):
        actual, expected = check(
            rms_norm_quantized, uneven(harness, 3, width), update, 0.5, harness.random(width), 1e-6
        )
        harness.assert_close(actual.original, expected.original)


def test_cut_blocks_skip_act_quant(harness):
    x, weight = harness.random(129, 128), join_rows([stack(harness, "float", 1, 24, 128)[0]] * 2)
    harness.assert_close(harness.triton(linear)(x, weight), x.float() @ dense(weight, torch.float32).T)
    harness.assert_agree(linear, x, weight)


def test_each_group_of_128_inputs_has_its_own_scale():
    """With an amax of 500, the scale is 500 / 448 or else 2. FP8 has 88, 96 and 104, and 48, 52, 240 and 256."""
    x = torch.zeros(1, 130)
    x[0, :2], x[0, 128:] = torch.tensor([500, -103]), torch.tensor([448, 103]) * 2**-20
    for pow2_scales, first in ((False, [500, -96 * 500 / 448]), (True, [512, -104])):
        numbers = fake_quantize(x, ActQuant(FP8, pow2_scales))[0]
        assert numbers[:2].tolist() == pytest.approx(first)
        assert (numbers[128:] * 2**20).tolist() == pytest.approx([448, 104])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mxfp8_in_square_blocks_keeps_all_but_its_tiniest_values(device):
    generator = torch.Generator().manual_seed(0)
    values = (100 * torch.randn(150, 200, generator=generator)).clamp(-448, 448).to(FP8)
    scales = torch.randint(110, 120, (150, 7), generator=generator, dtype=torch.uint8)
    stored = Quantized(values.to(device), scales.to(device), (1, 32), Encoding.FP8)
    square = with_act_quant(stored, POW2)
    before, after = dense(stored, torch.float32), dense(square, torch.float32)
    amax = before.abs().max()
    assert square.block == (128, 128)
    assert torch.equal(after[before.abs() > amax / 2**13], before[before.abs() > amax / 2**13])
    assert 0 < (after - before).abs().max() < amax / 2**17
