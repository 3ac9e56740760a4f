"""The two ways in which a benchmark reaches a server. Both send greedy requests of a fixed length."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from crossfeed import AsyncClient, CrossfeedError, Options
from crossfeed.cluster.bench.openai_server import OpenAiServer
from crossfeed.cluster.bench.workload import PromptKind


class Counts(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int


class Served(NamedTuple):
    model: str
    max_context: int | None
    vocab_size: int | None


class Target(Protocol):
    served: Served

    async def send(self, prompt: list[int] | str, output_tokens: int, arrived: Callable[[], None]) -> Counts:
        """Calls `arrived` for each message that has tokens. Raises CrossfeedError."""


@dataclass
class _Grpc:
    client: AsyncClient
    served: Served
    kind: PromptKind
    ignore_eos: bool

    async def send(self, prompt: list[int] | str, output_tokens: int, arrived: Callable[[], None]) -> Counts:
        options: Options = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": self.ignore_eos}
        if self.kind is PromptKind.CHAT:
            stream = self.client.stream_chat([{"role": "user", "content": str(prompt)}], **options)
        else:
            stream = self.client.stream(prompt, **options)
        async with stream:
            async for chunk in stream:
                if chunk.token_ids:
                    arrived()
            usage = (await stream.answer()).summary.usage
        return Counts(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)


@dataclass
class _Http:
    server: OpenAiServer
    served: Served
    kind: PromptKind
    ignore_eos: bool

    async def send(self, prompt: list[int] | str, output_tokens: int, arrived: Callable[[], None]) -> Counts:
        body: dict[str, Any] = {"model": self.served.model, "max_tokens": output_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.ignore_eos:
            body["ignore_eos"] = True
        if self.kind is PromptKind.CHAT:
            route, body["messages"] = "chat/completions", [{"role": "user", "content": prompt}]
        else:
            route, body["prompt"] = "completions", prompt
        usage, finished = None, False
        async for event in self.server.events(route, body):
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                finished = finished or bool(choice.get("finish_reason"))
                if _has_tokens(choice):
                    arrived()
        if not finished:
            raise CrossfeedError("the stream ended before the answer")
        if not (usage and {"prompt_tokens", "completion_tokens"} <= usage.keys()):
            raise CrossfeedError("the server's streams report no usage, so their tokens cannot be counted")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Counts(usage["prompt_tokens"], usage["completion_tokens"], cached)


def _has_tokens(choice: dict[str, Any]) -> bool:
    """A token may have no text yet. But servers also send the role ahead, and the finish reason behind."""
    delta = choice.get("delta") or {}
    if choice.get("text") or any(value for name, value in delta.items() if name != "role"):
        return True
    return not choice.get("finish_reason") and "role" not in delta


@asynccontextmanager
async def over_grpc(
    client: AsyncClient, model: str | None, kind: PromptKind, ignore_eos: bool
) -> AsyncIterator[Target]:
    async with client:
        first = (await client.models())[0]
        yield _Grpc(
            client, Served(model or first.name, first.max_context, first.vocab_size), kind, ignore_eos
        )


@asynccontextmanager
async def over_http(
    server: OpenAiServer, model: str | None, kind: PromptKind, ignore_eos: bool
) -> AsyncIterator[Target]:
    async with server:
        yield _Http(server, Served(*await server.model(model), None), kind, ignore_eos)
