"""One OpenTelemetry span for each call. Imported only if `is_tracing_requested()`.

A span has the method, the status code and the request id. It never has an error's message, which
may contain user text.
"""

import os
import sys

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from askwhy.errors import InvalidInput
from askwhy_server.request_context import RequestContext


class CallTracer:
    """Has its own provider, so an application that calls `local()` keeps its global one."""

    def __init__(self, role: str) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: f"askwhy-{role}"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        names = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or "otlp"
        for exporter in [_create_exporter(name.strip()) for name in names.split(",")]:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("askwhy")
        self._propagator = TraceContextTextMapPropagator()

    def start_span(self, method: str, context: RequestContext) -> Span:
        """Start a child of the caller's span, and make it the parent of `context`'s calls."""
        parent = self._propagator.extract(context.trace_headers)
        attributes = {"rpc.method": method, "askwhy.request_id": context.request_id}
        span = self._tracer.start_span(method, parent, SpanKind.SERVER, attributes)
        context.trace_headers = {}
        self._propagator.inject(context.trace_headers, set_span_in_context(span, parent))
        return span

    def end_span(self, span: Span, status: str) -> None:
        span.set_attribute("rpc.response.status_code", status)
        if status != "OK":
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Export the remaining spans. This blocks."""
        self._provider.shutdown()


def _create_exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter(
            out=sys.stderr, formatter=lambda span: f"{span.to_json(indent=None)}\n"
        )
    if name != "otlp":
        raise InvalidInput(f"OTEL_TRACES_EXPORTER must be otlp, console or none, not {name!r}")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter

        return grpc_exporter.OTLPSpanExporter()
    if protocol and protocol != "http/protobuf":
        raise InvalidInput(
            f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}"
        )
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter

    return http_exporter.OTLPSpanExporter()
