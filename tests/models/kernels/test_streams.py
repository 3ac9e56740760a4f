import pytest
import torch

from crossfeed.models.kernels.hyper_connections import (
    HyperConnectionWeights,
    Mix,
    hc_head,
    hc_post,
    hc_pre,
)


def random_mixer(twins, rows, kinds, width, iterations=3):
    projection, base, scale = (
        torch.randn(shape, device=twins.device) for shape in ((rows, width), rows, kinds)
    )
    return HyperConnectionWeights(projection * width**-0.5, base, scale, 0.1, 0.01, iterations)


def check_streams(twins, tokens, count, hidden, iterations):
    streams, gain = twins.random(tokens, count, hidden), twins.random(hidden)
    mixer = random_mixer(twins, 2 * count + count**2, 3, count * hidden, iterations)
    expected, expected_mix = twins.plain(hc_pre, streams, mixer, gain)
    actual, mix = twins.fast(hc_pre)(streams, mixer, gain)
    twins.assert_close(actual, expected)
    torch.testing.assert_close(mix, expected_mix, atol=1e-4, rtol=1e-4)

    twins.assert_agree(hc_head, streams, random_mixer(twins, count, 1, count * hidden), gain)
    twins.assert_agree(hc_post, streams, twins.random(tokens, hidden), Mix(*expected_mix))


@pytest.mark.parametrize(("tokens", "count", "hidden", "iterations"), [(2, 4, 160, 4), (3, 3, 50, 1)])
def test_read_write_and_collapse(twins, tokens, count, hidden, iterations):
    check_streams(twins, tokens, count, hidden, iterations)


@pytest.mark.parametrize("tokens", [17, 1001])
def test_every_tier_at_full_size(gpu_twins, tokens):
    check_streams(gpu_twins, tokens, count=4, hidden=7168, iterations=20)
