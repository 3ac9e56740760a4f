"""What the JSON bodies of all HTTP routes have in common. Ranges are checked later, on the path shared with gRPC."""

import json
import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from crossfeed.cluster.router.api.field_errors import describe_fields, refuse_fields
from crossfeed.cluster.router.api.http_body import read_body
from crossfeed.cluster.router.api.http_middleware import parent_of
from crossfeed.cluster.router.frontend.input_processor import PromptInput
from crossfeed.cluster.router.frontend.parent_request import REQUEST_ID
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.sampling import MAX_ALLOWED_TOKENS, MAX_LOGIT_BIASES, MAX_STOP_TOKENS
from crossfeed.proto import inference_pb2 as pb

# Found in the names that APIs give such fields and content parts: image_url, images, input_audio...
_MEDIA = re.compile("image|video|audio|multi_?modal")

_COUNTED_BYTES = 2**16  # a larger body always goes to a thread

# JSON has one kind of number, and data frames write 2 as 2.0.
_WHOLE = BeforeValidator(
    lambda value: int(value) if isinstance(value, float) and value.is_integer() else value
)
Whole = Annotated[int, _WHOLE]  # for a field that has its own range
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31), _WHOLE]
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63), _WHOLE]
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


class RequestBody(Strict):
    # Fields that are accepted only with the value that changes nothing.
    NEUTRAL: ClassVar[dict[str, object]] = {}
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
            "session_id",
            "store",
            "stream_interval",
            "user",
            "verbosity",
        }
    )

    COPIES: ClassVar[str] = ""  # what `copied_bytes` counts, for an error
    RENAMED: ClassVar[dict[str, str]] = {}  # this API's name for each of a chat completion's fields

    model: str = ""

    @property
    def renamed(self) -> Mapping[str, str]:
        """`RENAMED`, and the synonyms that this request uses."""
        return self.RENAMED

    @cached_property
    def copied_bytes(self) -> int:
        """The size of the copies that serving makes of the body's fields."""
        return 0

    @classmethod
    async def read(cls, request: web.Request) -> tuple[Self, Sequence[PromptInput]]:
        """Reads and validates the body within the router's budgets, or raises RequestError."""
        reservation = parent_of(request).request_bytes
        raw = await read_body(request, reservation)
        body, inputs = await run_in_thread_if_large(_parsing_work(raw), lambda: cls.parse(raw))
        reservation.resize(reservation.size + body.copied_bytes)
        return body, inputs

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
            limits.check_count(f"bytes in {cls.COPIES}", parsed.copied_bytes, limits.COPIED_BYTES)
            return parsed, parsed.inputs()
        except ValidationError as error:
            raise describe_fields(error, cls.model_fields, cls.RENAMED, refused) from None
        except UnicodeEncodeError:  # JSON can spell one, but no tokenizer or protobuf accepts it
            raise RequestError("a text in the request has a lone surrogate") from None

    @classmethod
    def prepare(cls, fields: JsonObject) -> JsonObject:
        """Adjusts or checks the fields before they are validated."""
        return fields

    @abstractmethod
    def inputs(self) -> Sequence[PromptInput]:
        """Translates the body into an input for each prompt."""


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
    min_tokens: Int32 = 0
    bad_words: list[str] = Field([], max_length=limits.BAD_WORDS, fail_fast=True)
    allowed_token_ids: (
        Annotated[list[_Int64], Field(min_length=1, max_length=MAX_ALLOWED_TOKENS, fail_fast=True)] | None
    ) = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False
    clamp_max_tokens: bool = False


class SamplingBody(RequestBody, _Sampling):
    """The body of a route that generates."""

    stream: bool = False
    priority: Int32 = 0
    cache_salt: str = ""
    truncate_prompt_tokens: Int32 | None = None
    add_special_tokens: bool | None = None
    request_id: str = ""
    rid: str = ""  # SGLang's name

    @classmethod
    async def read(cls, request: web.Request) -> tuple[Self, Sequence[PromptInput]]:
        body, inputs = await super().read(request)
        if "x-request-id" not in request.headers and REQUEST_ID.fullmatch(
            given := body.request_id or body.rid
        ):
            parent_of(request).request_id = given
        return body, inputs

    def request_fields(self, **sampling: Any) -> dict[str, Any]:
        """The fields that GenerateRequest and ChatRequest share. `sampling` adds to the body's, or overrides."""
        for text in (self.model, self.cache_salt, *(self.stop or ()), *self.bad_words):
            text.encode()
        shared = ("model", "priority", "cache_salt", "truncate_prompt_tokens", "add_special_tokens")
        own = {name: getattr(self, name) for name in _Sampling.model_fields}
        return {name: getattr(self, name) for name in shared} | {"sampling": pb.Sampling(**own | sampling)}


def as_text(value: str | Mapping[str, object]) -> str:
    """Gives a string as it is and an object as JSON. Raises UnicodeEncodeError."""
    if not isinstance(value, str):
        limits.check_values("an object in the request", value)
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


def check_message(field: str, message: JsonObject, meaningful_keys: Mapping[str, str]) -> None:
    """Refuses the extra keys that cannot be ignored: media, and `meaningful_keys`, which has advice for each."""
    check_keys(message)
    refuse_media(name for name, value in message.items() if value)
    if given := [name for name in meaningful_keys if message.get(name)]:
        raise refuse_fields([(f"{field}.{name}", meaningful_keys[name]) for name in given])


def refuse_media_parts(content: object) -> None:
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            check_keys(part)
            given = [name for name, value in part.items() if value is not None]
            refuse_media((*given, part.get("type")))


def check_types(field: str, entries: object, supported: Collection[str]) -> None:
    """Refuses, by its `type`, an entry of a list that is not served, such as a hosted tool or a file."""
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and isinstance(kind := entry.get("type"), str) and kind not in supported:
            raise RequestError(
                f"{field}: the type {kind[:80]!r} is not supported; use {', '.join(supported)}", param=field
            )


def check_parts(field: str, parts: object, supported: Collection[str] = ("text",)) -> None:
    """Refuses a content part whose type is not served, or that has a media key."""
    check_types(field, parts, supported)
    refuse_media_parts(parts)


def _parsing_work(body: bytes) -> int:
    """As `run_in_thread_if_large` counts work. Long strings cost little, so it mostly counts JSON values."""
    if len(body) > _COUNTED_BYTES:
        return len(body)
    containers = body.count(b"{") + body.count(b"[")
    return min(len(body) // 32 + body.count(b",") // 2 + 4 * body.count(b'"') + 8 * containers, len(body))


def _load(body: bytes) -> JsonObject:
    try:
        fields = limits.load_json("the body", body.decode(json.detect_encoding(body), "surrogatepass"))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields
