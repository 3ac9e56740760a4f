"""Prompts whose greedy answers do not depend on how a CPU rounds.

A long prompt makes thousands of top-k choices: of experts, groups, keys and blocks. Where the last one
kept nearly ties with the first one dropped, two correct programs may differ. So random prompts are
tried, on the judge alone, until every such choice is clear.
"""

import functools
import math
from typing import NamedTuple

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.oracle import TOLERANCE
from tests.support.tiny import random_prompt

CLEAR_GAP = 1e-5  # of a row's largest score: about a hundred float32 rounding steps
_MASKED = 1e20  # a score beyond this stands for "never" or "always"


class Case(NamedTuple):
    prompt: list[int]
    answer: list[int]
    logprobs: list[float]

    def check(self, answer, logprobs):
        assert list(answer) == self.answer
        assert list(logprobs) == pytest.approx(self.logprobs, abs=TOLERANCE)

    def advanced(self, count):
        """The same tokens, with more of them in the prompt."""
        return Case(self.prompt + self.answer[:count], self.answer[count:], self.logprobs[count:])


class Cases(NamedTuple):
    """DeepSeek V4 pools groups of 4 and of 128 tokens. Each answer finishes one that its prompt began."""

    short: Case
    medium: Case  # passes 128
    long: Case  # passes 256, and every top-k and window of the tiny models
    brief_fork: Case  # has the long prompt's first 130 tokens, and its answer's window reaches into them
    long_fork: Case  # has them too, and passes 256


@functools.cache
def cases_for(judge):
    long = clear_case(judge, 250, 10)
    forks = (clear_case(judge, length, 10, prefix=long.prompt[:130]) for length in (133, 251))
    return Cases(clear_case(judge, 2, 10), clear_case(judge, 122, 10), long, *forks)


def clear_case(judge, length, new_tokens, prefix=()):
    """The prompt has `length` tokens, and begins with `prefix`."""
    for seed in range(200):
        prompt = [*prefix, *random_prompt(length - len(prefix), seed)]
        with _NarrowestGap() as narrowest:
            judge.logits(prompt)
        if narrowest.gap < CLEAR_GAP:
            continue
        answer, _ = judge.greedy(prompt, new_tokens)
        with narrowest:
            logprobs = judge.logprobs(prompt, answer)
        first, second = logprobs.topk(2).values.T
        if narrowest.gap >= CLEAR_GAP and (first - second).min() > TOLERANCE and len(set(answer)) > 2:
            assert logprobs.argmax(-1).tolist() == answer, "the judge's cached and uncached answers differ"
            return Case(prompt, answer, first.tolist())
    raise AssertionError(f"no prompt of {length} tokens is free of near ties")


def has_near_tie(judge, prompt, answer):
    """Whether rounding could change which experts or keys are chosen for a sampled answer."""
    with _NarrowestGap() as narrowest:
        judge.logprobs(prompt, answer)
    return narrowest.gap < CLEAR_GAP


class _NarrowestGap(TorchFunctionMode):
    """Watches every `topk` that is called within it."""

    gap = math.inf

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.topk, torch.Tensor.topk):
            self._measure(*arguments, **options or {})
        return function(*arguments, **options or {})

    def _measure(self, scores, k, dim=-1, sorted=True):
        rows = scores.movedim(dim, -1).sort(descending=True).values
        if k < rows.shape[-1]:
            real = rows.abs() < _MASKED
            gaps = (rows[..., k - 1] - rows[..., k]) / rows.abs().where(real, 0).amax(-1)
            contested = real[..., k - 1] & real[..., k]
            self.gap = min(self.gap, gaps.where(contested, math.inf).min().item())
