"""POST /tokenize and /detokenize, as vLLM and SGLang have them."""

from collections.abc import Sequence
from typing import Annotated

from aiohttp import web
from pydantic import Field

from crossfeed.cluster.router.api.http_body import encode_json
from crossfeed.cluster.router.api.http_middleware import parent_of
from crossfeed.cluster.router.api.openai.chat import ChatBody
from crossfeed.cluster.router.api.request_body import JsonObject, RequestBody, as_text
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.frontend.input_processor import PromptInput
from crossfeed.cluster.router.frontend.threadpool import run_in_thread_if_large
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import RequestError
from crossfeed.core.protocol.request import extremes
from crossfeed.core.protocol.sampling import check_token_ids
from crossfeed.proto import inference_pb2 as pb

_BYTES_PER_TOKEN = 8  # in JSON


class _TokenizeBody(ChatBody):
    """Has a prompt, or else the messages and options of a chat completion."""

    prompt: str | None = None
    return_token_strs: bool = False

    @classmethod
    def prepare(cls, fields: JsonObject) -> JsonObject:
        if (fields.get("prompt") is None) == (fields.get("messages") is None):
            raise RequestError("give either prompt or messages", param="prompt")
        if fields.get("prompt") is not None and fields.get("tools"):
            raise RequestError("tools need messages, not a prompt", param="tools")
        return super().prepare(fields | {"messages": fields.get("messages") or []})

    def inputs(self) -> Sequence[PromptInput]:
        if self.prompt is None:
            return super().inputs()
        return [pb.GenerateRequest(**self.request_fields(), text=as_text(self.prompt))]


class _DetokenizeBody(RequestBody):
    tokens: Annotated[
        list[Annotated[int, Field(ge=0, lt=2**31)]],
        Field(max_length=limits.OVERLONG_PROMPT_TOKENS, fail_fast=True),
    ]
    skip_special_tokens: bool = False

    def inputs(self) -> list[PromptInput]:
        return []


async def tokenize(state: ServerState, request: web.Request) -> web.Response:
    parent = parent_of(request)
    async with state.tracker.track(request.path, parent, request.headers):
        body, (prompt,) = await _TokenizeBody.read(request)
        model = state.llm.choose_model(parent, body.model)
        tokenizer = (await state.llm.input_processor(model)).tokenizer
        tokens = await state.llm.tokenize(parent, prompt)
        size = _BYTES_PER_TOKEN * len(tokens) * (1 + body.return_token_strs)
        parent.answer_bytes.resize(size)

        def write() -> str:
            names = list(map(tokenizer.spelling, tokens)) if body.return_token_strs else None
            answer = {"count": len(tokens), "max_model_len": model.max_context, "tokens": list(tokens)}
            return encode_json({**answer, "token_strs": names}, size)

        return web.json_response(text=await run_in_thread_if_large(size, write))


async def detokenize(state: ServerState, request: web.Request) -> web.Response:
    parent = parent_of(request)
    async with state.tracker.track(request.path, parent, request.headers):
        body, _ = await _DetokenizeBody.read(request)
        model = state.llm.choose_model(parent, body.model)
        tokenizer = (await state.llm.input_processor(model)).tokenizer

        def decode() -> str:
            check_token_ids("tokens", extremes(body.tokens), model.vocab_size)
            size = sum(map(len, map(tokenizer.piece, body.tokens)))
            limits.check_count("bytes in the text", size, limits.ANSWER_BYTES // 4)
            return tokenizer.decode(body.tokens, body.skip_special_tokens)

        try:
            text = await run_in_thread_if_large(_BYTES_PER_TOKEN * len(body.tokens), decode)
        except RequestError as error:
            error.param = "tokens"
            raise
        answer = encode_json({"prompt": text, "text": text})  # vLLM's name, and SGLang's
        parent.answer_bytes.resize(len(answer))
        return web.json_response(text=answer)
