"""Builds the Responses API's events and its response object."""

import itertools
import uuid
from typing import Any

from crossfeed.cluster.router.api.content_blocks import BlockBuilder, BlockKind, ContentBlock
from crossfeed.cluster.router.api.http_errors import error_body
from crossfeed.cluster.router.api.openai.response_builder import Json
from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.proto import inference_pb2 as pb

_ID_PREFIXES = {BlockKind.REASONING: "rs", BlockKind.TEXT: "msg", BlockKind.TOOL_CALL: "fc"}
_EVENT_PREFIXES = {
    BlockKind.REASONING: "response.reasoning_text",
    BlockKind.TEXT: "response.output_text",
    BlockKind.TOOL_CALL: "response.function_call_arguments",
}


class ResponsesBuilder(BlockBuilder):
    def __init__(self, parent: ParentRequest, settings: Json) -> None:
        """`settings` are the request's fields that a response repeats."""
        super().__init__(parent)
        self._settings = settings
        self._sequence_numbers = itertools.count()
        self._items: list[Json] = []  # that are done
        self._place: Json = {}  # the fields that name the open item in an event

    def answer(self, summary: pb.Summary) -> Json:
        usage = summary.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if summary.finish_reason == pb.FINISH_REASON_LENGTH:
            return self._response(
                "incomplete", usage=counts, incomplete_details={"reason": "max_output_tokens"}
            )
        return self._response("completed", usage=counts)

    def _on_start(self) -> None:
        self._emit("response.created", response=self._response("in_progress"))
        self._emit("response.in_progress", response=self._response("in_progress"))

    def _on_open(self, block: ContentBlock) -> None:
        # Agent frameworks drop an item whose id they have seen, and a client's request ids may repeat.
        self._place = {
            "item_id": f"{_ID_PREFIXES[block.kind]}_{uuid.uuid4().hex}",
            "output_index": block.index,
        }
        self._emit(
            "response.output_item.added", output_index=block.index, item=self._item(block, "in_progress")
        )
        if block.kind is not BlockKind.TOOL_CALL:
            self._place["content_index"] = 0
            self._emit("response.content_part.added", **self._place, part=_part(block))

    def _on_delta(self, block: ContentBlock, text: str) -> None:
        self._emit(f"{_EVENT_PREFIXES[block.kind]}.delta", **self._place, delta=text, **_no_logprobs(block))

    def _on_close(self, block: ContentBlock, is_cut_off: bool) -> None:
        done = f"{_EVENT_PREFIXES[block.kind]}.done"
        if block.kind is BlockKind.TOOL_CALL:
            self._emit(done, **self._place, name=block.call.name, arguments=block.text)
        else:
            self._emit(done, **self._place, text=block.text, **_no_logprobs(block))
            self._emit("response.content_part.done", **self._place, part=_part(block))
        self._items.append(self._item(block, "incomplete" if is_cut_off else "completed"))
        self._emit("response.output_item.done", output_index=block.index, item=self._items[-1])

    def _on_finish(self, summary: pb.Summary) -> None:
        response = self.answer(summary)
        self._emit(f"response.{response['status']}", response=response)

    def _on_failure(self, failure: RequestError) -> None:
        code = "invalid_prompt" if failure.is_client_error else "server_error"
        code = "rate_limit_exceeded" if failure.code is ErrorCode.RESOURCE_EXHAUSTED else code
        error = error_body(failure)["error"]
        if self._started:  # a response's error has fewer codes
            cause = {"code": code, "message": error["message"]}
            self._emit("response.failed", response=self._response("failed", error=cause))
        # The openai package raises only for an event that has `error`.
        self._emit("error", **{name: error[name] for name in ("code", "message", "param")}, error=error)

    def _emit(self, event_type: str, **fields: Any) -> None:
        super()._emit(event_type, sequence_number=next(self._sequence_numbers), **fields)

    def _response(self, status: str, **fields: Any) -> Json:
        parent, sampling = self._parent, self._parent.children[0].sampling
        return {
            "id": f"resp_{parent.request_id}",
            "object": "response",
            "created_at": parent.origin.created,
            "model": parent.model_name,
            "system_fingerprint": parent.system_fingerprint,
            "status": status,
            "output": list(self._items),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
            **self._settings,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **fields,
        }

    def _item(self, block: ContentBlock, status: str) -> Json:
        item = {"id": self._place["item_id"], "status": status}
        if block.kind is BlockKind.TOOL_CALL:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind is BlockKind.REASONING:
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}


def _part(block: ContentBlock) -> Json:
    if block.kind is BlockKind.REASONING:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _no_logprobs(block: ContentBlock) -> Json:
    return {"logprobs": []} if block.kind is BlockKind.TEXT else {}
