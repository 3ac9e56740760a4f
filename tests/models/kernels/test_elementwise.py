import pytest
import torch

from crossfeed.models.kernels.activation import SILU, GatedActivation, swiglu
from crossfeed.models.kernels.multi_stream import add_on_side_stream
from crossfeed.models.kernels.norm import fused_add_rms_norm, rms_norm

SHAPES = [(1, 80), (5, 1024), (3, 2501)]


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_rms_norm(twins, tokens, width):
    twins.assert_agree(rms_norm, twins.random(tokens, width, scale=0.1), twins.random(width), 1e-2)


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_add_rms_norm_also_updates_the_residual(twins, tokens, width):
    residual, update = twins.random(tokens, width), twins.random(tokens, width)
    added = residual.float() + 0.22 * update.float()
    twins.assert_agree(fused_add_rms_norm, residual, update, 0.22, twins.random(width), 1e-6)
    twins.assert_close(residual, added)


@pytest.mark.parametrize("has_gain", [False, True])
def test_rms_norm_of_some_heads_channels(twins, has_gain):
    gain = torch.randn(24, device=twins.device) if has_gain else None
    twins.assert_agree(rms_norm, twins.random(3, 5, 40)[:, 1:4, 8:32], gain, 1e-2)


@pytest.mark.parametrize(
    "gating", [SILU, GatedActivation(limit=1.25), GatedActivation(2.0, 1.702, 1.0)], ids=str
)
@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_swiglu(twins, tokens, width, gating):
    twins.assert_agree(swiglu, twins.random(tokens, 2 * width, scale=3), gating)


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_branches_are_added(gpu_twins, tokens, width):
    x = gpu_twins.random(tokens, width + 8)
    gpu_twins.assert_agree(add_on_side_stream, x, lambda x: x[:, 8:], lambda x: 2 * x[:, :width])
