"""Builds the Messages API's events and its message object."""

from contextlib import suppress
from typing import Any

from crossfeed.cluster.router.api.content_blocks import BlockBuilder, BlockKind, ContentBlock
from crossfeed.cluster.router.api.http_errors import anthropic_error_body
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb

# Each kind's type of delta, and its field.
_DELTAS = {
    BlockKind.REASONING: ("thinking_delta", "thinking"),
    BlockKind.TEXT: ("text_delta", "text"),
    BlockKind.TOOL_CALL: ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients do not send a thinking block back unless it has a signature


class MessageBuilder(BlockBuilder):
    def __init__(self, parent: ParentRequest, max_tokens: int) -> None:
        super().__init__(parent)
        self._max_tokens = max_tokens

    def answer(self, summary: pb.Summary) -> dict[str, Any]:
        return {
            **self._message(summary.usage),
            "content": list(map(_content, self._blocks)),
            **self._stop(summary),
        }

    def _on_start(self) -> None:
        parent = self._parent
        usage = pb.Usage(prompt_tokens=len(parent.children[0].prompt), cached_tokens=parent.cached_tokens(0))
        self._emit("message_start", message=self._message(usage))

    def _on_open(self, block: ContentBlock) -> None:
        self._emit("content_block_start", index=block.index, content_block=_content(block))

    def _on_delta(self, block: ContentBlock, text: str) -> None:
        delta_type, field = _DELTAS[block.kind]
        self._emit("content_block_delta", index=block.index, delta={"type": delta_type, field: text})

    def _on_close(self, block: ContentBlock, is_cut_off: bool) -> None:
        if block.kind is BlockKind.REASONING:
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self._emit("content_block_delta", index=block.index, delta=delta)
        self._emit("content_block_stop", index=block.index)

    def _on_finish(self, summary: pb.Summary) -> None:
        self._emit("message_delta", delta=self._stop(summary), usage=_usage(summary.usage))
        self._emit("message_stop")

    def _on_failure(self, failure: RequestError) -> None:
        self._events.append(anthropic_error_body(failure, self._parent.request_id))

    def _message(self, usage: pb.Usage) -> dict[str, Any]:
        return {
            "id": f"msg_{self._parent.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._parent.model_name,
            "system_fingerprint": self._parent.system_fingerprint,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _stop(self, summary: pb.Summary) -> dict[str, str | None]:
        if summary.finish_reason == pb.FINISH_REASON_TOOL_CALLS:
            reason = "tool_use"
        elif summary.finish_reason == pb.FINISH_REASON_STOP:
            reason = "stop_sequence" if summary.stop_string else "end_turn"
        else:
            is_clamped = summary.usage.completion_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_clamped else "max_tokens"
        return {
            "stop_reason": reason,
            "stop_sequence": summary.stop_string if reason == "stop_sequence" else None,
        }


def _content(block: ContentBlock) -> dict[str, Any]:
    if block.kind is BlockKind.TEXT:
        return {"type": "text", "text": block.text}
    if block.kind is BlockKind.REASONING:
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    return {
        "type": "tool_use",
        "id": block.call.id,
        "name": block.call.name,
        "input": _tool_input(block.text),
    }


def _tool_input(arguments: str) -> dict[str, Any]:
    """`input` must be an object, even if the model's call was cut off or malformed."""
    with suppress(RequestError):
        return limits.parse_object("the arguments", arguments or "{}")
    return {"invalid_json": arguments}


def _usage(usage: pb.Usage) -> dict[str, Any]:
    """Unlike OpenAI's, `input_tokens` excludes the cached tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
