"""What the two routes' bodies have in common. Ranges are checked later, on the path shared with gRPC."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from crossfeed.cluster.router.api.field_errors import describe_fields, refuse_fields
from crossfeed.cluster.router.api.openai.response_builder import ResponseBuilder
from crossfeed.cluster.router.frontend.input_processor import PromptInput
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.sampling import MAX_LOGIT_BIASES, MAX_STOP_TOKENS
from crossfeed.proto import inference_pb2 as pb

# Found in the names that APIs give such fields and content parts: image_url, images, input_audio...
_MEDIA = re.compile("image|video|audio|multi_?modal")

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_TokenKey = Annotated[int, Field(strict=False, ge=-(2**63), lt=2**63)]  # JSON's keys are strings
JsonObject = dict[str, Any]


def check_keys(fields: JsonObject) -> None:
    """Bounds an object's keys before they are validated, since each bad one costs an error."""
    limits.check_count("keys in an object", len(fields), limits.OBJECT_KEYS)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        check_keys(fields)
        return {name: value for name, value in fields.items() if value is not None}


class Lenient(Strict):
    """A part of a message, on which clients put keys of their own."""

    model_config = ConfigDict(extra="ignore")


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
    choice: Annotated[list[str], Field(max_length=limits.ALTERNATIVES, fail_fast=True)] | None = None


class _Sampling(Strict):
    """Named as in `pb.Sampling`."""

    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[_TokenKey, float], Field(max_length=MAX_LOGIT_BIASES)] | None = None
    seed: _Int64 | None = None
    stop: Annotated[list[str], Field(max_length=limits.STOP_STRINGS, fail_fast=True)] | None = None
    stop_token_ids: Annotated[list[_Int64], Field(max_length=MAX_STOP_TOKENS, fail_fast=True)] | None = None
    ignore_eos: bool = False
    n: int = Field(default=1, ge=1, le=limits.CHOICES)


class CommonBody(_Sampling):
    # Fields of OpenAI's and vLLM's that are accepted only with the value that changes nothing.
    NEUTRAL: ClassVar[dict[str, object]] = {
        "bad_words": [],
        "best_of": 1,
        "include_stop_str_in_output": False,
        "length_penalty": 1,
        "min_tokens": 0,
        "return_tokens_as_token_ids": False,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "use_beam_search": False,
    }

    # Fields that cannot change what an answer means. They have no effect.
    HINTS: ClassVar[frozenset[str]] = frozenset(
        {
            "cache_control",
            "cache_prompt",
            "keep_alive",
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "verbosity",
        }
    )

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs = _StructuredOutputs.model_validate({})
    priority: Int32 = 0
    cache_salt: str = ""
    return_token_ids: bool = False
    user: str = ""  # names the caller, and asks for nothing

    @classmethod
    def parse(cls, body: bytes) -> tuple[Self, Sequence[PromptInput]]:
        """Validates a JSON body, or raises RequestError."""
        fields = _load(body)
        check_keys(fields)
        fields = {name: value for name, value in fields.items() if name not in cls.HINTS}
        refuse_media(name for name, value in fields.items() if value is not None)
        refused = [
            (name, f", except as {json.dumps(neutral)}")
            for name, neutral in cls.NEUTRAL.items()
            if fields.pop(name, None) not in (None, neutral)
        ]
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        if isinstance(biases := fields.get("logit_bias"), dict):
            limits.check_count("logit_bias entries", len(biases), MAX_LOGIT_BIASES, "logit_bias")
        try:
            parsed = cls.model_validate(cls.prepare(fields))
            if refused:
                raise refuse_fields(refused)
            return parsed, parsed.inputs()
        except ValidationError as error:
            raise describe_fields(error, cls.model_fields, refused) from None
        except UnicodeEncodeError:  # JSON can spell one, but no tokenizer or protobuf accepts it
            raise RequestError("a text in the request has a lone surrogate") from None

    @classmethod
    def prepare(cls, fields: JsonObject) -> JsonObject:
        """Adjusts or checks the fields before they are validated."""
        return fields

    @property
    def repeats_prompt(self) -> bool:
        """Whether each choice of the answer has the prompt."""
        return self.return_token_ids

    @abstractmethod
    def inputs(self) -> Sequence[PromptInput]:
        """Translates the body into an input for each prompt."""

    @abstractmethod
    def response_builder(self, parent: ParentRequest) -> ResponseBuilder: ...

    def _shared_fields(self, **sampling: Any) -> dict[str, Any]:
        """The fields that GenerateRequest and ChatRequest share."""
        for text in (self.model, self.cache_salt, *(self.stop or ())):
            text.encode()
        return {
            "model": self.model,
            "sampling": pb.Sampling(
                **{name: getattr(self, name) for name in _Sampling.model_fields}, **sampling
            ),
            "constraint": self._constraint(),
            "priority": self.priority,
            "cache_salt": self.cache_salt,
        }

    def _constraint(self) -> pb.Constraint | None:
        response_format, outputs, given = self.response_format, self.structured_outputs, []
        if (response_format.type == "json_schema") != (response_format.json_schema is not None):
            raise RequestError(
                "response_format has json_schema if, and only if, that is its type", param="response_format"
            )
        if response_format.type != "text":
            schema = (
                response_format.json_schema.definition if response_format.json_schema else {"type": "object"}
            )
            given.append(pb.Constraint(json_schema=as_text(schema)))
        if outputs.json_schema is not None:
            given.append(pb.Constraint(json_schema=as_text(outputs.json_schema)))
        if outputs.regex is not None:
            given.append(pb.Constraint(regex=as_text(outputs.regex)))
        if outputs.choice is not None:
            given.append(pb.Constraint(choice=pb.Alternatives(texts=map(as_text, outputs.choice))))
        if len(given) > 1:
            raise RequestError(
                "give only one of response_format, and json, regex and choice in structured_outputs",
                param="structured_outputs",
            )
        return given[0] if given else None


def as_text(value: str | Mapping[str, object]) -> str:
    """Gives a string as it is and an object as JSON. Raises UnicodeEncodeError."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise RequestError(
            f"an object in the request is nested deeper than the limit of {limits.JSON_DEPTH}"
        ) from None
    text.encode()
    return text


def refuse_media(names: Iterable[object]) -> None:
    for name in names:
        if isinstance(name, str) and _MEDIA.search(name):
            raise RequestError(f"only text is served, but the request has {name[:80]!r}", param=name[:64])


def refuse_media_parts(content: object) -> None:
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            check_keys(part)
            refuse_media((*part, part.get("type")))


def _load(body: bytes) -> JsonObject:
    try:
        fields = limits.load_json("the body", body.decode(json.detect_encoding(body), "surrogatepass"))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields
