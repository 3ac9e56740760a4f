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
