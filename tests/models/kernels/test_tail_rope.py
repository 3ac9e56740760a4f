import pytest
import torch

from crossfeed.models.kernels.act_quant import unquantized
from crossfeed.models.kernels.fp8_gemm import fake_quantize
from crossfeed.models.kernels.rope import Rotary
from crossfeed.models.kernels.tail_rope import norm_and_rotate, rotate_back
from tests.models.kernels.test_fp8_gemm import POW2, error, uneven


def check(harness, tokens, heads, width, pairs):
    rotary = Rotary(100 ** -torch.rand(pairs, device=harness.device), adjacent=True, magnitude=1.25)
    positions = torch.randint(50, (tokens + 1,), dtype=torch.int32, device=harness.device)[1:]
    queries, kv = harness.random(tokens, heads, width, scale=3), harness.random(tokens, 16 + width)[:, 16:]
    arguments = queries, kv, harness.random(width), 0.1, rotary, positions
    expected = harness.reference(norm_and_rotate, *arguments)
    for pair in zip(harness.triton(norm_and_rotate)(*arguments), expected, strict=True):
        harness.assert_close(*pair)

    attended = uneven(harness, tokens, heads * width).view(tokens, heads, width)
    harness.assert_agree(rotate_back, attended.clone(), rotary, positions, None)
    expected = fake_quantize(rotate_back.__wrapped__(attended.clone(), rotary, positions, None), POW2)
    assert error(unquantized(harness.triton(rotate_back)(attended, rotary, positions, POW2)), expected) < 0.04


@pytest.mark.parametrize(("tokens", "heads", "width", "pairs"), [(2, 3, 256, 12), (3, 1, 40, 20)])
def test_rope_on_either_side_of_attention(harness, tokens, heads, width, pairs):
    check(harness, tokens, heads, width, pairs)


@pytest.mark.parametrize(("tokens", "heads"), [(1, 64), (301, 24)])
def test_at_full_size(gpu_harness, tokens, heads):
    check(gpu_harness, tokens, heads, width=512, pairs=32)
