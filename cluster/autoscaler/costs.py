"""The step time model, and its fit to the steps of running groups."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from crossfeed.core.protocol.heartbeat import StepCost

Floats = NDArray[np.float64]
_Amount = TypeVar("_Amount", float, Floats)

_RAMP_TOKENS = (2.0, 8.0, 32.0, 128.0)
_MEAN_STEPS = 50  # the span of each bucket's running mean
_HALF_LIFE = 600.0  # seconds, after which a bucket without new steps has half the weight
_MIN_STEPS = 5


class StepModel(NamedTuple):
    """A step's seconds, as a sum of terms. Where DP replicas step together, it is the busiest replica's step."""

    per_step: float = 0.0
    per_prompt_step: float = 0.0  # extra for a step with a prefill chunk, which may run outside a CUDA graph
    per_prompt_token: float = 0.0
    per_prompt_pair: float = 0.0  # of a query and a key
    per_decode: float = 0.0
    per_context_token: float = 0.0
    # (tokens, seconds): a cost that saturates at about so many tokens, as reading the experts' weights does.
    ramps: tuple[tuple[float, float], ...] = ()

    def seconds(self, prompt_tokens: float, pairs: float, decodes: float, context_tokens: float) -> float:
        total = self.per_step + decodes * self.per_decode + context_tokens * self.per_context_token
        if prompt_tokens:
            total += self.per_prompt_step + self.prompt_work(prompt_tokens, pairs)
        for tokens, seconds in self.ramps:
            total -= seconds * math.expm1(-(prompt_tokens + decodes) / tokens)
        return total

    def fixed_seconds(self, decodes: float) -> float:
        """Returns the part of a decode step that prefill chunks in the same batch do not pay again."""
        return self.seconds(0, 0, decodes, 0) - decodes * self.per_decode

    def prompt_work(self, tokens: _Amount, pairs: _Amount) -> _Amount:
        """Returns the prefill time that batching does not amortise."""
        return tokens * self.per_prompt_token + pairs * self.per_prompt_pair

    @property
    def prompt_overhead(self) -> float:
        """The fixed cost of a long prefill step, which batching amortises."""
        return self.per_step + self.per_prompt_step + sum(seconds for _, seconds in self.ramps)


class CostFit:
    """Fits a StepModel to running means of steps, bucketed by shape so that common steps do not swamp rare ones."""

    def __init__(self) -> None:
        self.steps = 0
        self.saw_prompts = self.saw_peers = False
        self.largest_batch = 0
        self._buckets: dict[tuple[int, ...], list[float]] = {}  # last seen, count, then the means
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
            bucket = self._buckets.setdefault(tuple(map(int.bit_length, shape)), [0.0] * 7)
            bucket[0], bucket[1] = now, min(bucket[1] + 1, _MEAN_STEPS)
            for index, value in enumerate((*shape, cost.seconds), 2):
                bucket[index] += (value - bucket[index]) / bucket[1]
            self.steps += 1
            self.saw_prompts |= cost.prefill_tokens > 0
            self.largest_batch = max(self.largest_batch, cost.decodes)

    def model(self, fresh: bool = False) -> StepModel | None:
        """Returns the fit, or None with too few steps. It refits when the steps have doubled, and every 30 seconds."""
        due = fresh or self.steps > 2 * self._fitted_steps or self._now > self._fitted_at + 30
        if due and self.steps >= _MIN_STEPS:
            self._model, self._fitted_steps, self._fitted_at = self._fit(), self.steps, self._now
        return self._model

    def _fit(self) -> StepModel:
        seen, count, prompt, pairs, decodes, context, seconds = np.array(list(self._buckets.values())).T
        ramps = [-np.expm1(-(prompt + decodes) / tokens) for tokens in _RAMP_TOKENS]
        terms = np.stack([np.ones_like(seen), prompt > 0, prompt, pairs, decodes, context, *ramps], axis=1)
        relative = terms / seconds[:, None]  # so that the right coefficients make each row sum to 1
        weights = np.sqrt(count * (0.02 + 0.5 ** ((self._now - seen) / _HALF_LIFE)))
        coefficients = _nonnegative_least_squares(relative * weights[:, None], weights)
        # Refit with less weight on outliers, such as a first step that compiled a kernel.
        weights /= np.maximum(1, 5 * np.abs(np.log(np.maximum(relative @ coefficients, 1e-9))))
        fitted = _nonnegative_least_squares(relative * weights[:, None], weights).tolist()
        return StepModel._make(
            [*fitted[:6], tuple(ramp for ramp in zip(_RAMP_TOKENS, fitted[6:], strict=True) if ramp[1])]
        )


def _nonnegative_least_squares(matrix: Floats, target: Floats) -> Floats:
    """Solves NNLS by Lawson and Hanson's method. SciPy has it, but is too large a dependency for one function."""
    scale = np.maximum(np.linalg.norm(matrix, axis=0), 1e-30)
    matrix = matrix / scale
    solution = np.zeros(len(scale))
    for _ in range(3 * len(scale)):
        gradient = np.where(solution > 0, 0, matrix.T @ (target - matrix @ solution))
        if gradient.max() <= 1e-9 * np.linalg.norm(target):
            break
        free = solution > 0
        free[gradient.argmax()] = True
        while True:
            trial = np.zeros_like(solution)
            trial[free] = np.linalg.lstsq(matrix[:, free], target)[0]
            if not (negative := free & (trial < 0)).any():
                break
            solution += (trial - solution) * (solution[negative] / (solution - trial)[negative]).min()
            free &= solution > 1e-12
        solution = trial
    return np.asarray(solution / scale)
