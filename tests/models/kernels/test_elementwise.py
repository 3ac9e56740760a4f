import pytest

from crossfeed.models.kernels.activation import swiglu
from crossfeed.models.kernels.norm import add_rms_norm, rms_norm

SHAPES = [(1, 80), (5, 1024), (3, 2501)]


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_rms_norm(twins, tokens, width):
    twins.assert_agree(rms_norm, twins.random(tokens, width, scale=0.1), twins.random(width), 1e-2)


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_add_rms_norm_also_updates_the_residual(twins, tokens, width):
    residual, update = twins.random(tokens, width), twins.random(tokens, width)
    added = residual.float() + 0.22 * update.float()
    twins.assert_agree(add_rms_norm, residual, update, 0.22, twins.random(width), 1e-6)
    twins.assert_close(residual, added)


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_swiglu(twins, tokens, width):
    twins.assert_agree(swiglu, twins.random(tokens, 2 * width, scale=3))
