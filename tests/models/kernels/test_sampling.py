import pytest
import torch

from crossfeed.models.kernels.sampling import gumbel_noise, sample_tokens

DRAWS = 20_000


def settings(temperatures, device="cpu"):
    rows = len(temperatures)
    return (
        torch.tensor(temperatures, device=device),
        torch.randint(-(2**63), 2**63 - 1, (rows,), device=device),
        torch.randint(131072, (rows,), dtype=torch.int32, device=device),
    )


@pytest.mark.parametrize("vocab_size", [389, 4099])
def test_triton_and_the_reference_sample_the_same_tokens(harness, vocab_size):
    logits = harness.random(12, vocab_size + 2)[:, 1:-1]
    logits[:, ::3] = -torch.inf
    inputs = logits, *settings([0.0, 0.3, 1.0, 50.0] * 3, harness.device)
    torch.testing.assert_close(
        harness.triton(sample_tokens)(*inputs), harness.reference(sample_tokens, *inputs)
    )


def check_truncation(harness, vocab_size, repeats):
    """Coarse logits tie at every threshold. Most first draws are outside what the limits keep."""
    limits = [
        (1, 2, 0),
        (5, 2, 0),
        (vocab_size, 0, 0),
        (vocab_size, 0.3, 0),
        (vocab_size, 2, 0.5),
        (9, 0.47, 0),
    ]
    limits = ([*limits, (vocab_size - 1, 0.2, 0.01), (vocab_size, 2, 0)]) * repeats
    logits = (harness.random(len(limits), vocab_size + 2) * 8).round()[:, 1:-1] / 8 - 3
    logits[:, ::3] = -torch.inf
    inputs = logits, *settings([0.7, 1.0, 1.3] * len(limits), harness.device)
    inputs = *(each[: len(limits)] for each in inputs), torch.tensor(limits, device=harness.device).T
    expected = harness.reference(sample_tokens, *inputs)
    torch.testing.assert_close(harness.triton(sample_tokens)(*inputs), expected)
    assert (expected[0] != harness.reference(sample_tokens, *inputs[:-1])[0]).sum() > len(limits) // 2


def test_redrawing_gives_the_token_that_sorting_and_truncating_would(harness, monkeypatch):
    monkeypatch.setattr("crossfeed.models.kernels.triton.sampling._ROW_BLOCK", 256)
    check_truncation(harness, 389, repeats=2)


@pytest.mark.parametrize("vocab_size", [49155, 129280])
def test_truncation_at_published_sizes(gpu_harness, vocab_size):
    check_truncation(gpu_harness, vocab_size, repeats=16)


def test_temperature_zero_takes_the_first_maximum(harness):
    logits = -1 - harness.random(2, 4099).abs()
    logits[0, [2050, 2051, 4098]] = 3.0
    logits[1, 7], logits[1, 9] = -0.0, 0.0
    inputs = logits, *settings([0.0, 0.0], harness.device)
    for sampled in (harness.triton(sample_tokens)(*inputs), harness.reference(sample_tokens, *inputs)):
        assert sampled.tolist() == [[2050, 7], [True, True]]


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_broken_logits_are_flagged_and_still_give_a_token_in_the_vocabulary(harness, value):
    logits = harness.random(4, 4099)
    logits[:2], logits[2:, 3000] = value, value
    inputs = logits, *settings([0.0, 1.0] * 2, harness.device)
    for tokens, valid in (harness.triton(sample_tokens)(*inputs), harness.reference(sample_tokens, *inputs)):
        assert all(0 <= token < 4099 for token in tokens.tolist())
        assert valid.tolist() == [False, False, value == -torch.inf, value == -torch.inf]


def counting(field):
    """Seeds and positions in which one field counts up, as real ones do."""
    count, fixed = torch.arange(DRAWS), torch.full((DRAWS,), 7)
    seeds = {"position": fixed, "low seed": count, "high seed": count << 32}[field]
    return seeds, (count if field == "position" else fixed).to(torch.int32)


def assert_distributed_as(draws, probabilities):
    """Pearson's statistic, which averages one per degree of freedom, is within five deviations of that."""
    expected, freedom = len(draws) * probabilities, len(probabilities) - 1
    statistic = ((draws.bincount(minlength=len(expected)) - expected).square() / expected).sum()
    assert statistic < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("field", ["position", "low seed", "high seed"])
def test_draws_follow_the_softmax_and_ignore_their_neighbours(field):
    logits = torch.linspace(-1, 1, 8)
    probabilities = (logits / 0.7).softmax(-1)
    draws, _ = sample_tokens(logits.expand(DRAWS, -1), torch.full((DRAWS,), 0.7), *counting(field))
    assert_distributed_as(draws, probabilities)
    assert_distributed_as(draws[::2] * 8 + draws[1::2], probabilities.outer(probabilities).flatten())


def test_no_row_of_noise_is_another_permuted():
    seeds, positions = torch.cartesian_prod(torch.arange(16), torch.arange(16)).unbind(1)
    noise = gumbel_noise(seeds, positions.to(torch.int32), 256)
    assert len(noise.sort().values.unique(dim=0)) == len(noise)
