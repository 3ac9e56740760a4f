import math

import pytest
import torch

from crossfeed.models.kernels.bmm import bmm_per_head
from crossfeed.models.kernels.dequantize import dequantize
from crossfeed.models.kernels.linear import grouped_linear, linear
from crossfeed.models.layers.linear import Linear
from tests.models.kernels.formats import FORMATS, random_quantized


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(1, 1024, 48), (1, 88, 7), (1, 4200, 3), (2, 1024, 48), (16, 80, 389), (17, 64, 32)],
)
def test_linear(harness, tokens, inputs, outputs):
    harness.assert_agree(
        linear, harness.random(tokens, inputs), harness.random(outputs, inputs, scale=inputs**-0.5)
    )


@pytest.mark.parametrize(("tokens", "passed"), [(1, 0), (5, 12), (17, 0), (17, 12)])
@pytest.mark.parametrize("transposed", [False, True])
def test_bmm_per_head_of_views(harness, tokens, passed, transposed):
    weights = harness.random(3, 90, 72, scale=0.1)[:, :80]
    weights = weights.transpose(1, 2) if transposed else weights
    harness.assert_agree(bmm_per_head, harness.random(tokens, 4, weights.shape[2] + passed)[:, 1:], weights)


@pytest.mark.parametrize("name", FORMATS)
def test_dequantize_gives_the_same_bits(harness, name):
    weight = random_quantized(harness, name, 1, 150, 200)[0]
    fields = weight, harness.dtype
    assert torch.equal(harness.triton(dequantize)(*fields), dequantize.__wrapped__(*fields))


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 512, 24), (17, 200, 70), (129, 64, 32)])
@pytest.mark.parametrize("name", FORMATS)
def test_linear_with_a_quantized_matrix(harness, name, tokens, inputs, outputs):
    weight = random_quantized(harness, name, 1, outputs, inputs)[0]
    harness.assert_agree(linear, harness.random(tokens, inputs), weight)


@pytest.mark.parametrize(("tokens", "outputs"), [(1, 256), (17, 128), (3, 24), (129, 128)])
@pytest.mark.parametrize("name", ["fp8-joined", None])
def test_grouped_linear(harness, name, tokens, outputs):
    shape = 3 * outputs, 256
    weight = random_quantized(harness, name, 1, *shape)[0] if name else harness.random(*shape, scale=1 / 16)
    harness.assert_agree(grouped_linear, harness.random(tokens, 3 * 256), weight, 3)


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(50, 7168, 2112), (128, 7168, 2112), (50, 1024, 32768)]
)
@pytest.mark.parametrize("name", ["fp8-joined", "nvfp4", "int4", "int4-zero-points", "int8-per-channel"])
def test_a_quantized_matrix_at_full_size(gpu_harness, name, tokens, inputs, outputs):
    weight = random_quantized(gpu_harness, name, 1, outputs, inputs)[0]
    gpu_harness.assert_agree(linear, gpu_harness.random(tokens, inputs), weight)


@pytest.mark.parametrize("tokens", [1, 50, 128])
def test_grouped_linear_at_full_size(gpu_harness, tokens):
    weight = random_quantized(gpu_harness, "fp8-joined", 1, 8192, 4096)[0]
    gpu_harness.assert_agree(grouped_linear, gpu_harness.random(tokens, 8 * 4096), weight, 8)


def test_gemv_at_full_size(gpu_harness):
    gpu_harness.assert_agree(linear, gpu_harness.random(1, 2816), gpu_harness.random(2050, 2816, scale=0.02))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("tokens", [0, 1, 31, 101])
def test_packing_and_padding_do_not_show_in_the_output(device, dtype, tolerance, tokens):
    x, weight = torch.randn(tokens, 80).to(device, dtype), (torch.randn(389, 80) / 9).to(device, dtype)
    output = Linear(weight)(x)
    torch.testing.assert_close(
        output.double(), x.double() @ weight.double().T, atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("size", [1e-12, 0.02, 1e9])
@pytest.mark.parametrize("published", [torch.bfloat16, torch.float16, torch.float32])
def test_float32_loses_no_bit_of_a_weight(published, size):
    weight = (torch.randn(70, 64) * torch.logspace(-4, 0, 64)).to(published).float() * 2 ** round(
        math.log2(size)
    )
    assert torch.equal(Linear(weight)(torch.eye(64)), weight.T)
