"""Arranges a choice as consecutive blocks of reasoning, text and tool calls, as Responses and Messages do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from crossfeed.cluster.router.frontend.output_processor import OutputChunk
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb


class BlockKind(Enum):
    REASONING = auto()
    TEXT = auto()
    TOOL_CALL = auto()


@dataclass(slots=True)
class ContentBlock:
    kind: BlockKind
    index: int
    call: pb.ToolCall  # a tool call's first piece, with its id and name
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The reasoning, the text or the call's arguments."""
        return "".join(self.pieces)


class BlockBuilder(ABC):
    """Turns output chunks into an API's events, and into its whole answer. One block is open at a time."""

    def __init__(self, parent: ParentRequest) -> None:
        self._parent = parent
        self._events: list[dict[str, Any]] = []
        self._blocks: list[ContentBlock] = []
        self._started = False
        self._text_after_calls: list[str] = []  # held to the end, since it may interrupt a call's arguments

    def add(self, chunk: OutputChunk) -> list[dict[str, Any]]:
        """Returns the events that the chunk causes."""
        if not self._started:
            self._started = True
            self._on_start()
        self._write(BlockKind.REASONING, chunk.reasoning)
        if self._blocks and self._blocks[-1].kind is BlockKind.TOOL_CALL:
            self._text_after_calls.append(chunk.text)
        else:
            self._write(BlockKind.TEXT, chunk.text)
        for call in chunk.calls:
            if call.id:
                self._open(BlockKind.TOOL_CALL, call)
            self._write(BlockKind.TOOL_CALL, call.arguments)
        if (summary := chunk.summary) is not None:
            is_cut_off = summary.finish_reason == pb.FINISH_REASON_LENGTH
            if text := "".join(self._text_after_calls):  # it may have come before the last call
                self._open(BlockKind.TEXT, pb.ToolCall(), last_is_cut_off=is_cut_off)
                self._write(BlockKind.TEXT, text)
            if not self._blocks:  # clients read the first block without looking
                self._open(BlockKind.TEXT, pb.ToolCall())
            self._on_close(self._blocks[-1], is_cut_off)
            self._on_finish(summary)
        return self._take_events()

    def fail(self, failure: RequestError) -> list[dict[str, Any]]:
        """Returns the events that end a stream with an error."""
        self._on_failure(failure)
        return self._take_events()

    @abstractmethod
    def answer(self, summary: pb.Summary) -> dict[str, Any]:
        """The whole answer, after the last chunk."""

    @abstractmethod
    def _on_start(self) -> None: ...

    @abstractmethod
    def _on_open(self, block: ContentBlock) -> None: ...

    @abstractmethod
    def _on_delta(self, block: ContentBlock, text: str) -> None: ...

    @abstractmethod
    def _on_close(self, block: ContentBlock, is_cut_off: bool) -> None: ...

    @abstractmethod
    def _on_finish(self, summary: pb.Summary) -> None: ...

    @abstractmethod
    def _on_failure(self, failure: RequestError) -> None: ...

    def _emit(self, event_type: str, **fields: Any) -> None:
        self._events.append({"type": event_type, **fields})

    def _write(self, kind: BlockKind, text: str) -> None:
        if not text:
            return
        if not self._blocks or self._blocks[-1].kind is not kind:
            self._open(kind, pb.ToolCall())
        self._blocks[-1].pieces.append(text)
        self._on_delta(self._blocks[-1], text)

    def _open(self, kind: BlockKind, call: pb.ToolCall, last_is_cut_off: bool = False) -> None:
        if self._blocks:
            self._on_close(self._blocks[-1], last_is_cut_off)
        self._blocks.append(ContentBlock(kind, len(self._blocks), call))
        self._on_open(self._blocks[-1])

    def _take_events(self) -> list[dict[str, Any]]:
        events, self._events = self._events, []
        return events
