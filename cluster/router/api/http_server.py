"""The public HTTP server."""

import asyncio
import logging
import ssl
import time
from functools import partial
from http import HTTPStatus
from importlib import metadata
from typing import NamedTuple

import prometheus_client
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from crossfeed.cluster.router.api import connections, status_page, tokenize
from crossfeed.cluster.router.api.anthropic import messages
from crossfeed.cluster.router.api.block_serving import create_blocks
from crossfeed.cluster.router.api.cluster_metrics import RouterCollector
from crossfeed.cluster.router.api.http_body import LARGE_PIECE_LOCK
from crossfeed.cluster.router.api.http_middleware import add_headers, request_middleware
from crossfeed.cluster.router.api.openai import chat, completions, responses
from crossfeed.cluster.router.api.openai.serving import create_completion
from crossfeed.cluster.router.api.server_state import ServerState
from crossfeed.cluster.router.api.settings import ApiServerSettings
from crossfeed.cluster.router.api.sockets import cannot_listen, check_port
from crossfeed.cluster.tokenizer import limits
from crossfeed.core.errors import ErrorCode, RequestError


def build_app(state: ServerState, needs_certificate: bool) -> web.Application:
    app = web.Application(
        middlewares=[request_middleware(state, needs_certificate)], client_max_size=limits.REQUEST_BYTES
    )
    app[LARGE_PIECE_LOCK] = asyncio.Lock()
    started = int(time.time())
    app.router.add_get("/healthz", _health)
    app.router.add_get("/readyz", partial(_readiness, state))
    app.router.add_get("/health", partial(_readiness, state))
    app.router.add_get("/version", _version)
    app.router.add_get("/metrics", partial(_metrics, RouterCollector(state.deployments)))
    app.router.add_get("/v1/models", partial(_models, state, started))
    app.router.add_get("/v1/models/{name:.+}", partial(_model, state, started))
    app.router.add_post("/v1/completions", partial(create_completion, state, completions.CompletionBody))
    app.router.add_post("/v1/chat/completions", partial(create_completion, state, chat.ChatBody))
    app.router.add_post("/v1/responses", partial(create_blocks, state, responses.ResponsesBody))
    app.router.add_post("/v1/messages", partial(create_blocks, state, messages.MessagesBody))
    app.router.add_post("/v1/messages/count_tokens", partial(messages.count_tokens, state))
    for prefix in ("", "/v1"):  # SGLang has both
        app.router.add_post(f"{prefix}/tokenize", partial(tokenize.tokenize, state))
        app.router.add_post(f"{prefix}/detokenize", partial(tokenize.detokenize, state))
    app.add_routes(status_page.routes(state.deployments))
    return app


class HttpServer(NamedTuple):
    listener: asyncio.Server
    runner: web.AppRunner

    @property
    def port(self) -> int:
        return int(self.listener.sockets[0].getsockname()[1])

    async def close(self) -> None:
        self.listener.close()
        await self.runner.cleanup()


async def start_http(
    state: ServerState, settings: ApiServerSettings, tls: ssl.SSLContext | None
) -> HttpServer:
    check_port(settings.host, settings.http_port, "--http-port")
    logging.getLogger("aiohttp.server").addFilter(_is_not_a_malformed_request)
    app = build_app(state, needs_certificate=bool(settings.tls_client_ca))
    app.on_response_prepare.append(partial(add_headers, state))
    # With handler_cancellation, a client that disconnects cancels its handler, and so its work.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    assert runner.server
    try:
        listener = await asyncio.get_running_loop().create_server(
            partial(state.connections.accept, runner.server),
            settings.host,
            settings.http_port,
            backlog=4096,
            ssl=tls,
            ssl_handshake_timeout=connections.HANDSHAKE_SECONDS if tls else None,
        )
    except OSError as error:
        await runner.cleanup()
        raise cannot_listen(settings.host, settings.http_port, "--http-port", error) from None
    return HttpServer(listener, runner)


def _is_not_a_malformed_request(record: logging.LogRecord) -> bool:
    """A log filter. The client has had its 400, and aiohttp would log the offending line, which may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


async def _health(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _readiness(state: ServerState, request: web.Request) -> web.Response:
    if state.ready:
        return web.Response(text="ready\n")
    return web.Response(text="not ready\n", status=HTTPStatus.SERVICE_UNAVAILABLE)


async def _version(request: web.Request) -> web.Response:
    return web.json_response({"version": metadata.version("crossfeed")})


async def _metrics(collector: RouterCollector, request: web.Request) -> web.Response:
    body = prometheus_client.generate_latest(collector)
    return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def _models(state: ServerState, started: int, request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": _model_cards(state, started)})


async def _model(state: ServerState, started: int, request: web.Request) -> web.Response:
    name = request.match_info["name"]
    for model in _model_cards(state, started):
        if model["id"] == name:
            return web.json_response(model)
    raise RequestError(f"model {name!r} is not served here", ErrorCode.NOT_FOUND, param="model")


def _model_cards(state: ServerState, started: int) -> list[dict[str, object]]:
    shared = {"object": "model", "created": started, "owned_by": "crossfeed"}
    return [{"id": model.name, **shared, "max_model_len": model.max_context} for model in state.models()]
