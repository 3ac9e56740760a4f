"""The router as `serve` starts it.

It reports on stdout. On stdin it is sent the controller's address, and it ends when stdin does.
"""

import asyncio
import json
import sys

import uvloop

from crossfeed.cluster.logs import log_progress
from crossfeed.cluster.router.api.server import ApiServer
from crossfeed.cluster.router.process import route
from crossfeed.cluster.router.settings import RouterSettings
from crossfeed.cluster.signals import run_until_first_completes
from crossfeed.core.errors import SetupError


async def _route_for_parent(settings: RouterSettings) -> None:
    loop, parent = asyncio.get_running_loop(), asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(parent), sys.stdin)
    controller: asyncio.Future[str] = loop.create_future()

    async def listen() -> None:
        if line := await parent.readline():
            controller.set_result(line.decode().strip())
            await parent.read()

    async def find_controller(server: ApiServer) -> str:
        _tell_parent(port=server.port, http_port=server.http_port)
        return await controller

    await run_until_first_completes(
        route(settings, find_controller, lambda _: _tell_parent(ready=True), wait_until_settled=True),
        listen(),
    )


def _tell_parent(**report: object) -> None:
    print(json.dumps(report), flush=True)


def main() -> None:
    settings = RouterSettings.model_validate_json(sys.argv[1])
    log_progress(settings.log_format)
    try:
        uvloop.run(_route_for_parent(settings))
    except SetupError as error:
        _tell_parent(error=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
