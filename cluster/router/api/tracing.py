"""OpenTelemetry traces. A call's spans are made when it has ended, so that its tokens cost nothing more."""

import os
import time
from collections.abc import Iterator, Mapping

from crossfeed.cluster.router.frontend.parent_request import ParentRequest
from crossfeed.core.errors import SetupError
from crossfeed.proto import inference_pb2 as pb

_Attributes = Mapping[str, str | float]

# The names that OpenTelemetry's conventions have. The other fields are put under `crossfeed.`.
_STANDARD_NAMES = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


def start_tracer() -> "Tracer | None":
    """Returns None unless the environment names a collector. Raises SetupError."""
    if not (_setting("ENDPOINT") and os.environ.get("OTEL_SDK_DISABLED", "").lower() != "true"):
        return None
    if _setting("PROTOCOL") not in ("", "http/protobuf"):
        raise SetupError(
            f"traces are sent as http/protobuf, but the environment asks for {_setting('PROTOCOL')}"
        )
    return Tracer()


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{name}", ""
    )


class Tracer:
    """Exports spans over OTLP. It imports OpenTelemetry itself, which a router without traces is spared."""

    def __init__(self) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "crossfeed")})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("crossfeed")

    def record(
        self, name: str, parent: ParentRequest, headers: Mapping[str, str], fields: _Attributes
    ) -> str:
        """Makes a call's spans, and returns the trace's id."""
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        arrived = time.time_ns() - _nanoseconds(time.monotonic() - parent.arrived_at)
        attributes = {_STANDARD_NAMES.get(key, f"crossfeed.{key}"): value for key, value in fields.items()}
        context = TraceContextTextMapPropagator().extract(headers)
        span = self._tracer.start_span(name, context, trace.SpanKind.SERVER, attributes, start_time=arrived)
        if fields["outcome"] not in ("ok", "cancelled"):
            span.set_status(trace.StatusCode.ERROR, str(fields["outcome"]))
        inside = trace.set_span_in_context(span)
        for span_name, start, end, details in _spans(parent) if span.is_recording() else ():
            child = self._tracer.start_span(
                span_name, inside, attributes=details, start_time=arrived + _nanoseconds(start)
            )
            child.end(arrived + _nanoseconds(max(start, end)))
        span.end()
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Flushes the spans that are left."""
        self._provider.shutdown()


def _spans(parent: ParentRequest) -> Iterator[tuple[str, float, float, _Attributes]]:
    """The child spans: name, start, end and attributes. Times are in seconds from the call's arrival."""
    if parent.admitted_at is not None:
        yield "admit", 0, parent.admitted_at - parent.arrived_at, {}
    for summary in parent.summaries:
        yield from _spans_of_choice(summary)


def _spans_of_choice(summary: pb.Summary) -> Iterator[tuple[str, float, float, _Attributes]]:
    route, first_token = summary.route, summary.first_token_seconds
    if not first_token:
        return
    begun = max(first_token - route.prefill_seconds, 0)
    yield "queue", max(begun - route.queue_seconds, 0), begun, {}
    yield "prefill", begun, first_token, {"crossfeed.replica": route.prefill_replica}
    if route.kv_transfer_bytes:
        moved = {"crossfeed.bytes": route.kv_transfer_bytes}
        yield (
            "kv_transfer",
            first_token,
            min(first_token + route.kv_transfer_seconds, summary.total_seconds),
            moved,
        )
    yield "decode", first_token, summary.total_seconds, {"crossfeed.replica": route.decode_replica}


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
