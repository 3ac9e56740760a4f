"""Validates and tokenizes a client's prompts, and makes the child requests."""

import random
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from crossfeed.cluster.router.frontend.grammar_checker import GrammarChecker
from crossfeed.cluster.router.frontend.parent_request import REQUEST_ID, ParentRequest
from crossfeed.cluster.router.frontend.sampling_params import (
    bad_word_tokens,
    build_sampling_params,
    room_for_output,
)
from crossfeed.cluster.router.policy.replica_registry import ServedModel
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.conversation import read_conversation
from crossfeed.cluster.tokenizer.chat.grammar import text_constraint_of
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat
from crossfeed.cluster.tokenizer.detokenizer import check_stop_strings
from crossfeed.cluster.tokenizer.generation_config import generation_defaults
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import ContextLengthError, RequestError
from crossfeed.core.protocol.request import contains, extremes, pack
from crossfeed.core.protocol.sampling import (
    MAX_ALLOWED_TOKENS,
    MAX_LOGIT_BIASES,
    MAX_STOP_TOKENS,
    check_token_ids,
)
from crossfeed.proto import inference_pb2 as pb

# A prompt with its options, as every API gives it. The inputs of one call differ only in the prompt.
PromptInput = pb.GenerateRequest | pb.ChatRequest

_MAX_TIMESTAMP = 2**35  # well within what a date can hold
_COPIED_TOKENS_PER_BYTE = 32
_BYTES_PER_BAD_WORD = 256  # each is tokenized twice


