import asyncio
import logging

import grpc
import pytest

from crossfeed.cluster.router.dispatch import controller_client
from crossfeed.cluster.router.dispatch.dispatcher import Dispatcher
from crossfeed.core.files import read_json
from crossfeed.proto import control_pb2 as pb
from crossfeed.proto.control_pb2_grpc import add_ControllerServiceServicer_to_server
from tests.cluster.router.live import until, view_of


class FlakyController:
    """Sends one view, and the model's tokenizer once `fault` is cleared."""

    def __init__(self, fault):
        self.fault = fault

    async def Watch(self, reports, context):
        yield view_of()
        await asyncio.Future()

    async def FetchFiles(self, request, context):
        if self.fault == "error":
            await context.abort(grpc.StatusCode.INTERNAL, "the disk failed")
        yield pb.FilePiece(name="tokenizer.json", content=b"{" if self.fault else b"{}")


@pytest.mark.parametrize("fault", ["error", "damaged file"])
def test_a_failed_tokenizer_fetch_is_tried_again(fault, monkeypatch, caplog):
    async def prepare(model):
        read_json(model.folder / "tokenizer.json")

    async def run():
        server, controller, dispatcher = grpc.aio.server(), FlakyController(fault), Dispatcher()
        add_ControllerServiceServicer_to_server(controller, server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        following = asyncio.create_task(
            controller_client.ControllerClient(dispatcher).follow(address, prepare)
        )
        async with asyncio.timeout(30):
            await until(lambda: dispatcher.status().warnings)
            assert (
                "cannot serve m" in dispatcher.status().warnings[0] and not dispatcher.status().served_names
            )
            controller.fault = None
            await until(lambda: dispatcher.status().served_names)
        assert not dispatcher.status().warnings
        following.cancel()
        await asyncio.wait([following])
        await dispatcher.close()
        await server.stop(None)

    caplog.set_level(logging.CRITICAL)
    monkeypatch.setattr(controller_client, "_RETRY_SECONDS", 0.01)
    asyncio.run(run())
