"""POST /v1/completions."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

from crossfeed.cluster.router.api.openai.body import CommonBody
from crossfeed.cluster.router.api.openai.response_builder import Json, ResponseBuilder, finite
from crossfeed.cluster.router.api.request_body import (
    Int32,
    JsonObject,
    as_text,
    refuse_media_parts,
)
from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.router.policy.request import ChildRequest
from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.detokenizer import Detokenizer
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.events import Logprobs
from crossfeed.proto import inference_pb2 as pb

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(CommonBody):
    NEUTRAL: ClassVar[dict[str, object]] = CommonBody.NEUTRAL | {"suffix": ""}
    COPIES: ClassVar[str] = "the options times the prompts"

    prompt: Any  # see `_prompts`
    max_tokens: Int32 | None = None
    logprobs: Int32 | None = None
    echo: bool = False

    @classmethod
    def prepare(cls, fields: JsonObject) -> JsonObject:
        """A null max_tokens lifts the default."""
        return {"max_tokens": _DEFAULT_MAX_TOKENS, **fields}

    @property
    def repeats_prompt(self) -> bool:
        return self.echo or self.return_token_ids or self.prompt_logprobs is not None

    @property
    def only_echoes(self) -> bool:
        """Whether no tokens are asked for, as by evaluation tools. One is computed all the same, and dropped."""
        return self.echo and self.max_tokens == 0

    @cached_property
    def copied_bytes(self) -> int:
        copies = min(len(_prompts(self.prompt)), limits.CHOICES) - 1
        return copies and copies * pb.GenerateRequest(**self.request_fields()).ByteSize()

    def inputs(self) -> list[pb.GenerateRequest]:
        prompts = _prompts(self.prompt)
        if len(prompts) * self.n > limits.CHOICES:
            raise RequestError(
                f"{len(prompts)} prompts times n={self.n} exceed {limits.CHOICES} choices", param="n"
            )
        echoed = self.logprobs if self.echo else None
        if len({echoed, self.prompt_logprobs} - {None}) > 1:
            raise RequestError("with echo, prompt_logprobs must equal logprobs", param="prompt_logprobs")
        shared = self.request_fields(
            max_tokens=1 if self.only_echoes else self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs if echoed is None else echoed,
        )
        return [
            pb.GenerateRequest(**shared, text=as_text(prompt))
            if isinstance(prompt, str)
            else pb.GenerateRequest(**shared, tokens=_token_ids(prompt))
            for prompt in prompts
        ]

    def response_builder(self, parent: ParentRequest) -> ResponseBuilder:
        return _Completion(self, parent)


class _Completion(ResponseBuilder):
    ID_PREFIX = "cmpl-"
    OBJECTS = ("text_completion", "text_completion")

    def __init__(self, body: CompletionBody, parent: ParentRequest) -> None:
        super().__init__(parent, body.stream, body.return_token_ids)
        self._body = body
        self._prompt_logprobs: dict[int, Sequence[Logprobs]] = {}  # by the prompt's number
        self._echoed: dict[int, int] = {}  # characters, by choice
        self._echoes = body.echo

    def choice(self, chunk: OutputChunk) -> Json:
        number = chunk.index // self._body.n
        if chunk.prompt_logprobs is not None:
            self._prompt_logprobs[number] = chunk.prompt_logprobs
        choice = super().choice(chunk)
        if self._body.prompt_logprobs is not None:
            request = self._parent.children[chunk.index]
            choice["prompt_logprobs"] = self._format_prompt_logprobs(request, self._prompt_logprobs[number])
        return choice

    def _content(self, request: ChildRequest, chunk: OutputChunk, is_first: bool) -> Json:
        if self._body.only_echoes:
            chunk.text, chunk.token_ids, chunk.logprobs, chunk.text_offsets = "", [], [], []
            if chunk.summary:
                chunk.summary.finish_reason = pb.FINISH_REASON_LENGTH
        text, offsets = self._echo(request, chunk) if is_first and self._body.echo else ("", [])
        if self._body.logprobs is None:
            return {"text": text + chunk.text, "logprobs": None}
        entries: list[Logprobs | None] = (
            [None, *self._prompt_logprobs[chunk.index // self._body.n]] if offsets else []
        )
        token_ids = [*request.prompt, *chunk.token_ids] if offsets else chunk.token_ids
        offsets += [self._echoed.get(chunk.index, 0) + offset for offset in chunk.text_offsets]
        logprobs = _logprobs(self._parent.tokenizer, token_ids, [*entries, *chunk.logprobs])
        return {"text": text + chunk.text, "logprobs": {**logprobs, "text_offset": offsets}}

    def _echo(self, request: ChildRequest, chunk: OutputChunk) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts."""
        tokenizer = self._parent.tokenizer
        detokenizer = Detokenizer(tokenizer, [])
        pieces = [detokenizer.push(t) if tokenizer.piece(t) else tokenizer.label(t) for t in request.prompt]
        text, given = "".join(pieces), _prompts(self._body.prompt)[chunk.index // self._body.n]
        # What the tokenizer put before a text is not the caller's.
        added = len(text) - len(given) if isinstance(given, str) and text.endswith(given) else 0
        self._echoed[chunk.index] = len(text) - added
        return text[added:], [max(start, 0) for start in accumulate(map(len, pieces[:-1]), initial=-added)]


def _logprobs(tokenizer: Tokenizer, token_ids: list[int], entries: list[Logprobs | None]) -> Json:
    """Formats logprobs. A prompt's first token has None."""

    def key(token_id: int) -> str:
        # Tokens without a text of their own would overwrite each other in `top_logprobs`.
        label = tokenizer.label(token_id)
        return label if label and "\ufffd" not in label else f"token_id:{token_id}"

    return {
        "tokens": [key(token_id) for token_id in token_ids],
        "token_logprobs": [entry and finite(entry.chosen) for entry in entries],
        "top_logprobs": [
            entry
            and {key(token): finite(logprob) for token, logprob in (*entry.top, (token_id, entry.chosen))}
            for token_id, entry in zip(token_ids, entries, strict=True)
        ],
    }


def _prompts(prompt: object) -> list[str | list[Any]]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list):
        if not prompt or not isinstance(prompt[0], str | list | dict):
            return [prompt]
        if set(map(type, prompt)) <= {str, list}:
            return prompt
    refuse_media_parts(prompt)
    raise RequestError("prompt must be text, a list of token ids, or a list of either", param="prompt")


def _token_ids(prompt: list[Any]) -> pb.TokenIds:
    if not set(map(type, prompt)) <= {int}:
        raise RequestError("a token id in prompt is not an integer", param="prompt")
    try:
        return pb.TokenIds(ids=prompt)
    except ValueError:
        raise RequestError("a token id in prompt is outside the vocabulary", param="prompt") from None
