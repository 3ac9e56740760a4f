"""The body of POST /v1/completions, and its translation to the requests that gRPC takes."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb

MAX_CHOICES = 128  # prompts times n

# Fields of OpenAI's and vLLM's that are accepted only with the value that changes nothing.
_NEUTRAL: dict[str, object] = {
    "add_special_tokens": True,
    "bad_words": [],
    "best_of": 1,
    "echo": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "priority": 0,
    "response_format": {"type": "text"},
    "return_tokens_as_token_ids": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
}

# Found in the names that APIs give such fields and content parts: image_url, images, input_audio...
_MEDIA = re.compile("image|video|audio|multi_?modal")

_Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_TokenKey = Annotated[int, Field(strict=False, ge=-(2**63), lt=2**63)]  # JSON's keys are strings


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class _SamplingFields(_Strict):
    """Named as in `pb.Sampling`. Their ranges are checked on the path shared with gRPC."""

    max_tokens: _Int32 | None = 16
    temperature: float | None = None
    top_k: _Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[_TokenKey, float] | None = None
    seed: _Int64 | None = None
    logprobs: _Int32 | None = None
    stop: list[str] | None = None
    stop_token_ids: list[_Int64] | None = None
    ignore_eos: bool = False


class StreamOptions(_Strict):
    include_usage: bool = False


class CompletionRequest(_SamplingFields):
    model: str = ""
    prompt: Any  # see `_prompts`
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    user: str = ""  # names the caller, and asks for nothing

    def generate_requests(self) -> list[pb.GenerateRequest]:
        """One for each prompt."""
        prompts = _prompts(self.prompt)
        if len(prompts) * self.n > MAX_CHOICES:
            raise RequestError(f"{len(prompts)} prompts times n={self.n} exceed {MAX_CHOICES} choices")
        for name, texts in (("model", [self.model]), ("prompt", prompts), ("stop", self.stop or [])):
            _check_unicode(name, texts)
        sampling = pb.Sampling(**{name: getattr(self, name) for name in _SamplingFields.model_fields})
        return [
            pb.GenerateRequest(model=self.model, sampling=sampling, text=prompt)
            if isinstance(prompt, str)
            else pb.GenerateRequest(model=self.model, sampling=sampling, tokens=_token_ids(prompt))
            for prompt in prompts
        ]


def parse_completion_request(body: bytes) -> CompletionRequest:
    """Raises RequestError."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")

    # Null means "not given", except that a null max_tokens lifts the default of 16.
    fields = {name: value for name, value in fields.items() if value is not None or name == "max_tokens"}
    _refuse_media(fields)
    for name, neutral in _NEUTRAL.items():
        if fields.pop(name, neutral) != neutral:
            raise RequestError(f"{name} is not supported, except as {json.dumps(neutral)}")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]

    try:
        return CompletionRequest.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"])) or "the body"
        unknown = problem["type"] == "extra_forbidden"
        raise RequestError(f"{name} is not supported" if unknown else f"{name}: {problem['msg']}") from None


def _refuse_media(fields: dict[str, Any]) -> None:
    """Looks at every depth, since a content part may come in `prompt` or in a chat client's `messages`."""
    pending: list[object] = [fields]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            for name in (*value, value.get("type")):
                if isinstance(name, str) and _MEDIA.search(name):
                    raise RequestError(f"only text is served, but the request has {name!r}")
            pending += value.values()
        elif isinstance(value, list) and not {dict, list}.isdisjoint(map(type, value)):
            pending += value


def _prompts(prompt: object) -> list[str | list[Any]]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list):
        if not prompt or not isinstance(prompt[0], str | list):
            return [prompt]
        if all(isinstance(one, str | list) for one in prompt):
            return prompt
    raise RequestError("prompt must be text, a list of token ids, or a list of either")


def _token_ids(prompt: list[Any]) -> pb.TokenIds:
    if not set(map(type, prompt)) <= {int}:
        raise RequestError("a token id in prompt is not an integer")
    try:
        return pb.TokenIds(ids=prompt)
    except ValueError:
        raise RequestError("a token id in prompt is outside the vocabulary") from None


def _check_unicode(name: str, values: Iterable[object]) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer or protobuf accepts."""
    try:
        for value in values:
            if isinstance(value, str):
                value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} has a lone surrogate at character {error.start}") from None
