"""Spans as an OTLP collector on loopback receives them."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from askwhy import Client, InvalidInput
from askwhy_server.server.config import is_tracing_requested
from tests.server.http_client import BODY, send_request, start_server
from tests.tiny import PASSAGE

TRACE_ID, CALLER_SPAN_ID = "0123456789abcdef" * 2, "00000000000000aa"


@pytest.fixture(autouse=True)
def clear_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture(params=["http/protobuf", "grpc"])
def exported(request, monkeypatch):
    """One message that merges every export request which the collector has received."""
    merged = otlp.ExportTraceServiceRequest()

    class HttpHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            merged.MergeFromString(self.rfile.read(int(self.headers["content-length"])))
            self.send_response_only(200)
            self.end_headers()

    class GrpcServicer(otlp_grpc.TraceServiceServicer):
        def Export(self, export_request, _):
            merged.MergeFrom(export_request)
            return otlp.ExportTraceServiceResponse()

    if request.param == "grpc":
        collector = grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(GrpcServicer(), collector)
        port = collector.add_insecure_port("127.0.0.1:0")
        collector.start()
        request.addfinalizer(lambda: collector.stop(None))
    else:
        collector = HTTPServer(("127.0.0.1", 0), HttpHandler)
        port = collector.server_port
        threading.Thread(target=collector.serve_forever, args=[0.01]).start()
        request.addfinalizer(collector.server_close)
        request.addfinalizer(collector.shutdown)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", request.param)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    return merged


def list_spans(exported):
    """Return (service name, span) pairs."""
    return [
        (attribute.value.string_value, span)
        for group in exported.resource_spans
        for attribute in group.resource.attributes
        if attribute.key == "service.name"
        for scope in group.scope_spans
        for span in scope.spans
    ]


def test_one_trace_spans_the_three_services_without_user_text(exported):
    with (
        start_server("model") as model,
        start_server("attribution", upstreams={"m": model.address}) as attribution,
        start_server("attack", attribution=attribution.address) as attack,
    ):
        headers = {"traceparent": f"00-{TRACE_ID}-{CALLER_SPAN_ID}-01", "baggage": "user=secret"}
        body = BODY | {"attacks": ["prefix"]}
        assert send_request(attack.http_url, "/v1/attack", body, headers).status == 200
        assert send_request(attack.http_url, "/v1/explain", {"secret": 1}).status == 400
        assert send_request(attack.http_url, "/secret").status == 404
        with Client(attribution.address) as client:
            (error,) = client.explain_many([{"question": "Who has memory?", "passage": PASSAGE}])
    spans = list_spans(exported)
    labels = {span.span_id.hex(): f"{service} {span.name}" for service, span in spans}
    labels[CALLER_SPAN_ID] = "caller"

    def list_edges(selected_spans):
        return {
            (labels.get(s.parent_span_id.hex()), labels[s.span_id.hex()]) for s in selected_spans
        }

    assert list_edges(span for _, span in spans if span.trace_id.hex() == TRACE_ID) == {
        ("caller", "askwhy-attack Attack"),
        ("askwhy-attack Attack", "askwhy-attribution Describe"),
        ("askwhy-attack Attack", "askwhy-attribution Explain"),
        ("askwhy-attack Attack", "askwhy-attribution Predict"),
        ("askwhy-attribution Describe", "askwhy-model Describe"),
        ("askwhy-attribution Explain", "askwhy-model Describe"),
        ("askwhy-attribution Explain", "askwhy-model Predict"),
        ("askwhy-attribution Explain", "askwhy-model Gradients"),
        ("askwhy-attribution Predict", "askwhy-model Predict"),
    }
    assert list_edges(
        span for _, span in spans if span.status.code == span.status.STATUS_CODE_ERROR
    ) == {
        (None, "askwhy-attack Explain"),
        (None, "askwhy-attack Unknown"),
        ("askwhy-attribution ExplainBatch", "askwhy-attribution ExplainBatchItem"),
        ("askwhy-attribution ExplainBatchItem", "askwhy-model Predict"),
    }
    assert isinstance(error, Exception)
    payload = exported.SerializeToString()
    assert not [text for text in (b"secret", b"Kell", b"Mara", b"memory") if text in payload]


def test_console_exporter_honors_the_service_name_and_the_sampler(monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "named")
    with start_server("model") as server:
        send_request(server.http_url, "/v1/models", headers={"X-Request-Id": "call-7"})
        unsampled = {"traceparent": f"00-{TRACE_ID}-{CALLER_SPAN_ID}-00"}
        send_request(server.http_url, "/v1/models", headers=unsampled)
    (span,) = map(json.loads, capsys.readouterr().err.splitlines())
    assert span["resource"]["attributes"]["service.name"] == "named"
    assert span["attributes"] == {
        "rpc.method": "Describe",
        "rpc.response.status_code": "OK",
        "askwhy.request_id": "call-7",
    }


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"OTEL_SERVICE_NAME": "named", "OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "set"}, True),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, True),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "set", "OTEL_TRACES_EXPORTER": "none"}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "set", "OTEL_SDK_DISABLED": "True"}, False),
    ],
)
def test_tracing_is_off_unless_the_standard_variables_request_it(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert is_tracing_requested() is expected


def test_unknown_exporter_fails_at_startup(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    with pytest.raises(InvalidInput, match="OTEL_TRACES_EXPORTER"), start_server():
        pass
