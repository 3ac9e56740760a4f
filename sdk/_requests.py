"""Turns a caller's arguments into protobuf requests, with errors that name the argument."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from crossfeed._errors import InvalidRequestError
from crossfeed._files import read_text
from crossfeed._types import ChatOptions, Message, Options, Prompt, Sampling, Tool, ToolCall
from crossfeed.proto import admin_pb2
from crossfeed.proto import inference_pb2 as pb

Metadata = tuple[tuple[str, str], ...]

_HEADERS = {"request_id": "x-request-id", "traceparent": "traceparent"}
_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,64}")  # the router would silently replace any other
_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


class PreparedRequest(NamedTuple):
    message: pb.GenerateStreamRequest | pb.ChatStreamRequest  # built in place, since a copy reads every token
    metadata: Metadata

    @property
    def body(self) -> pb.GenerateRequest | pb.ChatRequest:
        return self.message.request

    def for_tokenize(self) -> pb.TokenizeRequest:
        if isinstance(self.body, pb.ChatRequest):
            return pb.TokenizeRequest(chat=self.body)
        return pb.TokenizeRequest(generate=self.body)


def text_request(model: str, prompt: Prompt, options: Options) -> PreparedRequest:
    if isinstance(prompt, bytes | bytearray):  # would pass for token ids
        raise InvalidRequestError("the prompt must be text or token ids, not bytes")
    with argument_errors("the prompt"):
        message = pb.GenerateStreamRequest(request=pb.GenerateRequest(model=model))
        if isinstance(prompt, str):
            message.request.text = prompt
        else:
            message.request.tokens.ids.extend(prompt)
    return _with_options(message, options, Options.__optional_keys__)


def chat_request(model: str, messages: Sequence[Message], options: ChatOptions) -> PreparedRequest:
    with argument_errors("the conversation"):
        body = pb.ChatRequest(
            model=model, messages=[_message(message) for message in _require_list(messages)]
        )
    return _with_options(pb.ChatStreamRequest(request=body), options, ChatOptions.__optional_keys__)


def apply_request(deployment: str | os.PathLike[str], dry_run: bool) -> admin_pb2.ApplyRequest:
    if isinstance(deployment, str):
        if ":" not in deployment:
            raise InvalidRequestError("a str is the deployment's own text: give a file as a pathlib.Path")
        return admin_pb2.ApplyRequest(deployment=deployment, file_name="the deployment", dry_run=dry_run)
    text = read_text(deployment)
    return admin_pb2.ApplyRequest(deployment=text, file_name=os.fspath(deployment), dry_run=dry_run)


def header_value(name: str, value: object) -> str:
    if not (isinstance(value, str) and value.isascii() and value.isprintable()):
        raise InvalidRequestError(f"{name} must be one line of printable ASCII")
    return value


@contextmanager
def argument_errors(argument: str) -> Iterator[None]:
    """Names the argument in an error, which protobuf's own errors do not."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"{argument} is not valid: {error}") from None


def _with_options(message: Any, options: Mapping[str, Any], known: frozenset[str]) -> PreparedRequest:
    if unknown := options.keys() - known:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {name: value for name, value in options.items() if value is not None}
    if len(constraints := sorted(given.keys() & {"json_schema", "regex", "choice", "grammar"})) > 1:
        raise InvalidRequestError(f"{' and '.join(constraints)} cannot be given together")
    body = message.request
    for name, value in given.items():
        if name not in _HEADERS:
            with argument_errors(name):
                body.MergeFrom(type(body)(**_fields(name, value)))
    headers = {key: header_value(name, given[name]) for name, key in _HEADERS.items() if name in given}
    if "request_id" in given and not _REQUEST_ID.fullmatch(given["request_id"]):
        raise InvalidRequestError('request_id must be 1 to 64 letters, digits and "._:-"')
    return PreparedRequest(message, tuple(headers.items()))


def _fields(option: str, value: Any) -> dict[str, Any]:
    if option in ("stop", "bad_words", "allowed_tools") and isinstance(value, str):
        value = [value]
    # On the wire, an empty list is no restriction.
    if option in ("allowed_tools", "allowed_token_ids") and not (value := list(value)):
        raise ValueError("it may not be empty")
    if option in Sampling.__optional_keys__:
        return {"sampling": {option: value}}
    return _SPECIAL[option](value) if option in _SPECIAL else {option: value}


def _json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)


def _require_list(values: Any) -> Any:
    """Refuses a string or a mapping, which would be iterated silently."""
    if isinstance(values, str | Mapping):
        raise TypeError(f"it must be a list, not a {type(values).__name__}")
    return values


def _unwrapped(entry: Mapping[str, Any]) -> dict[str, Any]:
    fields = {**entry}
    if "function" in fields:
        raise ValueError('give what is inside "function", without OpenAI\'s wrapper')
    return fields


def _tool(tool: Tool) -> pb.Tool:
    fields = _unwrapped(tool)
    if fields.get("parameters") is not None:
        fields["parameters"] = _json(fields["parameters"])
    return pb.Tool(**fields)


def _tool_choice(choice: object) -> dict[str, Any]:
    if isinstance(choice, Mapping) and _unwrapped(choice).get("name") is not None:
        return {"tool_name": choice["name"]}
    if isinstance(choice, str) and choice in _TOOL_MODES:
        return {"tool_mode": _TOOL_MODES[choice]}
    raise ValueError('it must be "auto", "none", "required" or a tool')


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": kind} if kind != "text":
            raise InvalidRequestError(f"only text is served, but a message has a {kind!r} part")
    raise ValueError('a part of a message must be {"type": "text", "text": ...}')


def _message(message: Message) -> pb.Message:
    fields: dict[str, Any] = {**message}
    if isinstance(parts := fields.get("content"), list | tuple):
        fields["content"] = "\n".join(map(_text_of, parts))
    calls = _require_list(fields.get("tool_calls") or ())
    fields["tool_calls"] = [
        dataclasses.asdict(call) if isinstance(call, ToolCall) else _unwrapped(call) for call in calls
    ]
    return pb.Message(**fields)


_SPECIAL: dict[str, Callable[[Any], dict[str, Any]]] = {
    "json_schema": lambda schema: {"constraint": {"json_schema": _json(schema)}},
    "regex": lambda regex: {"constraint": {"regex": regex}},
    "choice": lambda texts: {"constraint": {"choice": {"texts": _require_list(texts)}}},
    "grammar": lambda grammar: {"constraint": {"grammar": grammar}},
    "tools": lambda tools: {"tools": [_tool(tool) for tool in _require_list(tools)]},
    "tool_choice": _tool_choice,
    "template_arguments": lambda arguments: {"template_arguments": _json(arguments)},
}
