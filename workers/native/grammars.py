"""Holds answers to their grammars.

A matcher is only ever fed from its sequence's committed tokens, and counts them. So a handoff, a preemption and a
failover need no state of their own, and no token is fed twice. Drafts are fed for the length of one step's masks.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import llguidance.numpy
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from numpy.typing import NDArray

from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.grammar import LIMITS
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.scheduler.sequence import ScheduledBatch, Sequence, SequenceStatus
from crossfeed.core.scheduler.speculation import DraftTokens
from crossfeed.workers.native.runner.copies import Download
from crossfeed.workers.native.runner.sampler import Masks

_COMPILERS, _MASK_THREADS = 4, 4


@dataclass
class _Progress:
    sequence: Sequence
    matcher: LLMatcher
    fed: int  # how many of the sequence's tokens lie behind the matcher, its prompt's included
    # An earlier copy, with its `fed`, to go back to if drafts break the matcher. Without one, none is fed.
    spare: tuple[LLMatcher, int] | None = None

    def catch_up(self, eos_tokens: list[int]) -> None:
        for token in self.sequence.tokens[self.fed :]:
            if (
                token not in eos_tokens or not self.matcher.is_stopped()
            ):  # an answer that ignores them repeats them
                self.matcher.consume_token(token)
            self.fed += 1

    def take_back(self, drafts: int) -> None:
        """Not every grammar can: llguidance refuses one with `stop=` or `max_tokens=`."""
        if self.spare and (self.matcher.is_error() or not self.matcher.rollback(drafts)):
            (self.matcher, self.fed), self.spare = self.spare, None


class _Rows(NamedTuple):
    """A sequence's rows of a step's logits."""

    progress: _Progress
    first: int
    drafts: list[int]  # each has a row more


class Grammars:
    """`defer` runs a function on the engine's thread."""

    def __init__(
        self,
        tokenizer: LLTokenizer | str,
        on_ready: Callable[[Sequence], None],
        on_failure: Callable[[int, RequestError], None],
        defer: Callable[[Callable[[], None]], None],
        speculates: bool = False,
    ) -> None:
        """In place of a tokenizer, why there is none."""
        self._on_ready = on_ready
        self._on_failure = on_failure
        self._tokenizer = tokenizer
        self._defer = defer
        self._speculates = speculates
        self._compilers = ThreadPoolExecutor(_COMPILERS, thread_name_prefix="grammar")
        self._progress: dict[int, _Progress] = {}  # by request

    def check(self, request: EngineRequest) -> None:
        if request.sampling.grammar and isinstance(self._tokenizer, str):
            raise RequestError(self._tokenizer)

    def prepare(self, sequence: Sequence) -> None:
        """Compiles its grammar, which the steps do not wait for."""
        self._compilers.submit(self._compile, sequence)

    def constrains(self, plan: ScheduledBatch) -> bool:
        return bool(self._progress) and any(work.sequence.request.sampling.grammar for work in plan.work)

    def masks(self, plan: ScheduledBatch) -> Masks | None:
        """Every earlier step must have been committed. A grammar that fails here fails its request alone."""
        if not self._progress:
            return None
        self._progress = {
            key: p for key, p in self._progress.items() if p.sequence.status is not SequenceStatus.CLOSED
        }
        drafts = [work.length - 1 for work in plan.decodes] + [0] * len(plan.chunks)
        first_rows = accumulate((1 + count for count in drafts), initial=0)
        bound = [
            _Rows(progress, row, work.sequence.guesses.after(work.sequence.computed, count))
            for work, row, count in zip(plan.work, first_rows, drafts, strict=False)
            if work.samples
            and (progress := self._progress.get(work.sequence.request.id))
            and progress.sequence is work.sequence
        ]
        return self._masks(bound) if bound else None

    def note_drafts(self, plan: ScheduledBatch, by_slot: Download) -> None:
        """A draft model's, once the plan is committed. The next step's masks depend on them."""
        if self.constrains(plan):
            (drafts,) = by_slot.wait()
            for sequence in plan.drafting:
                sequence.guesses = DraftTokens(len(sequence.tokens), drafts[sequence.slot])

    def stop(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)

    def _compile(self, sequence: Sequence) -> None:
        if sequence.status is SequenceStatus.CLOSED:
            return
        assert isinstance(self._tokenizer, LLTokenizer)
        matcher = LLMatcher(self._tokenizer, sequence.request.sampling.grammar, log_level=0, limits=LIMITS)
        progress = _Progress(sequence, matcher, sequence.request.prompt_length)
        progress.catch_up(self._tokenizer.eos_tokens)
        matcher.compute_bitmask()  # the first costs most, and leaves the lexer's states for the rest
        if self._speculates:
            progress.spare = progress.matcher.deep_copy(), progress.fed
        self._defer(partial(self._on_compiled, progress))

    def _on_compiled(self, progress: _Progress) -> None:
        if progress.sequence.status is SequenceStatus.CLOSED:
            return
        if progress.matcher.is_error():
            return self._fail(progress)
        self._progress[progress.sequence.request.id] = progress
        self._on_ready(progress.sequence)

    def _masks(self, bound: list[_Rows]) -> Masks:
        assert isinstance(self._tokenizer, LLTokenizer)
        for each in bound:
            each.progress.catch_up(self._tokenizer.eos_tokens)
        allowed = self._allowed(bound)
        for bits, each in zip(allowed, bound, strict=True):
            if each.progress.matcher.is_error() or not bits.any():
                self._fail(each.progress)
                bits[:] = 0xFF  # the row is still sampled, and its token dropped
        if not any(each.drafts for each in bound):
            return Masks([each.first for each in bound], allowed)
        by_row = {each.first: bits for each, bits in zip(bound, allowed, strict=True)}
        self._look_ahead(bound, by_row)
        drafted = {each.first + 1 + depth for each in bound for depth in range(len(each.drafts))}
        return Masks(list(by_row), np.stack(list(by_row.values())), drafted - by_row.keys())

    def _look_ahead(self, bound: list[_Rows], by_row: dict[int, NDArray[np.uint8]]) -> None:
        """Adds the masks of the rows whose drafts the grammar allows."""
        going, depth = [each for each in bound if each.progress.spare], 0
        fed: dict[int, int] = {}  # by first row
        while going := [each for each in going if self._may_feed(each, depth, by_row)]:
            for each in going:
                each.progress.matcher.consume_token(each.drafts[depth])
                fed[each.first] = depth + 1
            depth += 1
            for bits, each in zip(self._allowed(going), going, strict=True):
                if bits.any() and not each.progress.matcher.is_error():
                    by_row[each.first + depth] = bits
        for each in bound:
            if each.first in fed:
                each.progress.take_back(fed[each.first])

    def _may_feed(self, rows: _Rows, depth: int, by_row: dict[int, NDArray[np.uint8]]) -> bool:
        assert isinstance(self._tokenizer, LLTokenizer)
        if depth == len(rows.drafts) or (bits := by_row.get(rows.first + depth)) is None:
            return False
        token, sequence = rows.drafts[depth], rows.progress.sequence
        ends = token in sequence.request.sampling.stop_token_ids or token in self._tokenizer.eos_tokens
        return not ends and bool(bits[token // 8] >> token % 8 & 1)

    def _allowed(self, bound: list[_Rows]) -> NDArray[np.uint8]:
        """After what each matcher has been fed."""
        assert isinstance(self._tokenizer, LLTokenizer)
        words = llguidance.numpy.allocate_token_bitmask(len(bound), self._tokenizer.vocab_size)
        matchers = [(each.progress.matcher, row) for row, each in enumerate(bound)]
        llguidance.numpy.fill_next_token_bitmask_par(self._executor, matchers, words)
        allowed = words.view(np.uint8)
        for bits, (progress, _, _) in zip(allowed, bound, strict=True):
            if progress.matcher.is_accepting():
                _allow(bits, progress.sequence.request.sampling.stop_token_ids)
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
