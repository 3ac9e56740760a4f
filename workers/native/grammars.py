"""Holds answers to their grammars.

A matcher is only ever fed from its sequence's committed tokens, and counts them. So a handoff, a preemption and a
failover need no state of their own, and no token is fed twice.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

import llguidance.numpy
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from numpy.typing import NDArray

from crossfeed.core.errors import RequestError
from crossfeed.core.grammar import LIMITS
from crossfeed.core.request import Request
from crossfeed.core.sequence import Phase, Plan, Sequence
from crossfeed.workers.native.sampler import Masks

_COMPILERS, _MASK_THREADS = 4, 4


@dataclass
class _Progress:
    sequence: Sequence
    matcher: LLMatcher
    fed: int  # how many of the sequence's tokens lie behind the matcher, its prompt's included

    def catch_up(self, eos_tokens: list[int]) -> None:
        for token in self.sequence.tokens[self.fed :]:
            if (
                token not in eos_tokens or not self.matcher.is_stopped()
            ):  # an answer that ignores them repeats them
                self.matcher.consume_token(token)
            self.fed += 1


class Grammars:
    """`defer` runs a function on the engine's thread."""

    def __init__(
        self,
        tokenizer: LLTokenizer | str,
        on_ready: Callable[[Sequence], None],
        on_failure: Callable[[int, RequestError], None],
        defer: Callable[[Callable[[], None]], None],
    ) -> None:
        """In place of a tokenizer, why there is none."""
        self._on_ready = on_ready
        self._on_failure = on_failure
        self._tokenizer = tokenizer
        self._defer = defer
        self._compilers = ThreadPoolExecutor(_COMPILERS, thread_name_prefix="grammar")
        self._progress: dict[int, _Progress] = {}  # by request

    def check(self, request: Request) -> None:
        if request.sampling.grammar and isinstance(self._tokenizer, str):
            raise RequestError(self._tokenizer)

    def prepare(self, sequence: Sequence) -> None:
        """Compiles its grammar, which the steps do not wait for."""
        self._compilers.submit(self._compile, sequence)

    def constrains(self, plan: Plan) -> bool:
        return bool(self._progress) and any(work.sequence.request.sampling.grammar for work in plan.work)

    def masks(self, plan: Plan) -> Masks | None:
        """Every earlier step must have been committed. A grammar that fails here fails its request alone."""
        if not self._progress:
            return None
        self._progress = {key: p for key, p in self._progress.items() if p.sequence.phase is not Phase.CLOSED}
        bound = {
            row: progress
            for row, work in enumerate(plan.work)
            if work.samples
            and (progress := self._progress.get(work.sequence.request.id))
            and progress.sequence is work.sequence
        }
        return Masks(list(bound), self._allowed(list(bound.values()))) if bound else None

    def stop(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)

    def _compile(self, sequence: Sequence) -> None:
        if sequence.phase is Phase.CLOSED:
            return
        assert isinstance(self._tokenizer, LLTokenizer)
        matcher = LLMatcher(self._tokenizer, sequence.request.sampling.grammar, log_level=0, limits=LIMITS)
        progress = _Progress(sequence, matcher, sequence.request.prompt_length)
        progress.catch_up(self._tokenizer.eos_tokens)
        matcher.compute_bitmask()  # the first costs most, and leaves the lexer's states for the rest
        self._defer(partial(self._on_compiled, progress))

    def _on_compiled(self, progress: _Progress) -> None:
        if progress.sequence.phase is Phase.CLOSED:
            return
        if progress.matcher.is_error():
            return self._fail(progress)
        self._progress[progress.sequence.request.id] = progress
        self._on_ready(progress.sequence)

    def _allowed(self, bound: list[_Progress]) -> NDArray[np.uint8]:
        assert isinstance(self._tokenizer, LLTokenizer)
        words = llguidance.numpy.allocate_token_bitmask(len(bound), self._tokenizer.vocab_size)
        for progress in bound:
            progress.catch_up(self._tokenizer.eos_tokens)
        matchers = [(progress.matcher, row) for row, progress in enumerate(bound)]
        llguidance.numpy.fill_next_token_bitmask_par(self._executor, matchers, words)
        allowed = words.view(np.uint8)
        for bits, progress in zip(allowed, bound, strict=True):
            if progress.matcher.is_accepting():
                _allow(bits, progress.sequence.request.sampling.stop_token_ids)
            if progress.matcher.is_error() or not bits.any():
                self._fail(progress)
                bits[:] = 0xFF  # the row is still sampled, and its token dropped
        return allowed

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(_MASK_THREADS)

    def _fail(self, progress: _Progress) -> None:
        cause = progress.matcher.get_error() or "it allows no token"
        self._on_failure(progress.sequence.request.id, RequestError(f"the grammar failed: {cause}"))


def _allow(bits: NDArray[np.uint8], tokens: Iterable[int]) -> None:
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
