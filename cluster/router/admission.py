"""Checks a client's request against the served model, and fills in its defaults."""

import asyncio
import random
from dataclasses import dataclass

from crossfeed.cluster.router.backend import ServedModel
from crossfeed.cluster.router.text import check_stop_strings
from crossfeed.cluster.router.tokenizer import Tokenizer
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.sampling import SamplingParams, check_token_ids
from crossfeed.proto.inference_pb2 import GenerateRequest, Sampling

# Up to here, tokenizing takes under half a millisecond, which is not worth a thread.
_INLINE_BYTES = 2048

# Fields that mean the same in `Sampling` and `SamplingParams`, which has their defaults.
_PLAIN_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logprobs",
)


@dataclass(frozen=True, slots=True)
class Job:
    """A request that passed every check."""

    model_name: str
    prompt: list[int]
    sampling: SamplingParams
    stop: tuple[str, ...]
    arrived: float  # on the clock of time.monotonic


async def admit(request: GenerateRequest, model: ServedModel, tokenizer: Tokenizer, arrived: float) -> Job:
    """Raises RequestError."""
    if request.model and request.model not in model.names:
        served = ", ".join(model.names)
        raise RequestError(f"model {request.model!r} is not served here; use {served}", ErrorCode.NOT_FOUND)
    check_stop_strings(request.sampling.stop)

    if request.HasField("tokens") or request.ByteSize() <= _INLINE_BYTES:
        prompt = _prompt_tokens(request, tokenizer, model.max_context)
    else:
        prompt = await asyncio.to_thread(_prompt_tokens, request, tokenizer, model.max_context)
    if not prompt:
        raise RequestError("the prompt is empty")
    max_tokens = _max_tokens(request.sampling, len(prompt), model.max_context)
    check_token_ids("the prompt", prompt, model.vocab_size)
    _refuse_placeholders(prompt, tokenizer)

    sampling = _sampling_params(request.sampling, max_tokens, model)
    sampling.check_vocabulary(model.vocab_size)
    return Job(request.model or model.names[0], prompt, sampling, tuple(request.sampling.stop), arrived)


def _prompt_tokens(request: GenerateRequest, tokenizer: Tokenizer, context: int) -> list[int]:
    if request.text:
        return tokenizer.encode(request.text, context)
    if messages := request.conversation.messages:
        if not all(message.role for message in messages):
            raise RequestError("every message needs a role")
        return tokenizer.encode_chat([{"role": m.role, "content": m.content} for m in messages], context)
    return request.tokens.ids[:]


def _refuse_placeholders(prompt: list[int], tokenizer: Tokenizer) -> None:
    for token_id, medium in tokenizer.placeholders.items():
        if token_id in prompt:
            raise RequestError(
                f"only text is served, but the prompt has the model's {medium} placeholder "
                f"{tokenizer.label(token_id)!r} (token {token_id})"
            )


def _max_tokens(asked: Sampling, prompt_length: int, max_context: int) -> int:
    room = max_context - prompt_length
    if room < 1:
        raise RequestError(
            f"the prompt has {prompt_length} tokens, which leaves no room for an answer "
            f"in the context of {max_context}"
        )
    if asked.max_tokens > room:
        raise RequestError(
            f"the prompt's {prompt_length} tokens and max_tokens of {asked.max_tokens} exceed "
            f"the context of {max_context}; max_tokens may be at most {room}"
        )
    return asked.max_tokens if asked.HasField("max_tokens") else room


def _sampling_params(asked: Sampling, max_tokens: int, model: ServedModel) -> SamplingParams:
    return SamplingParams(
        max_tokens=max_tokens,
        seed=asked.seed if asked.HasField("seed") else random.getrandbits(53),  # exact in any JSON reader
        logit_bias=dict(asked.logit_bias),
        stop_token_ids=frozenset(asked.stop_token_ids).union(() if asked.ignore_eos else model.eos_token_ids),
        **{field.name: value for field, value in asked.ListFields() if field.name in _PLAIN_FIELDS},
    )
