"""Sampling parameters and stop conditions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from crossfeed.core.errors import RequestError

MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 1024
MAX_ALLOWED_TOKENS = 1024
MAX_BAD_WORD_TOKENS = 4096  # in all words

# Below this, dividing by the temperature overflows, and sampling is greedy in all but name.
GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """A request's sampling parameters. They are validated when built, so that no value can break a batch."""

    max_tokens: int
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 or -1: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    stop_token_ids: frozenset[int] = frozenset()  # end-of-sequence tokens included
    prompt_logprobs: int | None = None  # like `logprobs`, for each prompt token after the first
    # In llguidance's format. It constrains the output from its first token, and ends it with a stop token.
    grammar: str = ""
    min_tokens: int = 0  # that precede a stop token
    allowed_token_ids: frozenset[int] = frozenset()  # empty: all
    bad_words: tuple[tuple[int, ...], ...] = ()  # token sequences that the output may not complete

    def __post_init__(self) -> None:
        _check_range("max_tokens", self.max_tokens, 1, 2**31 - 1)
        _check_range("seed", self.seed, -(2**63), 2**63 - 1)
        _check_range("temperature", self.temperature, 0, 100)
        _check_range("top_k", self.top_k, -1, 2**31 - 1)
        _check_range("top_p", self.top_p, 0, 1)
        _check_range("min_p", self.min_p, 0, 1)
        _check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        _check_range("presence_penalty", self.presence_penalty, -2, 2)
        _check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        _check_range("logprobs", self.logprobs or 0, 0, MAX_LOGPROBS)
        _check_range("prompt_logprobs", self.prompt_logprobs or 0, 0, MAX_LOGPROBS)
        _check_range("the number of stop_token_ids", len(self.stop_token_ids), 0, MAX_STOP_TOKENS)
        _check_range("the number of logit_bias entries", len(self.logit_bias), 0, MAX_LOGIT_BIASES)
        _check_range("min_tokens", self.min_tokens, 0, 2**31 - 1)
        _check_range("the number of allowed_token_ids", len(self.allowed_token_ids), 0, MAX_ALLOWED_TOKENS)
        _check_range(
            "the number of tokens in bad_words", sum(map(len, self.bad_words)), 0, MAX_BAD_WORD_TOKENS
        )
        if not all(self.bad_words):
            raise RequestError("an entry of bad_words has no tokens")
        if self.allowed_token_ids and self.grammar:
            raise RequestError(
                "allowed_token_ids cannot be combined with structured output, constrained tools or a reasoning budget"
            )
        for token, bias in self.logit_bias.items():
            _check_range(f"logit_bias[{token}]", bias, -100, 100)

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def truncates(self) -> bool:
        """Whether a filter, such as top-k or top-p, drops tokens before the draw."""
        return not self.greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def needs_bitmask(self) -> bool:
        """Whether each token is sampled under a bitmask, which the host computes from the tokens before it."""
        return bool(self.grammar or self.allowed_token_ids or self.bad_words)

    def check_vocabulary(self, vocab_size: int) -> None:
        check_token_ids("logit_bias", self.logit_bias, vocab_size)
        check_token_ids("stop_token_ids", self.stop_token_ids, vocab_size)
        check_token_ids("allowed_token_ids", self.allowed_token_ids, vocab_size)
        check_token_ids("bad_words", chain.from_iterable(self.bad_words), vocab_size)


def check_token_ids(where: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token in token_ids:
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"token id {token} in {where} is outside the vocabulary (0 to {vocab_size - 1})"
            )


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails both comparisons
        raise RequestError(f"{name} must be between {low} and {high}, not {value}")
