"""A stream's received chunks, kept to resume the stream on another router and to build the `Answer`."""

from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy

import grpc

from crossfeed._errors import CrossfeedError
from crossfeed._requests import PreparedRequest
from crossfeed._results import read
from crossfeed._session import ClientSession, RpcCall
from crossfeed._types import Answer, Choice, Chunk, Summary, TokenLogprobs, ToolCall
from crossfeed.proto import inference_pb2 as pb

Response = pb.GenerateStreamResponse | pb.ChatStreamResponse


class ClientStreamState:
    def __init__(self, session: ClientSession, request: PreparedRequest, timeout: float | None) -> None:
        self._session = session
        self.pausing = session.pausing
        self._request = request
        self._retry_state = session.retry_state(timeout)
        self._error: CrossfeedError | None = None
        self._origin: pb.Origin | None = None
        self._prompt_logprobs: list[TokenLogprobs] = []
        self._chunks: defaultdict[int, list[Chunk]] = defaultdict(list)  # by choice
        self._token_ids: defaultdict[int, list[int]] = defaultdict(list)  # a caller may change a chunk's
        self._positions: defaultdict[int, int] = defaultdict(int)
        self._count = self._unfinished = max(request.body.sampling.n, 1)

    @property
    def request_id(self) -> str | None:
        return None if self._origin is None else self._origin.request_id

    def next_call(self) -> RpcCall:
        message = self._request.message
        if self._origin is not None:
            message = deepcopy(message)
            choices = map(self._progress, range(self._count))
            message.resume.CopyFrom(pb.Resume(origin=self._origin, choices=choices))
        method = "ChatStream" if isinstance(message, pb.ChatStreamRequest) else "GenerateStream"
        return self._session.call(method, message, self._retry_state, self._request.metadata)

    def received(self, response: Response) -> Chunk:
        if self._origin is None:
            self._origin = response.origin
            self._prompt_logprobs = [read(TokenLogprobs, entry) for entry in response.prompt_logprobs]
        self._retry_state.progressed()
        chunk = _chunk(delta := response.delta)
        self._chunks[chunk.index].append(chunk)
        self._token_ids[chunk.index] += chunk.token_ids
        self._positions[chunk.index] = delta.position
        self._unfinished -= chunk.summary is not None
        return chunk

    def ended(self, failure: grpc.RpcError | None) -> float | None:
        """Handles an RPC's end. Returns the seconds until `next_call`, or None if the output is complete, or raises."""
        if not self._unfinished:
            return None
        self._session.check_open()
        if self._error is not None:
            raise self._error
        if failure is None:
            raise CrossfeedError("the router ended the stream before the answer")
        try:
            return self._retry_state.failed(failure)
        except CrossfeedError as error:
            error.request_id = self.request_id or error.request_id
            self._error = error  # for a caller who reads on
            raise

    def answer(self) -> Answer:
        choices = [_joined(self._chunks[index], self._token_ids[index]) for index in range(self._count)]
        first = {name: getattr(choices[0], name) for name in Choice.__dataclass_fields__}
        return Answer(**first, choices=choices, prompt_logprobs=self._prompt_logprobs)

    def _progress(self, index: int) -> pb.Progress:
        chunks = self._chunks[index]
        return pb.Progress(
            token_ids=self._token_ids[index],
            position=self._positions[index],
            finished=bool(chunks and chunks[-1].summary),
        )


def _chunk(delta: pb.Choice) -> Chunk:
    """Converts a delta. This runs for every token, so it avoids the generic `read`."""
    calls, logprobs = delta.tool_calls, delta.logprobs
    return Chunk(
        delta.index,
        delta.text,
        delta.reasoning,
        [read(ToolCall, call) for call in calls] if calls else [],
        delta.token_ids[:],
        [read(TokenLogprobs, entry) for entry in logprobs] if logprobs else [],
        read(Summary, delta.summary) if delta.HasField("summary") else None,
    )


def _joined(chunks: list[Chunk], token_ids: list[int]) -> Choice:
    if not chunks or chunks[-1].summary is None:
        raise CrossfeedError("the stream was closed before the answer's end")
    return Choice(
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=_joined_calls(piece for chunk in chunks for piece in chunk.tool_calls),
        token_ids=token_ids,
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        summary=chunks[-1].summary,
    )


def _joined_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    by_call = defaultdict(list)
    for piece in pieces:
        by_call[piece.index].append(piece)
    return [
        ToolCall(parts[0].id, parts[0].name, "".join(part.arguments for part in parts), index)
        for index, parts in by_call.items()
    ]
