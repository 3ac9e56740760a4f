import pytest
import torch

from crossfeed.models.kernels.hyper_connections import (
    HyperConnectionWeights,
    ResidualMix,
    hc_head,
    hc_post,
    hc_pre,
)


def random_weights(harness, rows, kinds, width, iterations=3):
    projection, base, scale = (
        torch.randn(shape, device=harness.device) for shape in ((rows, width), rows, kinds)
    )
    return HyperConnectionWeights(projection * width**-0.5, base, scale, 0.1, 0.01, iterations)


def check_hyper_connections(harness, tokens, count, hidden, iterations):
    streams, norm_weight = harness.random(tokens, count, hidden), harness.random(hidden)
    hc_weights = random_weights(harness, 2 * count + count**2, 3, count * hidden, iterations)
    expected, expected_mix = harness.reference(hc_pre, streams, hc_weights, norm_weight)
    actual, mix = harness.triton(hc_pre)(streams, hc_weights, norm_weight)
    harness.assert_close(actual, expected)
    torch.testing.assert_close(mix, expected_mix, atol=1e-4, rtol=1e-4)

    harness.assert_agree(hc_head, streams, random_weights(harness, count, 1, count * hidden), norm_weight)
    harness.assert_agree(hc_post, streams, harness.random(tokens, hidden), ResidualMix(*expected_mix))


@pytest.mark.parametrize(("tokens", "count", "hidden", "iterations"), [(2, 4, 160, 4), (3, 3, 50, 1)])
def test_hc_pre_post_and_head(harness, tokens, count, hidden, iterations):
    check_hyper_connections(harness, tokens, count, hidden, iterations)


@pytest.mark.parametrize("tokens", [17, 1001])
def test_every_bucket_at_full_size(gpu_harness, tokens):
    check_hyper_connections(gpu_harness, tokens, count=4, hidden=7168, iterations=20)
