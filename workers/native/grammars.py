"""Structured output: llguidance's token bitmasks, which constrain each request to its grammar.

A matcher is fed only its sequence's committed tokens, and counts them. So a handoff, a preemption and a failover
need no state of their own, and no token is fed twice. Drafts are fed to a copy, for one step's masks.
A request that has only a `TokenFilter` takes the same path, with a grammar that allows anything.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import llguidance.numpy
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from numpy.typing import NDArray

from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.grammar import LIMITS, matcher_error
from crossfeed.core.protocol.request import EngineRequest
from crossfeed.core.protocol.token_filter import TokenFilter
from crossfeed.core.scheduler.sequence import ScheduledBatch, Sequence, SequenceStatus
from crossfeed.core.scheduler.speculation import DraftTokens
from crossfeed.workers.native.runner.copies import Download
from crossfeed.workers.native.runner.sampler import GrammarMasks

_COMPILERS, _MASK_THREADS = 4, 4
_ANY_TOKENS = "start: <[*]>*"


@dataclass
class _MatcherState:
    sequence: Sequence
    matcher: LLMatcher
    filter: TokenFilter
    fed: int  # the sequence's tokens that the matcher is past, the prompt included

    def catch_up(self, eos_tokens: list[int]) -> None:
        for token in self.sequence.tokens[self.fed :]:
            # With ignore_eos, the output goes on after EOS. It repeats EOS if it has a grammar.
            if token not in eos_tokens or (
                self.sequence.request.sampling.grammar and not self.matcher.is_stopped()
            ):
                self.matcher.consume_token(token)
            self.fed += 1

    @cached_property
    def takes_drafts(self) -> bool:
        """False with `stop=` or `max_tokens=`, which cannot roll back. Ask only once a token has been fed.

        A draft could make llguidance panic there, and that breaks the lexer, which copies share.
        """
        return not self.sequence.request.sampling.grammar or self.matcher.deep_copy().rollback(1)


class _Rows(NamedTuple):
    """A sequence's rows of a step's logits."""

    state: _MatcherState
    first: int
    drafts: list[int]  # each has a row more


class Grammars:
    """Compiles grammars in the background, and computes each step's masks."""

    def __init__(
        self,
        tokenizer: LLTokenizer | str,
        on_ready: Callable[[Sequence], None],
        on_failure: Callable[[int, RequestError], None],
        defer: Callable[[Callable[[], None]], None],
    ) -> None:
        """`tokenizer` may be the reason why there is none. `defer` runs a function on the engine's thread."""
        self._on_ready = on_ready
        self._on_failure = on_failure
        self._tokenizer = tokenizer
        self._defer = defer
        self._compilers = ThreadPoolExecutor(_COMPILERS, thread_name_prefix="grammar")
        self._states: dict[int, _MatcherState] = {}  # by request

    def check(self, request: EngineRequest) -> None:
        if request.sampling.needs_bitmask and isinstance(self._tokenizer, str):
            raise RequestError(self._tokenizer)

    def prepare(self, sequence: Sequence) -> None:
        """Starts compiling the sequence's grammar. No step waits for it."""
        self._compilers.submit(self._compile, sequence)

    def constrains(self, batch: ScheduledBatch) -> bool:
        return bool(self._states) and any(seq.sequence.request.sampling.needs_bitmask for seq in batch.work)

    def masks(self, batch: ScheduledBatch) -> GrammarMasks | None:
        """The batch's masks, once every earlier step is committed. A grammar that fails here fails only its request."""
        if not self._states:
            return None
        self._states = {
            key: s for key, s in self._states.items() if s.sequence.status is not SequenceStatus.CLOSED
        }
        drafts = [seq.length - 1 for seq in batch.decodes] + [0] * len(batch.chunks)
        first_rows = accumulate((1 + count for count in drafts), initial=0)
        constrained = [
            _Rows(state, row, seq.sequence.draft_tokens.after(seq.sequence.computed, count))
            for seq, row, count in zip(batch.work, first_rows, drafts, strict=False)
            if seq.samples
            and (state := self._states.get(seq.sequence.request.id))
            and state.sequence is seq.sequence
        ]
        return self._masks(constrained) if constrained else None

    def note_drafts(self, batch: ScheduledBatch, by_slot: Download) -> None:
        """Reads a draft model's drafts, once the batch is committed. The next step's masks depend on them."""
        if self.constrains(batch):
            (drafts,) = by_slot.wait()
            for sequence in batch.drafting:
                sequence.draft_tokens = DraftTokens(len(sequence.tokens), drafts[sequence.slot])

    def stop(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)

    def _compile(self, sequence: Sequence) -> None:
        if sequence.status is SequenceStatus.CLOSED:
            return
        assert isinstance(self._tokenizer, LLTokenizer)
        sampling = sequence.request.sampling
        matcher = LLMatcher(self._tokenizer, sampling.grammar or _ANY_TOKENS, log_level=0, limits=LIMITS)
        state = _MatcherState(sequence, matcher, TokenFilter(sampling), sequence.request.prompt_length)
        state.catch_up(self._tokenizer.eos_tokens)
        matcher.compute_bitmask()  # the first costs most, and leaves the lexer's states for the rest
        self._defer(partial(self._on_compiled, state))

    def _on_compiled(self, state: _MatcherState) -> None:
        if state.sequence.status is SequenceStatus.CLOSED:
            return
        if state.matcher.is_error():
            return self._fail(state)
        self._states[state.sequence.request.id] = state
        self._on_ready(state.sequence)

    def _masks(self, constrained: list[_Rows]) -> GrammarMasks:
        assert isinstance(self._tokenizer, LLTokenizer)
        for rows in constrained:
            rows.state.catch_up(self._tokenizer.eos_tokens)
        allowed = self._allowed(constrained)
        for bits, rows in zip(allowed, constrained, strict=True):
            if rows.state.matcher.is_error() or not bits.any():
                self._fail(rows.state)
                bits[:] = 0xFF  # the row is still sampled, and its token dropped
        if not any(rows.drafts for rows in constrained):
            return GrammarMasks([rows.first for rows in constrained], allowed)
        by_row = {rows.first: bits for rows, bits in zip(constrained, allowed, strict=True)}
        self._look_ahead(constrained, by_row)
        drafted = {rows.first + 1 + depth for rows in constrained for depth in range(len(rows.drafts))}
        return GrammarMasks(list(by_row), np.stack(list(by_row.values())), drafted - by_row.keys())

    def _look_ahead(self, constrained: list[_Rows], by_row: dict[int, NDArray[np.uint8]]) -> None:
        """Adds the masks of the rows whose drafts the grammar allows."""
        # Not `rollback`, after which llguidance may return the mask that it cached for a rejected draft.
        active = [
            rows._replace(state=replace(rows.state, matcher=rows.state.matcher.deep_copy()))
            for rows in constrained
            if self._may_feed(rows, 0, by_row) and rows.state.takes_drafts
        ]
        depth = 0
        while active := [rows for rows in active if self._may_feed(rows, depth, by_row)]:
            for rows in active:
                rows.state.matcher.consume_token(rows.drafts[depth])
            depth += 1
            for bits, rows in zip(self._allowed(active, depth), active, strict=True):
                if bits.any() and not rows.state.matcher.is_error():
                    by_row[rows.first + depth] = bits

    def _may_feed(self, rows: _Rows, depth: int, by_row: dict[int, NDArray[np.uint8]]) -> bool:
        assert isinstance(self._tokenizer, LLTokenizer)
        if depth == len(rows.drafts) or (bits := by_row.get(rows.first + depth)) is None:
            return False
        token, sequence = rows.drafts[depth], rows.state.sequence
        ends = token in sequence.request.sampling.stop_token_ids or token in self._tokenizer.eos_tokens
        return not ends and bool(bits[token // 8] >> token % 8 & 1)

    def _allowed(self, constrained: list[_Rows], depth: int = 0) -> NDArray[np.uint8]:
        """Each sequence's bitmask after `depth` drafts: [len(constrained), a bit for each token]."""
        assert isinstance(self._tokenizer, LLTokenizer)
        words = llguidance.numpy.allocate_token_bitmask(len(constrained), self._tokenizer.vocab_size)
        matchers = [(rows.state.matcher, row) for row, rows in enumerate(constrained)]
        llguidance.numpy.fill_next_token_bitmask_par(self._executor, matchers, words)
        allowed = words.view(np.uint8)
        for bits, (state, _, drafts) in zip(allowed, constrained, strict=True):
            request = state.sequence.request
            if state.matcher.is_accepting():
                _allow(bits, request.sampling.stop_token_ids)
            state.filter.apply(bits, state.sequence.tokens, request.prompt_length, drafts[:depth])
        return allowed

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(_MASK_THREADS)

    def _fail(self, state: _MatcherState) -> None:
        cause = matcher_error(state.matcher) or "it allows no token"
        self._on_failure(state.sequence.request.id, RequestError(f"the grammar failed: {cause}"))


def _allow(bits: NDArray[np.uint8], tokens: Iterable[int]) -> None:
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
