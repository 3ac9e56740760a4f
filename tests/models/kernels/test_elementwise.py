import pytest
import torch

from crossfeed.models.kernels.activation import SILU, GatedActivation, swiglu
from crossfeed.models.kernels.multi_stream import add_on_side_stream
from crossfeed.models.kernels.norm import fused_add_rms_norm, rms_norm

SHAPES = [(1, 80), (5, 1024), (3, 2501)]


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_rms_norm(harness, tokens, width):
    harness.assert_agree(rms_norm, harness.random(tokens, width, scale=0.1), harness.random(width), 1e-2)


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_add_rms_norm_also_updates_the_residual(harness, tokens, width):
    residual, update = harness.random(tokens, width), harness.random(tokens, width)
    added = residual.float() + 0.22 * update.float()
    harness.assert_agree(fused_add_rms_norm, residual, update, 0.22, harness.random(width), 1e-6)
    harness.assert_close(residual, added)


@pytest.mark.parametrize("has_weight", [False, True])
def test_rms_norm_of_some_heads_channels(harness, has_weight):
    norm_weight = torch.randn(24, device=harness.device) if has_weight else None
    harness.assert_agree(rms_norm, harness.random(3, 5, 40)[:, 1:4, 8:32], norm_weight, 1e-2)


@pytest.mark.parametrize(
    "activation", [SILU, GatedActivation(limit=1.25), GatedActivation(2.0, 1.702, 1.0)], ids=str
)
@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_swiglu(harness, tokens, width, activation):
    harness.assert_agree(swiglu, harness.random(tokens, 2 * width, scale=3), activation)


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_add_on_side_stream(gpu_harness, tokens, width):
    x = gpu_harness.random(tokens, width + 8)
    gpu_harness.assert_agree(add_on_side_stream, x, lambda x: x[:, 8:], lambda x: 2 * x[:, :width])
