"""The public HTTP routes."""

import time
from functools import partial
from http import HTTPStatus

import prometheus_client
from aiohttp import web

from crossfeed.cluster.api.common import MAX_REQUEST_BYTES, cannot_listen, check_port
from crossfeed.cluster.api.completions import complete
from crossfeed.cluster.api.http_errors import errors_as_json
from crossfeed.cluster.router.backend import Backend
from crossfeed.cluster.router.generation import Generator
from crossfeed.cluster.router.metrics import REGISTRY


async def start_http(
    generator: Generator, backend: Backend, host: str, port: int
) -> tuple[web.AppRunner, int]:
    """Returns the running server and its port, which the system picks if `port` is 0."""
    check_port(host, port, "--http-port")
    app = web.Application(middlewares=[errors_as_json], client_max_size=MAX_REQUEST_BYTES)
    app.router.add_get("/healthz", _health)
    app.router.add_get("/readyz", partial(_readiness, backend))
    app.router.add_get("/metrics", _metrics)
    app.router.add_get("/v1/models", partial(_models, generator, int(time.time())))
    app.router.add_post("/v1/completions", partial(complete, generator))

    # With handler_cancellation, a client that disconnects cancels its handler, and so its work.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
    except OSError as error:
        await runner.cleanup()
        raise cannot_listen(host, port, "--http-port", error) from None
    return runner, runner.addresses[0][1]


async def _health(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _readiness(backend: Backend, request: web.Request) -> web.Response:
    if backend.status().ready:
        return web.Response(text="ready\n")
    return web.Response(text="not ready\n", status=HTTPStatus.SERVICE_UNAVAILABLE)


async def _metrics(request: web.Request) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=prometheus_client.generate_latest(REGISTRY), headers=headers)


async def _models(generator: Generator, started: int, request: web.Request) -> web.Response:
    model = generator.model
    shared = {
        "object": "model",
        "created": started,
        "owned_by": "crossfeed",
        "max_model_len": model.max_context,
    }
    return web.json_response({"object": "list", "data": [{"id": name, **shared} for name in model.names]})