class InputProcessor:
    """Holds what a router loads of a checkpoint. Its methods take the model again, as its context may change."""

    def __init__(self, model: ServedModel) -> None:
        """Raises SetupError."""
        self._defaults = generation_defaults(model.folder)
        self.tokenizer = Tokenizer(model.folder, model.vocab_size, model.eos_token_ids)
        self.grammar_checker = GrammarChecker(model)

    def process(self, parent: ParentRequest, inputs: Sequence[PromptInput], model: ServedModel) -> None:
        """Fills in the parent and its children, or raises RequestError. The grammar is left to be compiled."""
        options, resume = inputs[0], parent.resume
        n = options.sampling.n if options.sampling.HasField("n") else 1
        _check_sizes(options, n)
        origin = _resumed_origin(resume, n) if resume else _new_origin(options.sampling, model, parent)
        seeded = options.sampling.HasField("seed")
        salt = parent.caller.cache_salt(options.cache_salt)
        bad_words = bad_word_tokens(self.tokenizer, options.sampling.bad_words)

        children: list[ChildRequest] = []
        for each in inputs:
            prompt, parent.output_format = self.tokenize(each, model, origin.created)
            self._check_prompt(prompt)
            sampling = build_sampling_params(
                each, self._defaults, parent.output_format, len(prompt), bad_words, model
            )
            for choice in range(n):
                output_ids = resume.choices[choice].token_ids if resume else ()
                limits.check_count("tokens of a resumed choice", len(output_ids), sampling.max_tokens)
                _check_vocabulary("a resumed choice", output_ids, model)
                # Equal seeds give equal outputs, so only a client's own seed is used again for another prompt.
                seed = (origin.seed + (choice if seeded else len(children)) + 2**63) % 2**64 - 2**63
                prompt_logprobs = None if choice or resume else sampling.prompt_logprobs
                child = ChildRequest(
                    model.id,
                    prompt,
                    replace(sampling, seed=seed, prompt_logprobs=prompt_logprobs),
                    output_ids=list(output_ids),
                    priority=options.priority,
                    deadline=parent.deadline,
                    cache_salt=salt,
                    request_id=origin.request_id,
                    index=len(children),
                    seeded=seeded,
                    siblings=children,
                    tenant=parent.caller.tenant,
                )
                children.append(child)
        parent.request_id, parent.origin = origin.request_id, origin
        parent.model_name, parent.tokenizer = options.model or model.names[0], self.tokenizer
        parent.stop, parent.n, parent.children = tuple(options.sampling.stop), n, children
        parent.includes_stop = options.sampling.include_stop_str_in_output
        parent.skips_special_tokens = _true_unless_given(options.sampling, "skip_special_tokens")

    def tokenize(
        self, request: PromptInput, model: ServedModel, now: float, may_overflow: bool = False
    ) -> tuple[Sequence[int], OutputFormat]:
        """Returns the prompt's tokens, and the format of the output that follows them."""
        kept = _tokens_to_keep(request, model.max_context)
        limit = (
            max(model.max_context, limits.OVERLONG_PROMPT_TOKENS)
            if kept or may_overflow
            else model.max_context
        )
        try:
            tokens, output_format = self._encode(request, now, limit)
        except ContextLengthError:
            if limit == model.max_context:
                raise
            raise ContextLengthError(
                model.max_context,
                f"the prompt is too long even to count or truncate: the limit is {limit} tokens",
            ) from None
        _check_vocabulary("the prompt", tokens, model)  # first, since packing cuts an id to 32 bits
        return pack(tokens)[-kept:], output_format

    def _encode(self, request: PromptInput, now: float, limit: int) -> tuple[Sequence[int], OutputFormat]:
        tokenizer, text = self.tokenizer, text_constraint_of(request.constraint)
        if isinstance(request, pb.ChatRequest):
            conversation = read_conversation(request)
            tokens, rendered = tokenizer.encode_chat(conversation, now, limit)
            if request.add_special_tokens:
                tokens = tokenizer.with_special_tokens(tokens)
            return tokens, tokenizer.chat.output_format(conversation, rendered, text)
        if request.text:
            adds_special_tokens = _true_unless_given(request, "add_special_tokens")
            return tokenizer.encode(request.text, limit, adds_special_tokens), OutputFormat(text=text)
        room_for_output(len(request.tokens.ids), limit)  # before millions of them are copied
        return request.tokens.ids, OutputFormat(text=text)

    def _check_prompt(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise RequestError("the prompt is empty")
        for token_id, modality in self.tokenizer.placeholders.items():
            if contains(prompt, token_id):
                raise RequestError(
                    f"only text is served, but the prompt has the model's {modality} placeholder "
                    f"{self.tokenizer.label(token_id)!r} (token {token_id})"
                )


def input_bytes(inputs: Sequence[PromptInput], resume: pb.Resume | None) -> int:
    """The work of `InputProcessor.process`, as `run_in_thread_if_large` counts it. Token ids are only copied."""
    size = resume.ByteSize() if resume else 0
    size += _BYTES_PER_BAD_WORD * len(inputs[0].sampling.bad_words)
    for each in inputs:
        size += each.sampling.ByteSize() * max(each.sampling.n, 0)  # every choice's copy is validated
        if isinstance(each, pb.GenerateRequest) and each.HasField("tokens"):
            size += each.sampling.ByteSize() + each.constraint.ByteSize() + len(each.cache_salt)
            size += len(each.tokens.ids) // _COPIED_TOKENS_PER_BYTE
        else:
            size += each.ByteSize()
    return size


def _check_sizes(request: PromptInput, n: int) -> None:
    if not 1 <= n <= limits.CHOICES:
        raise RequestError(f"n must be between 1 and {limits.CHOICES}, not {n}")
    check_stop_strings(request.sampling.stop)
    limits.check_count("stop_token_ids", len(request.sampling.stop_token_ids), MAX_STOP_TOKENS)
    limits.check_count("allowed_token_ids", len(request.sampling.allowed_token_ids), MAX_ALLOWED_TOKENS)
    limits.check_count("logit_bias entries", len(request.sampling.logit_bias), MAX_LOGIT_BIASES)
    limits.check_count("characters in cache_salt", len(request.cache_salt), limits.SALT_CHARACTERS)


def _true_unless_given(message: Any, name: str) -> bool:
    return bool(getattr(message, name) or not message.HasField(name))


def _tokens_to_keep(request: PromptInput, max_context: int) -> int:
    """How many of the prompt's last tokens to keep, or 0 for all."""
    kept = request.truncate_prompt_tokens
    if kept == -1:
        max_tokens = request.sampling.max_tokens
        # One that leaves the prompt no room is clamped or refused later.
        return max(max_context - (max_tokens if 0 < max_tokens < max_context else 1), 1)
    if kept < 1 and request.HasField("truncate_prompt_tokens"):
        raise RequestError(f"truncate_prompt_tokens must be -1, or at least 1, not {kept}")
    return kept


def _new_origin(given: pb.Sampling, model: ServedModel, parent: ParentRequest) -> pb.Origin:
    seed = given.seed if given.HasField("seed") else random.getrandbits(53)  # exact in any JSON reader
    return pb.Origin(request_id=parent.request_id, model_id=model.id, seed=seed, created=int(time.time()))


def _resumed_origin(resume: pb.Resume, n: int) -> pb.Origin:
    if not (REQUEST_ID.fullmatch(resume.origin.request_id) and 0 < resume.origin.created < _MAX_TIMESTAMP):
        raise RequestError("resume needs the origin that the stream's first message had")
    if len(resume.choices) != n:
        raise RequestError(f"resume needs the progress of {n} choices, not {len(resume.choices)}")
    return resume.origin


def _check_vocabulary(where: str, token_ids: Sequence[int], model: ServedModel) -> None:
    check_token_ids(where, extremes(token_ids), model.vocab_size)
