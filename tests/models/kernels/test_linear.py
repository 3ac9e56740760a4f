import math

import pytest
import torch

from crossfeed.models.kernels.linear import linear
from crossfeed.models.layers.linear import Linear


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 1024, 48), (16, 80, 389), (17, 64, 32)])
def test_linear(twins, tokens, inputs, outputs):
    twins.assert_agree(
        linear, twins.random(tokens, inputs), twins.random(outputs, inputs, scale=inputs**-0.5)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("tokens", [0, 1, 31, 101])
def test_packing_and_padding_do_not_show_in_the_product(device, dtype, tolerance, tokens):
    x, weight = torch.randn(tokens, 80).to(device, dtype), (torch.randn(389, 80) / 9).to(device, dtype)
    product = Linear(weight)(x)
    torch.testing.assert_close(
        product.double(), x.double() @ weight.double().T, atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("size", [1e-12, 0.02, 1e9])
@pytest.mark.parametrize("published", [torch.bfloat16, torch.float16, torch.float32])
def test_float32_loses_no_bit_of_a_weight(published, size):
    weight = (torch.randn(70, 48) * torch.logspace(-4, 0, 48)).to(published).float() * 2 ** round(
        math.log2(size)
    )
    assert torch.equal(Linear(weight)(torch.eye(48)), weight.T)
