"""What both clients share: channel options, and translation to and from protobuf."""

import dataclasses
import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import grpc

from crossfeed import _errors as errors
from crossfeed import _types as types
from crossfeed.proto import admin_pb2
from crossfeed.proto import inference_pb2 as pb

POLL_SECONDS = 0.1

_Result = TypeVar("_Result")

_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: errors.NotFoundError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.ResourceExhaustedError,
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineExceededError,
}
_FINISH_REASONS: dict[int, Literal["stop", "length"]] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}


def channel_options(address: str) -> list[tuple[str, int]]:
    return [
        ("grpc.enable_http_proxy", int(not _is_loopback(address))),
        ("grpc.max_receive_message_length", -1),
        # Notice soon that a server has come up: gRPC's own back-off grows to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Otherwise all clients in a process share one connection, and its back-off.
        ("grpc.use_local_subchannel_pool", 1),
    ]


def _is_loopback(address: str) -> bool:
    host = address.rpartition("/")[2].rsplit(":", 1)[0].strip("[]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return ip.is_loopback or ip.is_unspecified


def text_request(model: str, prompt: types.Prompt, sampling: types.Sampling) -> pb.GenerateRequest:
    if isinstance(prompt, bytes | bytearray):  # would pass for token ids
        raise errors.InvalidRequestError("the prompt must be text or token ids, not bytes")
    given = {"text": prompt} if isinstance(prompt, str) else {"tokens": {"ids": prompt}}
    return _request(model, given, sampling)


def chat_request(
    model: str, messages: Sequence[types.Message], sampling: types.Sampling
) -> pb.GenerateRequest:
    with _naming("the prompt"):
        messages = list(messages)
    for message in messages:
        _refuse_content_parts(message)
    return _request(model, {"conversation": {"messages": messages}}, sampling)


def _refuse_content_parts(message: object) -> None:
    """OpenAI's clients give a list of typed parts as a message's content, which is how images arrive."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if isinstance(content, list | tuple):
        for part in content:
            if isinstance(part, Mapping) and (kind := part.get("type", "text")) != "text":
                raise errors.InvalidRequestError(f"only text is served, but a message has a {kind!r} part")
        raise errors.InvalidRequestError("a message's content must be one string, not a list of parts")


def _request(model: str, prompt: dict[str, Any], sampling: types.Sampling) -> pb.GenerateRequest:
    request = pb.GenerateRequest(model=model)
    with _naming("the prompt"):
        request.MergeFrom(pb.GenerateRequest(**prompt))
    for name, value in sampling.items():
        if name not in types.Sampling.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        field: dict[str, Any] = {name: [value] if name == "stop" and isinstance(value, str) else value}
        with _naming(name):
            request.sampling.MergeFrom(pb.Sampling(**field))
    return request


@contextmanager
def _naming(argument: str) -> Iterator[None]:
    """Protobuf's complaints do not say which field they are about."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise errors.InvalidRequestError(f"{argument} is not valid: {error}") from None


def error_from(failure: grpc.RpcError, address: str) -> errors.CrossfeedError:
    code, message = failure.code(), failure.details() or failure.code().name
    if code == grpc.StatusCode.UNAVAILABLE:
        message = f"{address} is unavailable: {message}"
    return _ERRORS.get(code, errors.CrossfeedError)(message)


def not_ready(
    address: str, timeout: float | None, status: types.Status | None
) -> errors.DeadlineExceededError:
    groups = status.groups if status else []
    causes = [
        f"{g.name} is {g.state}" + (g.detail and f" ({g.detail})") for g in groups if g.state != "ready"
    ]
    cause = ", ".join(causes) or ("it is still starting" if status else "nothing answers there")
    return errors.DeadlineExceededError(f"{address} is not ready after {timeout} s: {cause}")


def chunk_from(response: pb.GenerateResponse) -> types.Chunk:
    logprobs = [
        types.TokenLogprobs(
            _copy(types.Logprob, entry.chosen), [_copy(types.Logprob, top) for top in entry.top]
        )
        for entry in response.logprobs
    ]
    summary = _summary_from(response.summary) if response.HasField("summary") else None
    return types.Chunk(response.text, response.token_ids[:], logprobs, summary)


def answer_from(chunks: list[types.Chunk]) -> types.Answer:
    if not chunks or chunks[-1].summary is None:
        raise errors.CrossfeedError("the answer was cut off")
    return types.Answer(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        summary=chunks[-1].summary,
    )


def status_from(status: admin_pb2.GetStatusResponse) -> types.Status:
    groups = [
        _copy(types.GroupStatus, group, ranks=[_copy(types.RankStatus, rank) for rank in group.ranks])
        for group in status.groups
    ]
    return _copy(types.Status, status, served_names=status.served_names[:], groups=groups)


def _summary_from(summary: pb.Summary) -> types.Summary:
    return _copy(
        types.Summary,
        summary,
        finish_reason=_FINISH_REASONS[summary.finish_reason],
        usage=_copy(types.Usage, summary.usage),
        route=_copy(types.Route, summary.route),
    )


def _copy(result: type[_Result], message: object, **converted: object) -> _Result:
    """Fills a dataclass from the message's fields of the same names."""
    names = (field.name for field in dataclasses.fields(result))  # type: ignore[arg-type]
    return result(**{name: getattr(message, name) for name in names} | converted)
