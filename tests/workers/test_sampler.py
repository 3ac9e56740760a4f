"""Which tokens can be drawn, and how often, against the same rules worked out one row at a time."""

from collections import Counter

import pytest
import torch

from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.scheduler.sequence import ScheduledSeq, Sequence
from crossfeed.models.platform import CPU, CUDA
from crossfeed.workers.native.runner.copies import Copier
from crossfeed.workers.native.runner.inputs import LastTokens
from crossfeed.workers.native.runner.sampler import Sampler

PROBABILITIES = torch.tensor([0.04, 0.4, 0.1, 0.25, 0.01, 0.2])


@pytest.fixture(params=[CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=lambda platform: platform.kind)
def sample(request):
    def sample(logits, sampling, prompt=(0,), output=()):
        """One token for each of `sampling`, all in one batch."""
        rows = []
        for slot, params in enumerate(sampling):
            sequence = Sequence(EngineRequest(slot, [*prompt, *output], len(prompt), params))
            sequence.slot = slot
            rows.append(ScheduledSeq(sequence, 0, len(sequence.tokens), samples=True))
        device = request.param.device
        sampler = Sampler(len(rows), len(logits), Copier(request.param))
        last_tokens = LastTokens(torch.zeros(2, len(rows), dtype=torch.int32, device=device))
        tokens, logprobs, _ = sampler.sample(logits.repeat(len(rows), 1).to(device), rows, last_tokens).wait()
        assert tokens == last_tokens.tokens.tolist()
        return tokens, logprobs

    return sample


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"temperature": 2.0}, [0, 1, 2, 3, 4, 5]),
        ({"top_k": 2}, [1, 3]),
        ({"top_p": 0.8}, [1, 3, 5]),
        ({"top_p": 0.0}, [1]),
        ({"min_p": 0.2}, [1, 2, 3, 5]),
        ({"top_k": 3, "top_p": 0.7}, [1, 3]),  # top-p is of what top-k kept
        ({"temperature": 0.5, "min_p": 0.2}, [1, 3, 5]),  # and all are of the tempered distribution
    ],
)
def test_draws_follow_the_truncated_distribution(sample, options, kept):
    tokens, _ = sample(PROBABILITIES.log(), [SamplingParams(1, seed, **options) for seed in range(4000)])

    weights = PROBABILITIES[kept] ** (1 / options.get("temperature", 1))
    counts = Counter(tokens)
    assert sorted(counts) == kept
    assert [counts[token] / 4000 for token in kept] == pytest.approx(
        (weights / weights.sum()).tolist(), abs=0.03
    )


@pytest.mark.parametrize(
    ("logits", "options", "expected"),
    [
        ([4.0, 3.5, 3.4, 3.0], {}, 0),
        ([4.0, 3.5, 3.4, 3.0], {"repetition_penalty": 1.5}, 3),
        ([-1.0, -1.1, -1.2, -1.3], {"repetition_penalty": 1.5}, 3),
        ([3.0, 3.5, 3.4, 2.0], {"presence_penalty": 0.6}, 0),  # the prompt's token is not counted
        ([3.0, 3.5, 3.4, 2.0], {"presence_penalty": 0.3}, 1),
        ([3.0, 3.5, 3.4, 2.0], {"frequency_penalty": 0.3}, 2),
        ([4.0, 3.5, 3.4, 3.0], {"logit_bias": {3: 1.5}}, 3),
        ([4.0, 3.5, 3.4, 3.0], {"logit_bias": {0: -100}}, 1),
    ],
)
def test_penalties_and_bias_move_only_their_own_row(sample, logits, options, expected):
    rows = [SamplingParams(9, temperature=0, **options), SamplingParams(9, temperature=0)]
    tokens, _ = sample(torch.tensor(logits), rows, prompt=[0], output=[1, 1, 2])
    assert tokens == [expected, logits.index(max(logits))]


def test_logprobs_are_the_models_own(sample):
    rows = [
        SamplingParams(1, temperature=0.5, logit_bias={4: 100}, logprobs=count) for count in (None, 2, 0, 20)
    ]
    _, logprobs = sample(PROBABILITIES.log() + 3, rows)

    assert sorted(logprobs) == [1, 2, 3]
    assert logprobs[1].chosen == pytest.approx(PROBABILITIES[4].log().item())
    assert dict(logprobs[1].top) == pytest.approx(
        {token: PROBABILITIES[token].log().item() for token in (1, 3)}
    )
    assert [len(logprobs[row].top) for row in (2, 3)] == [0, 6]
