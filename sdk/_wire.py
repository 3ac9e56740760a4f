"""What both clients share: channel options, and translation to and from protobuf."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from crossfeed import _errors as errors
from crossfeed import _types as types
from crossfeed._results import read
from crossfeed.proto import inference_pb2 as pb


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


def chunk_from(response: pb.GenerateResponse) -> types.Chunk:
    return read(types.Chunk, response)


def answer_from(chunks: list[types.Chunk]) -> types.Answer:
    if not chunks or chunks[-1].summary is None:
        raise errors.CrossfeedError("the answer was cut off")
    return types.Answer(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        summary=chunks[-1].summary,
    )
