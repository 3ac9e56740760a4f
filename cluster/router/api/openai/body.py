"""What the bodies of a completion and a chat completion have in common."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from crossfeed.cluster.router.api.openai.response_builder import ResponseBuilder
from crossfeed.cluster.router.api.request_body import Int32, JsonObject, SamplingBody, Strict, Whole, as_text
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb

_Choices = Annotated[list[str], Field(max_length=limits.ALTERNATIVES, fail_fast=True)]
# The fields that constrain the output, under vLLM's older names and SGLang's, and their kinds in `pb.Constraint`.
_CONSTRAINT_FIELDS = {
    **dict.fromkeys(("guided_json", "json_schema"), "json_schema"),
    **dict.fromkeys(("guided_regex", "regex"), "regex"),
    **dict.fromkeys(("guided_grammar", "ebnf"), "grammar"),
    "guided_choice": "choice",
}
_ANY_OBJECT = {"type": "object"}


class _StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # a hint


class _NamedSchema(Strict):
    name: str = ""
    description: str = ""
    definition: JsonObject = Field(alias="schema")
    strict: bool = True  # it always is


class _ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StructuredOutputs(Strict):
    """vLLM's names."""

    json_schema: JsonObject | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    json_object: bool = False


class CommonBody(SamplingBody):
    NEUTRAL: ClassVar[dict[str, object]] = {
        "best_of": 1,
        "length_penalty": 1,
        "return_tokens_as_token_ids": False,
        "spaces_between_special_tokens": True,
        "truncation_side": "left",
        "use_beam_search": False,
    }
    HINTS: ClassVar[frozenset[str]] = SamplingBody.HINTS | {"guided_decoding_backend"}

    n: Whole = Field(default=1, ge=1, le=limits.CHOICES)
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    prompt_logprobs: Int32 | None = None
    no_stop_trim: bool = False  # SGLang's name for include_stop_str_in_output
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs = _StructuredOutputs.model_validate({})
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    json_schema: JsonObject | str | None = None
    regex: str | None = None
    ebnf: str | None = None

    @property
    def repeats_prompt(self) -> bool:
        """Whether each choice of the answer has the prompt."""
        return self.return_token_ids

    @property
    def renamed(self) -> dict[str, str]:
        return {"response_format": next(iter(self._constraint_fields()), "response_format")}

    @abstractmethod
    def response_builder(self, parent: ParentRequest) -> ResponseBuilder: ...

    def request_fields(self, **sampling: Any) -> dict[str, Any]:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed", param="prompt_logprobs")
        includes_stop = self.include_stop_str_in_output or self.no_stop_trim
        own = {
            "n": self.n,
            "prompt_logprobs": self.prompt_logprobs,
            "include_stop_str_in_output": includes_stop,
        }
        return super().request_fields(**own | sampling) | {"constraint": self._constraint()}

    def _constraint(self) -> pb.Constraint | None:
        if (self.response_format.type == "json_schema") != (self.response_format.json_schema is not None):
            raise RequestError(
                "response_format has json_schema if, and only if, that is its type", param="response_format"
            )
        fields = self._constraint_fields()
        given = sorted(fields)
        if len(given) > 1:
            raise RequestError(f"give only one of {' and '.join(given)}", param=",".join(given))
        if not given:
            return None
        kind, value = fields[given[0]]
        constraint: dict[str, Any] = {
            kind: {"texts": map(as_text, value)} if kind == "choice" else as_text(value)
        }
        return pb.Constraint(**constraint)

    def _constraint_fields(self) -> dict[str, tuple[str, Any]]:
        """The kind and the value of each constraint that is given, by its field."""
        response_format, outputs = self.response_format, self.structured_outputs
        fields = {name: (kind, getattr(self, name)) for name, kind in _CONSTRAINT_FIELDS.items()}
        for kind in ("json_schema", "regex", "choice", "grammar"):
            fields[f"structured_outputs.{kind.removesuffix('_schema')}"] = kind, getattr(outputs, kind)
        if outputs.json_object:
            fields["structured_outputs.json_object"] = "json_schema", _ANY_OBJECT
        if response_format.type != "text":
            named = response_format.json_schema
            fields["response_format"] = "json_schema", named.definition if named else _ANY_OBJECT
        return {name: (kind, value) for name, (kind, value) in fields.items() if value is not None}
