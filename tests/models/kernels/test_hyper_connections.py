import pytest
import torch

from crossfeed.models.kernels.fp8_gemm import fake_quantize
from crossfeed.models.kernels.hyper_connections import (
    HyperConnectionWeights,
    ResidualMix,
    hc_head,
    hc_post,
    hc_post_pre,
    hc_pre,
)
from tests.models.kernels.test_fp8_gemm import POW2


def random_weights(harness, rows, kinds, width, iterations=3):
    projection, base, scale = (
        torch.randn(shape, device=harness.device) for shape in ((rows, width), rows, kinds)
    )
    return HyperConnectionWeights(projection * width**-0.5, base, scale, 0.1, 0.01, iterations)


def check_hyper_connections(harness, tokens, count, hidden, iterations):
    streams, norm_weight = harness.random(tokens, count, hidden), harness.random(hidden)
    hc_weights = random_weights(harness, 2 * count + count**2, 3, count * hidden, iterations)
    expected, expected_mix = harness.reference(hc_pre, streams, hc_weights, norm_weight, None)
    actual, mix = harness.triton(hc_pre)(streams, hc_weights, norm_weight, None)
    harness.assert_close(actual, expected)
    torch.testing.assert_close(mix, expected_mix, atol=1e-4, rtol=1e-4)

    harness.assert_agree(hc_head, streams, random_weights(harness, count, 1, count * hidden), norm_weight)
    update, mix = harness.random(tokens, hidden), ResidualMix(*expected_mix)
    harness.assert_agree(hc_post, streams.clone(), update, mix)

    expected_streams = harness.reference(hc_post, streams, update, mix)
    streams, quantized, mix = harness.triton(hc_post_pre)(streams, update, mix, hc_weights, norm_weight, POW2)
    harness.assert_close(streams, expected_streams)
    expected, expected_mix = harness.reference(hc_pre, streams, hc_weights, norm_weight, None)
    harness.assert_close(quantized.original, expected)
    torch.testing.assert_close(mix, expected_mix, atol=1e-4, rtol=1e-4)
    assert torch.equal(fake_quantize(quantized, POW2), fake_quantize(quantized.original, POW2))


@pytest.mark.parametrize(("tokens", "count", "hidden", "iterations"), [(2, 4, 160, 4), (3, 3, 50, 1)])
def test_hc_pre_post_and_head(harness, tokens, count, hidden, iterations):
    check_hyper_connections(harness, tokens, count, hidden, iterations)


@pytest.mark.parametrize("tokens", [17, 101, 301, 1101])
def test_every_bucket_at_full_size(gpu_harness, tokens):
    check_hyper_connections(gpu_harness, tokens, count=4, hidden=7168, iterations=20)
