"""Detokenizes one choice's tokens, and finds its stop strings, reasoning and tool calls.

The result depends on the tokens alone, however they were batched. So a stream resumes by replaying its tokens.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.router.policy.request import ChildRequest, TokenDelta
from crossfeed.cluster.tokenizer.chat.output_parser import OutputParser, ToolCallDelta
from crossfeed.cluster.tokenizer.detokenizer import Detokenizer, StopStrings
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.core.protocol.events import FinishReason, Logprobs
from crossfeed.proto import inference_pb2 as pb

_FINISH_REASONS = {FinishReason.STOP: pb.FINISH_REASON_STOP, FinishReason.LENGTH: pb.FINISH_REASON_LENGTH}


@dataclass(slots=True)
class OutputChunk:
    """A part of a choice's output. The last chunk, and only the last, has `summary`."""

    index: int  # of its ChildRequest in the parent
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs]  # one per token, or none if the request did not ask
    text_offsets: list[int]  # where each token starts in the output's text, if it has logprobs
    position: int = 0
    reasoning: str = ""
    calls: Sequence[pb.ToolCall] = ()
    summary: pb.Summary | None = None
    # Not None in the first chunk of a prompt, which precedes the chunks of its other choices. None if resumed.
    prompt_logprobs: Sequence[Logprobs] | None = None


class OutputProcessor:
    def __init__(self, parent: ParentRequest, request: ChildRequest) -> None:
        self.request, self._origin = request, parent.origin
        self._silent_tokens = frozenset() if parent.includes_stop else request.sampling.stop_token_ids
        self._min_tokens = request.sampling.min_tokens
        self._detokenizer = Detokenizer(parent.tokenizer, request.prompt, parent.skips_special_tokens)
        self._stops = StopStrings(parent.stop, parent.includes_stop)
        self._parser = (
            OutputParser(parent.output_format)
            if parent.output_format.tool_parser or parent.output_format.reasoning_parser
            else None
        )
        self._stand_ins = parent.output_format.special_tokens.stand_ins
        self._is_plain = not (parent.stop or self._parser) and request.sampling.logprobs is None
        self._position = 0
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED  # which is false

    def replay(self, progress: pb.Progress) -> None:
        """Restores the state that another router had, such as held-back text."""
        self.process(TokenDelta(progress.token_ids[:], [], None))
        if self.finish_reason or self._position != progress.position:
            raise RequestError(
                f"choice {self.request.index} cannot be resumed: its tokens do not lead to the position that it gives",
                ErrorCode.FAILED_PRECONDITION,
            )

    def process(self, delta: TokenDelta) -> OutputChunk:
        """Turns new tokens into a chunk, dropping any after a stop string or a complete tool call."""
        token_ids, logprobs, finish, _ = delta
        parser = self._parser
        offsets: list[int]
        if self._is_plain and self._silent_tokens.isdisjoint(token_ids):
            text, offsets = self._detokenizer.push_all(token_ids), []
        else:
            text, offsets = self._read_one_by_one(token_ids)
            if self._stopped:
                token_ids, logprobs = token_ids[: len(offsets)], logprobs[: len(offsets)]
                finish = FinishReason.STOP
        if finish:
            text += self._end(finish)

        self.num_tokens += len(token_ids)
        self._position += len(text)
        chunk = OutputChunk(self.request.index, text, token_ids, logprobs, offsets)
        if parser:
            self._take_parsed(parser, chunk)
        chunk.position = self._position
        return chunk

    @property
    def stop_string(self) -> str:
        return self._stops.found

    @property
    def _stopped(self) -> bool:
        return bool(self._stops.found) or (self._parser is not None and self._parser.complete)

    def _read_one_by_one(self, token_ids: list[int]) -> tuple[str, list[int]]:
        """Reads up to the token that ends the output. Returns the text, and where each token starts."""
        detokenizer, stops, parser = self._detokenizer, self._stops, self._parser
        text, offsets = "", []
        for token_id in token_ids:
            offsets.append(detokenizer.length)
            if token_id in self._silent_tokens:
                continue
            calls = parser.call_count if parser else 0
            piece = self._parse(parser, token_id) if parser else detokenizer.push(token_id)
            text += stops.push(piece, may_stop=self.num_tokens + len(offsets) > self._min_tokens)
            if parser and parser.call_count > calls:  # held text must not come after the call
                text += stops.flush()
            if self._stopped:
                break
        return text, offsets

    def _parse(self, parser: OutputParser, token_id: int) -> str:
        stand_in, was_thinking = self._stand_ins.get(token_id), parser.thinking
        text = parser.push(
            self._detokenizer.flush() + stand_in if stand_in else self._detokenizer.push(token_id)
        )
        self.num_reasoning_tokens += was_thinking or parser.thinking
        return text

    def _end(self, finish: FinishReason) -> str:
        """Sets the finish reason, and returns the text that was held back."""
        stops, parser, text = self._stops, self._parser, ""
        if not stops.found:
            rest = self._detokenizer.flush()
            text = stops.push(parser.flush(rest) if parser else rest) + stops.flush()
        if parser and parser.call_count and finish is FinishReason.STOP:
            self.finish_reason = pb.FINISH_REASON_TOOL_CALLS
        else:
            self.finish_reason = pb.FINISH_REASON_STOP if stops.found else _FINISH_REASONS[finish]
        return text

    def _take_parsed(self, parser: OutputParser, chunk: OutputChunk) -> None:
        chunk.reasoning, parser.reasoning = parser.reasoning, ""
        self._position += len(chunk.reasoning)
        if parser.pieces:
            chunk.calls = join_calls([self._call(piece) for piece in parser.pieces])
            self._position += sum(len(piece.arguments) + (piece.name is not None) for piece in parser.pieces)
            parser.pieces.clear()

    def _call(self, piece: ToolCallDelta) -> pb.ToolCall:
        if piece.name is None:
            return pb.ToolCall(index=piece.number, arguments=piece.arguments)
        origin = self._origin
        identity = f"{origin.request_id} {origin.seed} {origin.created} {self.request.index} {piece.number}"
        call_id = "call_" + hashlib.sha256(identity.encode()).hexdigest()[:24]
        return pb.ToolCall(index=piece.number, id=call_id, name=piece.name)


def join_chunks(chunks: Sequence[OutputChunk]) -> OutputChunk:
    """Joins all the chunks of one choice."""
    return OutputChunk(
        index=chunks[0].index,
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        text_offsets=[offset for chunk in chunks for offset in chunk.text_offsets],
        position=chunks[-1].position,
        reasoning="".join(chunk.reasoning for chunk in chunks),
        calls=join_calls([call for chunk in chunks for call in chunk.calls]),
        summary=chunks[-1].summary,
        prompt_logprobs=chunks[0].prompt_logprobs,
    )


def join_calls(pieces: Sequence[pb.ToolCall]) -> list[pb.ToolCall]:
    calls: dict[int, list[pb.ToolCall]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return [
        pb.ToolCall(index=index, id=run[0].id, name=run[0].name, arguments="".join(p.arguments for p in run))
        for index, run in calls.items()
    ]
