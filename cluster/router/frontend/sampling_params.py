"""Turns a request's sampling options into the engine's SamplingParams, with the checkpoint's defaults."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from crossfeed.cluster.router.policy.replica_registry import ServedModel
from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.grammar import build_grammar
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import ContextLengthError, RequestError
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.proto import inference_pb2 as pb

BadWords = tuple[tuple[int, ...], ...]

# Fields that mean the same in `pb.Sampling` and `SamplingParams`, which has their defaults.
_PLAIN_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logprobs",
    "prompt_logprobs",
    "min_tokens",
)


def build_sampling_params(
    request: pb.GenerateRequest | pb.ChatRequest,
    defaults: dict[str, Any],
    output_format: OutputFormat,
    prompt_length: int,
    bad_words: BadWords,
    model: ServedModel,
) -> SamplingParams:
    """`defaults` are the checkpoint's. Raises RequestError."""
    given = request.sampling
    settings = defaults | {
        field.name: value for field, value in given.ListFields() if field.name in _PLAIN_FIELDS
    }
    settings["max_tokens"] = _max_tokens(given, defaults, prompt_length, model.max_context)
    if given.min_tokens > settings["max_tokens"]:
        raise RequestError(f"min_tokens of {given.min_tokens} exceeds max_tokens of {settings['max_tokens']}")
    if (output_format.reasoning_budget or 0) >= settings[
        "max_tokens"
    ]:  # it cannot bind, so it needs no grammar
        output_format = replace(output_format, reasoning_budget=None)
    eos_token_ids = () if given.ignore_eos else model.eos_token_ids
    sampling = SamplingParams(
        **settings,
        logit_bias=dict(given.logit_bias),
        stop_token_ids=frozenset(given.stop_token_ids).union(eos_token_ids),
        grammar=build_grammar(output_format, request.constraint, model.eos_token_ids),
        allowed_token_ids=frozenset(given.allowed_token_ids),
        bad_words=bad_words,
    )
    sampling.check_vocabulary(model.vocab_size)
    if sampling.grammar and given.ignore_eos:
        raise RequestError(
            "ignore_eos cannot be combined with structured output, constrained tools or a reasoning budget"
        )
    return sampling


def bad_word_tokens(tokenizer: Tokenizer, words: Sequence[str]) -> BadWords:
    """Each word's tokens, at the start of a text and after a space."""
    limits.check_count("bad_words", len(words), limits.BAD_WORDS)
    if not all(word.strip() and len(word) <= limits.STOP_CHARACTERS for word in words):
        raise RequestError(
            f"each of bad_words must have 1 to {limits.STOP_CHARACTERS} characters, not all spaces"
        )
    spellings = (space + word.lstrip() for word in words for space in ("", " "))
    return tuple({tuple(tokenizer.encode(text, add_special_tokens=False)) for text in spellings})


def room_for_output(prompt_length: int, max_context: int) -> int:
    if prompt_length >= max_context:
        raise ContextLengthError(
            max_context, f"the prompt has {prompt_length} tokens, which leaves no room for output"
        )
    return max_context - prompt_length


def _max_tokens(given: pb.Sampling, defaults: dict[str, Any], prompt_length: int, max_context: int) -> int:
    room = room_for_output(prompt_length, max_context)
    if not given.HasField("max_tokens"):
        return min(room, int(defaults.get("max_tokens", room)))
    if given.max_tokens < 1:
        raise RequestError(f"max_tokens must be at least 1, not {given.max_tokens}")
    if given.max_tokens > room and not given.clamp_max_tokens:
        raise ContextLengthError(
            max_context,
            f"the prompt has {prompt_length} tokens and max_tokens is {given.max_tokens}; "
            f"max_tokens may be at most {room}",
        )
    return min(given.max_tokens, room)
