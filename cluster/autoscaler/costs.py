"""How long a step takes, and how that is learnt from the steps of running groups."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from crossfeed.core.protocol.heartbeat import StepCost

Floats = NDArray[np.float64]
_Amount = TypeVar("_Amount", float, Floats)

_RAMP_TOKENS = (2.0, 8.0, 32.0, 128.0)
_MEMORY_STEPS = 50  # of each kind of step
_HALF_LIFE = 600.0  # seconds, after which a kind of step that has not recurred counts half
_FEWEST_STEPS = 5


class StepModel(NamedTuple):
    """Seconds, as a sum of terms. In a group that steps together, it is the busiest replica's step."""

    per_step: float = 0.0
    per_prompt_step: float = 0.0  # more for a step with part of a prompt, which no graph replays
    per_prompt_token: float = 0.0
    per_prompt_pair: float = 0.0  # of a query and a key
    per_decode: float = 0.0
    per_context_token: float = 0.0
    # (tokens, seconds): a cost that levels off at about so many tokens, as reading the experts does.
    ramps: tuple[tuple[float, float], ...] = ()

    def seconds(self, prompt_tokens: float, pairs: float, decodes: float, context_tokens: float) -> float:
        total = self.per_step + decodes * self.per_decode + context_tokens * self.per_context_token
        if prompt_tokens:
            total += self.per_prompt_step + self.prompt_work(prompt_tokens, pairs)
        for tokens, seconds in self.ramps:
            total -= seconds * math.expm1(-(prompt_tokens + decodes) / tokens)
        return total

    def prompt_work(self, tokens: _Amount, pairs: _Amount) -> _Amount:
        """The part that batching does not share."""
        return tokens * self.per_prompt_token + pairs * self.per_prompt_pair

    @property
    def prompt_overhead(self) -> float:
        """The part of a long prompt's step that it does share."""
        return self.per_step + self.per_prompt_step + sum(seconds for _, seconds in self.ramps)


class CostFit:
    """Keeps a running mean for each kind of step, so that common steps do not crowd out the rare."""

    def __init__(self) -> None:
        self.steps = 0
        self.saw_prompts = self.saw_peers = False
        self.largest_batch = 0
        self._kinds: dict[tuple[int, ...], list[float]] = {}  # last seen, count, then the means
        self._model: StepModel | None = None
        self._fitted_steps = 0
        self._fitted_at = self._now = 0.0

    def add(self, now: float, costs: Iterable[StepCost]) -> None:
        self._now = now
        for cost in costs:
            self.saw_peers |= not cost.busiest
            if not cost.busiest or not 0 < cost.seconds < math.inf or not cost.prefill_tokens + cost.decodes:
                continue
            shape = (cost.prefill_tokens, cost.prefill_pairs, cost.decodes, cost.context_tokens)
            kind = self._kinds.setdefault(tuple(map(int.bit_length, shape)), [0.0] * 7)
            kind[0], kind[1] = now, min(kind[1] + 1, _MEMORY_STEPS)
            for index, value in enumerate((*shape, cost.seconds), 2):
                kind[index] += (value - kind[index]) / kind[1]
            self.steps += 1
            self.saw_prompts |= cost.prefill_tokens > 0
            self.largest_batch = max(self.largest_batch, cost.decodes)

    def model(self, fresh: bool = False) -> StepModel | None:
        """None until there are steps enough. It is fitted again as they double, and every 30 seconds."""
        due = fresh or self.steps > 2 * self._fitted_steps or self._now > self._fitted_at + 30
        if due and self.steps >= _FEWEST_STEPS:
            self._model, self._fitted_steps, self._fitted_at = self._fit(), self.steps, self._now
        return self._model

    def _fit(self) -> StepModel:
        seen, count, prompt, pairs, decodes, context, seconds = np.array(list(self._kinds.values())).T
        ramps = [-np.expm1(-(prompt + decodes) / tokens) for tokens in _RAMP_TOKENS]
        terms = np.stack([np.ones_like(seen), prompt > 0, prompt, pairs, decodes, context, *ramps], axis=1)
        relative = terms / seconds[:, None]  # so that a row of the right weights sums to 1
        trust = np.sqrt(count * (0.02 + 0.5 ** ((self._now - seen) / _HALF_LIFE)))
        weights = _nonnegative_least_squares(relative * trust[:, None], trust)
        # Once more, with less trust in kinds that are far off, such as a first step that compiled a kernel.
        trust /= np.maximum(1, 5 * np.abs(np.log(np.maximum(relative @ weights, 1e-9))))
        fitted = _nonnegative_least_squares(relative * trust[:, None], trust).tolist()
        return StepModel._make(
            [*fitted[:6], tuple(ramp for ramp in zip(_RAMP_TOKENS, fitted[6:], strict=True) if ramp[1])]
        )


def _nonnegative_least_squares(matrix: Floats, target: Floats) -> Floats:
    """Lawson and Hanson's method. SciPy has it, but is too large a dependency for one function."""
    scale = np.maximum(np.linalg.norm(matrix, axis=0), 1e-30)
    matrix = matrix / scale
    solution = np.zeros(len(scale))
    for _ in range(3 * len(scale)):
        gain = np.where(solution > 0, 0, matrix.T @ (target - matrix @ solution))
        if gain.max() <= 1e-9 * np.linalg.norm(target):
            break
        free = solution > 0
        free[gain.argmax()] = True
        while True:
            trial = np.zeros_like(solution)
            trial[free] = np.linalg.lstsq(matrix[:, free], target)[0]
            if not (negative := free & (trial < 0)).any():
                break
            solution += (trial - solution) * (solution[negative] / (solution - trial)[negative]).min()
            free &= solution > 1e-12
        solution = trial
    return np.asarray(solution / scale)
