"""Checks a client's request against the served model, and fills in its defaults."""

import hashlib
import random
import time
from collections.abc import Sequence
from typing import Any

from crossfeed.cluster.router.frontend.backend import ChildRequest, ServedModel
from crossfeed.cluster.router.frontend.input_processor import InputProcessor
from crossfeed.cluster.router.frontend.job import REQUEST_ID, ParentRequest, Visit
from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.conversation import read_conversation
from crossfeed.cluster.tokenizer.chat.grammar import text_under, write_grammar
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat
from crossfeed.cluster.tokenizer.detokenizer import check_stop_strings
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.request import contains, extremes, pack
from crossfeed.core.protocol.sampling import (
    MAX_LOGIT_BIASES,
    MAX_STOP_TOKENS,
    SamplingParams,
    check_token_ids,
)
from crossfeed.proto import inference_pb2 as pb

ClientRequest = pb.GenerateRequest | pb.ChatRequest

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
    "prompt_logprobs",
)
_LATEST_TIME = 2**35  # well within what a date can hold
_COPIED_TOKENS_PER_BYTE = 32


def admission_work(request: ClientRequest, resume: pb.Resume | None = None) -> int:
    """As `offload` counts it. Token ids are only copied."""
    size = resume.ByteSize() if resume else 0
    if isinstance(request, pb.GenerateRequest) and request.HasField("tokens"):
        size += request.sampling.ByteSize() + request.constraint.ByteSize() + len(request.cache_salt)
        return size + len(request.tokens.ids) // _COPIED_TOKENS_PER_BYTE
    return size + request.ByteSize()


def admit(
    request: ClientRequest, resume: pb.Resume | None, model: ServedModel, side: InputProcessor, visit: Visit
) -> ParentRequest:
    """Raises RequestError. Its time grows with the request, and it leaves the grammar to be compiled."""
    asked = request.sampling
    count = asked.n if asked.HasField("n") else 1
    _check_sizes(request, count)
    origin = _resumed_origin(resume, count) if resume else _new_origin(asked, model, visit)

    prompt, form = read_prompt(request, side.tokenizer, model, origin.created)
    if not prompt:
        raise RequestError("the prompt is empty")
    _refuse_placeholders(prompt, side.tokenizer)
    settings = side.defaults | {
        field.name: value for field, value in asked.ListFields() if field.name in _PLAIN_FIELDS
    }
    settings["max_tokens"] = _max_tokens(asked, side.defaults, len(prompt), model.max_context)
    if resume:
        settings["prompt_logprobs"] = None
    sampling = SamplingParams(
        **settings,
        seed=origin.seed,
        logit_bias=dict(asked.logit_bias),
        stop_token_ids=frozenset(asked.stop_token_ids).union(() if asked.ignore_eos else model.eos_token_ids),
        grammar=write_grammar(form, request.constraint),
    )
    sampling.check_vocabulary(model.vocab_size)
    if sampling.grammar and asked.ignore_eos:
        raise RequestError(
            "ignore_eos cannot be combined with structured output, or with required or strict tools"
        )

    choices = resume.choices if resume else [pb.Progress()] * count
    for progress in choices:
        limits.check_count("tokens of a resumed choice", len(progress.token_ids), sampling.max_tokens)
        _check_vocabulary("a resumed choice", progress.token_ids, model)
    origin.cached_tokens = min(max(origin.cached_tokens, 0), len(prompt))
    order = ChildRequest(
        model.id,
        prompt,
        sampling,
        priority=request.priority,
        deadline=visit.deadline,
        cache_salt=hashlib.sha256(request.cache_salt.encode()).digest() if request.cache_salt else b"",
        request_id=origin.request_id,
        seeded=asked.HasField("seed"),
    )
    return ParentRequest(
        request.model or model.names[0], side.tokenizer, origin, order, choices, tuple(asked.stop), form
    )


def read_prompt(
    request: ClientRequest, tokenizer: Tokenizer, model: ServedModel, now: float
) -> tuple[Sequence[int], OutputFormat]:
    """Its tokens, and what may follow them."""
    text = text_under(request.constraint)
    tokens: Sequence[int]
    if isinstance(request, pb.ChatRequest):
        conversation = read_conversation(request)
        rendered = tokenizer.chat.render(conversation, now)
        tokens = tokenizer.encode_rendered(rendered, model.max_context)
        form = tokenizer.chat.reply_form(conversation, rendered, text)
    elif request.text:
        tokens, form = tokenizer.encode(request.text, model.max_context), OutputFormat(text=text)
    else:
        _room(len(request.tokens.ids), model.max_context)  # before millions of them are copied
        tokens, form = request.tokens.ids, OutputFormat(text=text)
    _check_vocabulary("the prompt", tokens, model)  # first, since packing cuts an id to 32 bits
    return pack(tokens), form


def _check_sizes(request: ClientRequest, count: int) -> None:
    if not 1 <= count <= limits.CHOICES:
        raise RequestError(f"n must be between 1 and {limits.CHOICES}, not {count}")
    check_stop_strings(request.sampling.stop)
    limits.check_count("stop_token_ids", len(request.sampling.stop_token_ids), MAX_STOP_TOKENS)
    limits.check_count("logit_bias entries", len(request.sampling.logit_bias), MAX_LOGIT_BIASES)
    limits.check_count("characters in cache_salt", len(request.cache_salt), limits.SALT_CHARACTERS)


def _new_origin(asked: pb.Sampling, model: ServedModel, visit: Visit) -> pb.Origin:
    seed = asked.seed if asked.HasField("seed") else random.getrandbits(53)  # exact in any JSON reader
    return pb.Origin(request_id=visit.request_id, model_id=model.id, seed=seed, created=int(time.time()))


def _resumed_origin(resume: pb.Resume, count: int) -> pb.Origin:
    if not (REQUEST_ID.fullmatch(resume.origin.request_id) and 0 < resume.origin.created < _LATEST_TIME):
        raise RequestError("resume needs the origin that the stream's first message had")
    if len(resume.choices) != count:
        raise RequestError(f"resume needs the progress of {count} choices, not {len(resume.choices)}")
    return resume.origin


def _check_vocabulary(where: str, token_ids: Sequence[int], model: ServedModel) -> None:
    check_token_ids(where, extremes(token_ids), model.vocab_size)


def _refuse_placeholders(prompt: Sequence[int], tokenizer: Tokenizer) -> None:
    for token_id, medium in tokenizer.placeholders.items():
        if contains(prompt, token_id):
            raise RequestError(
                f"only text is served, but the prompt has the model's {medium} placeholder "
                f"{tokenizer.label(token_id)!r} (token {token_id})"
            )


def _room(prompt_length: int, max_context: int) -> int:
    if prompt_length >= max_context:
        raise RequestError(
            f"the prompt has {prompt_length} tokens, which leaves no room for an answer "
            f"in the context of {max_context}"
        )
    return max_context - prompt_length


def _max_tokens(asked: pb.Sampling, defaults: dict[str, Any], prompt_length: int, max_context: int) -> int:
    room = _room(prompt_length, max_context)
    if asked.HasField("max_tokens") and asked.max_tokens < 1:
        raise RequestError(f"max_tokens must be at least 1, not {asked.max_tokens}")
    if asked.max_tokens > room:
        raise RequestError(
            f"the prompt's {prompt_length} tokens and max_tokens of {asked.max_tokens} exceed "
            f"the context of {max_context}; max_tokens may be at most {room}"
        )
    return (
        asked.max_tokens if asked.HasField("max_tokens") else min(room, int(defaults.get("max_tokens", room)))
    )
