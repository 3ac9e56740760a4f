"""Constrains vLLM's sampling: to a grammar and a `TokenFilter`, and to replay an earlier attempt's output."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum, auto
from itertools import takewhile
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.torch import allocate_token_bitmask, fill_next_token_bitmask
from torch import Tensor
from vllm.v1.engine.core import EngineCore
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.grammar import LIMITS, load_tokenizer, matcher_error
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.protocol.token_filter import TokenFilter


class _TokenState(Enum):
    UNMATCHED = auto()
    MATCHED = auto()
    ENDED = auto()


class TokenConstraint(StructuredOutputGrammar):
    """First forces the `replay` tokens. From there on the matcher and the filter, if any, constrain the output."""

    def __init__(
        self,
        replay: Sequence[int],
        matcher: LLMatcher | None,
        eos: Sequence[int],
        token_filter: TokenFilter | None,
        in_prompt: Sequence[int],
    ) -> None:
        """`in_prompt` is the start of the output, which vLLM takes for a part of the prompt."""
        self._replay, self._matcher, self._eos, self._filter = replay, matcher, eos, token_filter
        # After a rollback, llguidance may return a rejected draft's cached mask. This copy computes no mask.
        self._uncached = matcher and matcher.deep_copy()
        self._states: list[_TokenState] = []
        self._output = list(in_prompt)

    @property
    def error(self) -> str:
        return matcher_error(self._matcher) if self._matcher else ""

    def is_terminated(self) -> bool:
        if len(self._states) < len(self._replay):
            return False
        if self._matcher is None:
            return self._filter is None
        return self._states[-1:] == [_TokenState.ENDED]

    def fill_bitmask(self, bitmask: Tensor, batch_index: int) -> None:
        """bitmask: [rows, vocabulary / 32], with a set bit for each token that is allowed."""
        if len(self._states) < len(self._replay):
            word, bit = divmod(self._replay[len(self._states)], 32)
            bitmask[batch_index].zero_().numpy().view(np.uint32)[word] = 1 << bit
            return
        if self._matcher:
            fill_next_token_bitmask(self._matcher, bitmask, batch_index)
        else:
            bitmask[batch_index].fill_(-1)
        if self._filter:
            self._filter.apply(bitmask[batch_index].numpy().view(np.uint8), self._output, 0)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return all(map(self._take, tokens))

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """The drafts that may follow. vLLM pads them with -1, and logs an error for any after the end."""
        valid = list(
            takewhile(lambda token: token >= 0 and not self.is_terminated() and self._take(token), tokens)
        )
        self.rollback(len(valid))
        return valid

    def rollback(self, num_tokens: int) -> None:
        matched = sum(self._states.pop() is _TokenState.MATCHED for _ in range(num_tokens))
        del self._output[len(self._output) - num_tokens :]
        if matched and self._uncached:
            self._uncached.rollback(matched)
            self._matcher = self._uncached.deep_copy()

    def reset(self) -> None:
        self.rollback(len(self._states))

    def _take(self, token: int) -> bool:
        position = len(self._states)
        if position < len(self._replay):
            state, allowed = _TokenState.UNMATCHED, token == self._replay[position]
        elif self._matcher is None or self.is_terminated():
            state, allowed = _TokenState.ENDED, True
        elif token in self._eos:
            state, allowed = _TokenState.ENDED, self._matcher.is_accepting() and not self._matcher.is_error()
        else:
            state, allowed = _TokenState.MATCHED, self._matcher.try_consume_tokens([token]) == 1
        if allowed:
            if state is _TokenState.MATCHED and self._uncached:
                self._uncached.consume_token(token)
            self._states.append(state)
            self._output.append(token)
        return allowed


class ConstraintBackend:
    """Replaces vLLM's structured output backends. It compiles off the engine's thread, since that can take seconds."""

    def __init__(self, core: EngineCore, folder: Path, eos: Sequence[int]) -> None:
        self._vocab_size: int = core.vllm_config.model_config.get_vocab_size()
        try:
            self._tokenizer: LLTokenizer | str = load_tokenizer(folder, self._vocab_size, eos)
        except RequestError as error:
            self._tokenizer = str(error)  # only requests with a grammar need it
        self._threads = ThreadPoolExecutor(2, "grammar")
        core.structured_output_manager.grammar_init = lambda request: None
        core.structured_output_manager.backend = self

    def allocate_token_bitmask(self, rows: int) -> Tensor:
        """vLLM 0.32 asks its back end for this."""
        return allocate_token_bitmask(rows, self._vocab_size)

    def start(
        self, sampling: SamplingParams, prior_output: Sequence[int], replays: bool
    ) -> Future[TokenConstraint]:
        """Compiles in the background. `prior_output` is what earlier attempts generated."""
        return self._threads.submit(self._build, sampling, prior_output, replays)

    def _build(self, sampling: SamplingParams, prior_output: Sequence[int], replays: bool) -> TokenConstraint:
        replay, in_prompt = (prior_output, ()) if replays else ((), prior_output)
        filters = sampling.allowed_token_ids or sampling.bad_words or sampling.min_tokens
        token_filter = TokenFilter(sampling) if filters else None
        if not sampling.grammar:
            return TokenConstraint(replay, None, (), token_filter, in_prompt)
        if isinstance(self._tokenizer, str):
            raise RequestError(self._tokenizer)
        eos = self._tokenizer.eos_tokens
        matcher = LLMatcher(self._tokenizer, sampling.grammar, log_level=0, limits=LIMITS)
        before_eos = list(takewhile(lambda token: token not in eos, prior_output))
        if not matcher.consume_tokens(before_eos) or matcher.is_error():
            raise RequestError(matcher_error(matcher))
        has_ended = len(before_eos) < len(prior_output)
        return TokenConstraint(replay, None if has_ended else matcher, eos, token_filter, in_prompt)
