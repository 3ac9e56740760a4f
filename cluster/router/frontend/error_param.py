"""Names the field that a request was refused for, as the error's `param`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from crossfeed.cluster.router.frontend.input_processor import PromptInput
from crossfeed.core.errors import ContextLengthError, ErrorCode, RequestError
from crossfeed.proto import inference_pb2 as pb

# The words by which our messages name each field. Only these names reach the log, never a client's text.
_FIELDS = {
    **{name: name for name in pb.Sampling.DESCRIPTOR.fields_by_name},
    **{name: name for name in ("cache_salt", "reasoning_effort", "resume", "tools")},
    **{name: name for name in ("continue_final_message", "thinking_token_budget", "truncate_prompt_tokens")},
    "allowed_tools": "tool_choice",
    "resumed": "resume",
    "tool call": "messages",
    "chosen tool": "tool_choice",
    "tool call is required": "tool_choice",
    "tool": "tools",
    "template's arguments": "chat_template_kwargs",
    "schema of tool": "tools",
    **dict.fromkeys(("schema", "regex", "grammar", "choice"), "response_format"),
}
_MENTION = re.compile(rf"\b({'|'.join(sorted(_FIELDS, key=len, reverse=True))})s?\b")


@contextmanager
def naming_param(request: PromptInput) -> Iterator[None]:
    """Gives a refusal without a `param` the first field that its message names, or else the prompt."""
    try:
        yield
    except RequestError as error:
        if error.is_client_error and error.param is None:
            error.param = _param(error, "messages" if isinstance(request, pb.ChatRequest) else "prompt")
        raise


def _param(error: RequestError, prompt: str) -> str:
    if error.code is ErrorCode.NOT_FOUND:
        return "model"
    mention = _MENTION.search(str(error))
    return _FIELDS[mention[1]] if mention and not isinstance(error, ContextLengthError) else prompt
