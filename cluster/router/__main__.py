"""The router's process.

`serve` starts it and reads its reports from stdout. On stdin it sends the controller's address, and
by closing stdin it ends the router.
"""

import argparse
import asyncio
import gc
import json
import logging
import sys

import grpc
import uvloop
from aiohttp.http_exceptions import BadHttpMessage

from crossfeed.cluster.api.grpc_api import start_grpc
from crossfeed.cluster.api.http_api import start_http
from crossfeed.cluster.router.dispatcher import Dispatcher
from crossfeed.cluster.router.fleet import Fleet
from crossfeed.cluster.router.generation import Generator
from crossfeed.core.errors import SetupError
from crossfeed.core.network import INTERNAL_GRPC_OPTIONS
from crossfeed.proto.control_pb2 import RouterReport
from crossfeed.proto.control_pb2_grpc import ControllerServiceStub

_RETRY_SECONDS = 1.0


async def _route(host: str, port: int, http_port: int) -> None:
    dispatcher = Dispatcher()
    generator = Generator(dispatcher)
    grpc_server, port = await start_grpc(generator, dispatcher, host, port)
    try:
        _, http_port = await start_http(generator, dispatcher, host, http_port)
        _tell_parent(port=port, http_port=http_port)
        parent = await _open_stdin()
        if not (controller := (await parent.readline()).decode().strip()):
            return
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(_follow_controller(controller, dispatcher.fleet)),
                group.create_task(_announce_when_ready(dispatcher, generator)),
            ]
            await parent.read()
            for task in tasks:
                task.cancel()
    finally:
        await grpc_server.stop(grace=None)


async def _follow_controller(address: str, fleet: Fleet) -> None:
    """While the controller is away, the router goes on with the replicas that it knows."""
    async with grpc.aio.insecure_channel(address, INTERNAL_GRPC_OPTIONS) as channel:
        while True:
            try:
                async for view in ControllerServiceStub(channel).Watch(
                    iter([RouterReport()]), wait_for_ready=True
                ):
                    fleet.update(view)
            except grpc.aio.AioRpcError as error:
                logging.warning("lost the controller: %s", error.details())
            await asyncio.sleep(_RETRY_SECONDS)


async def _announce_when_ready(dispatcher: Dispatcher, generator: Generator) -> None:
    await dispatcher.wait_for_cluster()
    await generator.prepare()
    gc.freeze()
    _tell_parent(ready=True)


async def _open_stdin() -> asyncio.StreamReader:
    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), sys.stdin
    )
    return reader


def _tell_parent(**report: object) -> None:
    print(json.dumps(report), flush=True)


def _is_not_a_malformed_request(record: logging.LogRecord) -> bool:
    """The client has had its 400. A traceback would suggest a fault here."""
    return not (record.exc_info and isinstance(record.exc_info[1], BadHttpMessage))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("host")
    parser.add_argument("port", type=int)
    parser.add_argument("http_port", type=int)
    logging.basicConfig(format="router: %(message)s")
    logging.getLogger("aiohttp.server").addFilter(_is_not_a_malformed_request)
    try:
        uvloop.run(_route(**vars(parser.parse_args())))
    except SetupError as error:
        _tell_parent(error=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
