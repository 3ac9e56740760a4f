"""Health, draining and traces."""

import asyncio
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from crossfeed.core.errors import SetupError
from crossfeed.proto import inference_pb2 as pb
from crossfeed.proto.inference_pb2_grpc import InferenceServiceStub
from tests.cluster.router.api.test_openai import events, send
from tests.cluster.router.api.test_security import SCALE, channel_to, fetch, grpc_status
from tests.support.scripted import EOS, HANG, ScriptedBackend, api_server, ids, wait_for

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
STREAM = pb.GenerateStreamRequest(request={"text": "x"})


def test_grpc_health_follows_readiness(front, backend):
    with channel_to(front) as channel:
        health = HealthStub(channel)
        watch = health.Watch(HealthCheckRequest())
        assert next(watch).status == SERVING
        backend.model = None
        assert next(watch).status == NOT_SERVING
        services = ("", "crossfeed.v1.InferenceService", "crossfeed.v1.AdminService")
        assert [health.Check(HealthCheckRequest(service=s)).status for s in services] == [
            NOT_SERVING,
            NOT_SERVING,
            SERVING,
        ]
        assert health.Check.future(HealthCheckRequest(service="other")).code() == grpc.StatusCode.NOT_FOUND


def test_a_refused_change_and_a_cancelled_call_are_logged_as_what_they_are(front, backend, caplog):
    def lines():
        return [record.fields for record in caplog.records if record.name == "crossfeed.requests"]

    caplog.set_level(logging.INFO, "crossfeed.requests")
    backend.script = [ids(" one"), HANG]
    with channel_to(front) as channel:
        assert grpc_status(channel, SCALE) == "UNAVAILABLE"  # there is no controller
        stream = InferenceServiceStub(channel).GenerateStream(STREAM)
        next(stream)
        stream.cancel()
        wait_for(lambda: len(lines()) == 2)
    figures = {
        line["outcome"]: (line.get("completion_tokens"), line.get("decode_replica")) for line in lines()
    }
    assert figures == {"unavailable": (None, None), "cancelled": (1, "decode-0/1")}


def test_a_drain_is_announced_and_waits_for_open_streams():
    backend, go_on = ScriptedBackend(), asyncio.Event()
    backend.script = [ids(" one"), go_on, [EOS]]
    with api_server(backend) as front, channel_to(front) as channel:
        watch, stream = (
            HealthStub(channel).Watch(HealthCheckRequest()),
            InferenceServiceStub(channel).GenerateStream(STREAM),
        )
        with send(front, "/v1/completions", {"prompt": "x"}) as connection:
            wait_for(lambda: backend.active == 2)
            assert next(watch).status == SERVING
            drain = front.start(front.server.drain(600))
            assert next(watch).status == NOT_SERVING
            assert [fetch(front, path)[0] for path in ("/readyz", "/healthz")] == [503, 200]
            wait_for(lambda: HealthStub(channel).Check.future(HealthCheckRequest()).exception())
            assert not drain.done()
            front.loop.call_soon_threadsafe(go_on.set)
            response = connection.getresponse()
            assert (response.status, response.headers["Connection"]) == (200, "close")
        assert list(stream)[-1].delta.summary.finish_reason == pb.FINISH_REASON_STOP
        drain.result(60)
        with pytest.raises(OSError):
            fetch(front, "/healthz")


def test_streams_that_outlast_a_drain_end_as_unavailable():
    backend = ScriptedBackend()
    backend.script = [ids(" one"), HANG]
    with api_server(backend) as front, channel_to(front) as channel:
        stream = InferenceServiceStub(channel).GenerateStream(STREAM)
        with send(front, "/v1/completions", {"prompt": "x", "stream": True}) as connection:
            response, _ = connection.getresponse(), next(stream)
            front.start(front.server.drain(600))
            front.start(front.server.drain(0)).result(60)
            assert events(response.read().decode())[-1]["error"]["code"] == "unavailable"
        assert stream.code() == grpc.StatusCode.UNAVAILABLE
    assert backend.active == 0


def test_a_trace_joins_the_callers_and_shows_where_the_time_went(monkeypatch):
    bodies = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(200)
            self.end_headers()

    trace_id, parent_id = "ab" * 16, "cd" * 8
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with api_server(ScriptedBackend()) as front, channel_to(front) as channel:
            metadata = [("traceparent", f"00-{trace_id}-{parent_id}-01"), ("x-request-id", "mine")]
            InferenceServiceStub(channel).Generate(pb.GenerateRequest(text="secret"), metadata=metadata)
            fetch(front, "/v1/completions", body=b'{"prompt": "secret", "model": "secret"}')
        collector.shutdown()

    assert all(path == "/v1/traces" and b"secret" not in body for path, body in bodies)
    batches = [
        batch for _, body in bodies for batch in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    spans = {span.name: span for batch in batches for scope in batch.scope_spans for span in scope.spans}
    call, failed = spans.pop("crossfeed.v1.InferenceService/Generate"), spans.pop("/v1/completions")
    assert (call.trace_id.hex(), call.parent_span_id.hex(), failed.status.message) == (
        trace_id,
        parent_id,
        "not_found",
    )
    attributes = {pair.key: pair.value for pair in call.attributes}
    assert attributes["crossfeed.request_id"].string_value == "mine"
    assert attributes["gen_ai.usage.output_tokens"].int_value == 4
    assert list(spans) == ["admit", "queue", "prefill", "kv_transfer", "decode"]
    for span in spans.values():
        assert span.parent_span_id == call.span_id
        assert call.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(SetupError, match="http/protobuf"), api_server(ScriptedBackend()):
        pass
