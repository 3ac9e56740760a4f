"""gRPC servers that send exactly the messages and failures that a test lists."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
import pytest

from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto import inference_pb2_grpc as rpc

ORIGIN = pb.Origin(request_id="r-1", model_id="weights", seed=9, created=5)
HANG = "hang"


class Fail(NamedTuple):
    code: str = "UNAVAILABLE"
    retry_after_ms: int | None = None


class Seen(NamedTuple):
    request: object
    metadata: dict
    time: float
    seconds_left: float


def piece(token, *, first=False, last=False, **delta):
    summary = {"request_id": "r-1", "finish_reason": pb.FINISH_REASON_STOP} if last else None
    delta = {"text": f"<{token}>", "token_ids": [token], "position": token, "summary": summary} | delta
    return pb.GenerateStreamResponse(origin=ORIGIN if first else None, delta=delta)


WHOLE = [piece(1, first=True, last=True)]


class FakeRouter(rpc.InferenceServiceServicer):
    """Each call follows the next script, and the last one stays. A script may be a function of the request."""

    def __init__(self, scripts):
        self.scripts = list(scripts)
        self.calls = []
        self.open = set()

    def GenerateStream(self, request, context):
        self.calls.append(
            Seen(request, dict(context.invocation_metadata()), time.monotonic(), context.time_remaining())
        )
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        ended = threading.Event()
        self.open.add(ended)
        if not context.add_callback(ended.set):
            ended.set()
        try:
            for step in script(request) if callable(script) else script:
                if isinstance(step, Fail):
                    hint = (
                        [] if step.retry_after_ms is None else [("retry-after-ms", str(step.retry_after_ms))]
                    )
                    context.set_trailing_metadata([("x-request-id", "r-0"), *hint])
                    context.abort(grpc.StatusCode[step.code], "the cause")
                if step is HANG:
                    ended.wait()
                    return
                yield step
        finally:
            self.open.remove(ended)

    ChatStream = GenerateStream  # their responses are alike on the wire


@pytest.fixture
def router():
    servers = []

    def start(*scripts):
        fake, server = FakeRouter(scripts), grpc.server(ThreadPoolExecutor(16))
        rpc.add_InferenceServiceServicer_to_server(fake, server)
        fake.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        servers.append(server)
        return fake

    yield start
    for server in servers:
        server.stop(None)
