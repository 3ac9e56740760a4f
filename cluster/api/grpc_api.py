"""The public gRPC services."""

from contextlib import aclosing
from typing import Any

import grpc

from crossfeed.cluster.api.admin_api import Admin
from crossfeed.cluster.api.common import MAX_REQUEST_BYTES, cannot_listen, check_port, for_client
from crossfeed.cluster.router.backend import Backend
from crossfeed.cluster.router.generation import Chunk, Generator
from crossfeed.core.network import join_address
from crossfeed.proto import admin_pb2_grpc
from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto import inference_pb2_grpc as rpc

_OPTIONS = (
    # By default a second server shares a busy port silently, and takes half of its calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # By default gRPC starts cancelling calls when 1,000 arrive faster than the loop takes them.
    ("grpc.server.max_pending_requests", 65536),
    ("grpc.server.max_pending_requests_hard_limit", 65536),
)

# An error may quote the request, and clients drop a status whose escaped text exceeds 8 KiB.
_MAX_ERROR_CHARACTERS = 512


class _Inference(rpc.InferenceServiceServicer):
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    # It writes instead of yielding: gRPC abandons a generator without closing it, and the work would go on.
    async def Generate(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext[Any, pb.GenerateResponse]
    ) -> None:
        try:
            job = await self._generator.admit(request)
            async with aclosing(self._generator.run(job)) as chunks:
                async for chunk in chunks:
                    await context.write(_response(chunk))
        except grpc.aio.InternalError:
            pass  # the client left during a write
        except Exception as error:
            failure = for_client(error)
            await context.abort(grpc.StatusCode[failure.code], str(failure)[:_MAX_ERROR_CHARACTERS])


def _response(chunk: Chunk) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        text=chunk.text, token_ids=chunk.token_ids, logprobs=chunk.logprobs, summary=chunk.summary
    )


async def start_grpc(
    generator: Generator,
    backend: Backend,
    host: str,
    port: int,
    admin: admin_pb2_grpc.AdminServiceServicer | None = None,
) -> tuple[grpc.aio.Server, int]:
    """Returns the running server and its port, which the system picks if `port` is 0."""
    check_port(host, port, "--port")
    server = grpc.aio.server(options=_OPTIONS)
    rpc.add_InferenceServiceServicer_to_server(_Inference(generator), server)
    admin_pb2_grpc.add_AdminServiceServicer_to_server(admin or Admin(backend), server)
    try:
        bound = server.add_insecure_port(join_address(host, port))
    except RuntimeError as error:
        raise cannot_listen(host, port, "--port", error) from None
    await server.start()
    return server, bound
