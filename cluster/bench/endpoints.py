"""The benchmark's gRPC and HTTP endpoints. Both send greedy requests of a fixed length."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from crossfeed import AsyncClient, CrossfeedError, Options
from crossfeed.cluster.bench.openai_client import OpenAiClient
from crossfeed.cluster.router.api.connections import raise_file_limit


class TokenCounts(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int


class EndpointModel(NamedTuple):
    model: str
    max_context: int | None
    vocab_size: int | None


@dataclass
class GrpcEndpoint:
    client: AsyncClient
    served: EndpointModel
    chat: bool
    ignore_eos: bool

    async def send(
        self, prompt: list[int] | str, output_tokens: int, on_tokens: Callable[[], None]
    ) -> TokenCounts:
        options: Options = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": self.ignore_eos}
        if self.chat:
            stream = self.client.stream_chat([{"role": "user", "content": str(prompt)}], **options)
        else:
            stream = self.client.stream(prompt, **options)
        async with stream:
            async for chunk in stream:
                if chunk.token_ids:
                    on_tokens()
            usage = (await stream.answer()).summary.usage
        return TokenCounts(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)


@dataclass
class HttpEndpoint:
    server: OpenAiClient
    served: EndpointModel
    chat: bool
    ignore_eos: bool
    sampling: Mapping[str, float] = field(default_factory=dict)  # in place of greedy

    async def send(
        self, prompt: list[int] | str, output_tokens: int, on_tokens: Callable[[], None]
    ) -> TokenCounts:
        body: dict[str, Any] = {"model": self.served.model, "max_tokens": output_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **self.sampling}
        if self.ignore_eos:
            body["ignore_eos"] = True
        if self.chat:
            route, body["messages"] = "chat/completions", [{"role": "user", "content": prompt}]
        else:
            route, body["prompt"] = "completions", prompt
        try:
            async with aclosing(self.server.events(route, body)) as events:
                return await _read_stream(events, on_tokens)
        except (ValueError, TypeError, AttributeError) as error:
            raise CrossfeedError(
                f"{self.server.url} does not stream as OpenAI's API does: {error!r}"
            ) from None


# `send` calls `on_tokens` for each message that has tokens, and raises CrossfeedError.
BenchEndpoint = GrpcEndpoint | HttpEndpoint


async def _read_stream(events: AsyncIterator[dict[str, Any]], on_tokens: Callable[[], None]) -> TokenCounts:
    usage, finished = None, False
    async for event in events:
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            finished = finished or bool(choice.get("finish_reason"))
            if _has_tokens(choice):
                on_tokens()
    if not finished:
        raise CrossfeedError("the stream ended without a finish reason")
    if not (usage and {"prompt_tokens", "completion_tokens"} <= usage.keys()):
        raise CrossfeedError("the server's streams report no usage, so their tokens cannot be counted")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return TokenCounts(int(usage["prompt_tokens"]), int(usage["completion_tokens"]), int(cached))


def _has_tokens(choice: dict[str, Any]) -> bool:
    """Whether a delta has a token, even one with no text yet, rather than only the role or the finish reason."""
    delta = choice.get("delta") or {}
    if choice.get("text") or any(value for name, value in delta.items() if name != "role"):
        return True
    return not choice.get("finish_reason") and "role" not in delta


@asynccontextmanager
async def over_grpc(
    client: AsyncClient, model: str | None, chat: bool, ignore_eos: bool
) -> AsyncIterator[BenchEndpoint]:
    async with client:
        listed = await client.models()
        # The warm-up request reports an unknown name.
        chosen = next((each for each in listed if each.name == model), listed[0])
        yield GrpcEndpoint(
            client,
            EndpointModel(model or chosen.name, chosen.max_context, chosen.vocab_size),
            chat,
            ignore_eos,
        )


@asynccontextmanager
async def over_http(
    server: OpenAiClient, model: str | None, chat: bool, ignore_eos: bool
) -> AsyncIterator[BenchEndpoint]:
    raise_file_limit()  # each concurrent request takes a connection
    async with server:
        yield HttpEndpoint(server, EndpointModel(*await server.model(model), None), chat, ignore_eos)
