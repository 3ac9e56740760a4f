"""A minimal OpenAI client. The `openai` package costs too much CPU per token for a load generator."""

import json
import re
import socket
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Self

import aiohttp

from crossfeed import CrossfeedError, InvalidRequestError, UnavailableError

_CONNECT_SECONDS = 30
_KEEPALIVE_SECONDS = 30
# vLLM closes a connection that has been idle for 5 s, and a request that is sent just then fails.
_MAX_IDLE_SECONDS = 1
_MAX_EVENT_BYTES = 2**22
_MAX_ERROR_CHARACTERS = 300
_JSON = {"Content-Type": "application/json"}


class HttpReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class OpenAiClient:
    def __init__(
        self, url: str, key: str | None, tls: ssl.SSLContext | None = None, server_name: str | None = None
    ) -> None:
        """`url` may end in /v1 or not."""
        if not re.match(r"https?://[^/\s]", url):
            raise InvalidRequestError(f"a URL must be like http://127.0.0.1:8000, not {url!r}")
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._tls = tls or True
        self._server_name = server_name

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_MAX_IDLE_SECONDS, ssl=self._tls, socket_factory=_keepalive_socket
            ),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            read_bufsize=_MAX_EVENT_BYTES,
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def model(self, name: str | None) -> tuple[str, int | None]:
        """Returns the model name to request, and its context length if the server lists it."""
        try:
            async with self._request("GET", "models", None) as response:
                listed = {
                    each["id"]: each.get("max_model_len")
                    for each in json.loads(await response.read())["data"]
                }
        except CrossfeedError:
            if name is None:
                raise
            listed = {}
        if name is None and not listed:
            raise InvalidRequestError(f"{self.url} lists no model, so one must be named")
        name = name or next(iter(listed))
        return name, listed.get(name)

    async def post(self, route: str, body: dict[str, Any]) -> Any:
        async with self._request("POST", route, body) as response:
            return json.loads(await response.read())

    async def events(self, route: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        async with self._request("POST", route, body) as response:
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[len(b"data:") :].strip()) != b"[DONE]":
                    event = json.loads(data)
                    if event.get("error"):
                        raise CrossfeedError(error_message(data))
                    yield event

    async def send(self, method: str, route: str, body: bytes | None = None) -> HttpReply:
        """Returns the reply, whatever its status. Raises UnavailableError if there is none."""
        async with self._connect(method, route, data=body, headers=_JSON) as response:
            return HttpReply(response.status, response.headers, await response.read())

    @asynccontextmanager
    async def _request(self, method: str, route: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._connect(method, route, json=body) as response:
            if not response.ok:
                kind = InvalidRequestError if response.status in (400, 422) else CrossfeedError
                raise kind(
                    f"{response.url} answered {response.status}: {error_message(await response.read())}"
                )
            yield response

    @asynccontextmanager
    async def _connect(
        self, method: str, route: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self.url}/v1/{route}"
        try:
            async with self._session.request(
                method, url, server_hostname=self._server_name, **options
            ) as response:
                yield response
        except aiohttp.ClientError as error:
            raise UnavailableError(f"{url} is unavailable: {' '.join(str(error).split())}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CrossfeedError(f"{url} does not answer as OpenAI's API does: {error!r}") from None


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """An unstreamed answer is silent for minutes. A NAT would drop the flow, and a lost host would go unnoticed."""
    link = socket.socket(*address[:3])
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):  # macOS lacks it
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            link.setsockopt(socket.IPPROTO_TCP, option, _KEEPALIVE_SECONDS)
    return link


def error_message(body: bytes) -> str:
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:_MAX_ERROR_CHARACTERS]
