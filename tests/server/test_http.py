"""The HTTP API against a real server: results, bad input, deadlines, overload and draining."""

import base64
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from google.protobuf import descriptor_pool
from google.protobuf.json_format import ParseDict
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy import Client
from askwhy.errors import Unavailable
from askwhy.v1.attack_pb2 import AttackReport
from askwhy.v1.attribution_pb2 import ExplainResponse
from askwhy.v1.model_pb2 import DescribeResponse, PredictResponse
from askwhy_server.attack.runner import AttackRunner
from askwhy_server.inference.config import DEFAULT_MODELS
from askwhy_server.server.http.bodies import MAX_BODY_BYTES, MAX_JSON_TOKENS
from tests.processes import ROOT, find_free_address, wait_until
from tests.server.http_client import (
    BODY,
    count_requests,
    open_connection,
    send_request,
    start_server,
)
from tests.tiny import PASSAGE, QUESTION, draw_image

STREAM = {"Accept": "application/x-ndjson"}


@pytest.fixture(scope="module")
def server():
    with start_server() as running_server:
        yield running_server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as grpc_client:
        yield grpc_client


@pytest.fixture
def block_file(tmp_path, monkeypatch):
    """While this file exists, `BlocksOnFile` blocks. It then creates the file's `.reached`."""
    monkeypatch.setenv("HOLD", str(tmp_path / "hold"))
    return tmp_path / "hold"


def test_every_operation_returns_the_same_message_as_grpc(server, client):
    question = "Who built <b>Zoë's</b> 🌉?"
    response = send_request(server.http_url, "/v1/explain", BODY | {"question": question})
    assert "baseline_probability" in response.json["explanation"]
    assert response.json["explanation"]["cached"] is False
    with start_server() as other_server, Client(other_server.address) as other_client:
        expected = other_client.explain(question, passage=PASSAGE)
    assert ParseDict(response.json, ExplainResponse()).explanation == expected

    body = {"context": BODY["context"], "queries": [{"question": QUESTION}]}
    response = ParseDict(send_request(server.http_url, "/v1/predict", body).json, PredictResponse())
    assert list(response.predictions) == [client.predict(QUESTION, passage=PASSAGE)]

    (model,) = send_request(server.http_url, "/v1/models").json["models"]
    assert ParseDict(model, DescribeResponse()) == client.describe()


def test_attack_is_one_report_or_a_stream_of_its_parts(server, client):
    client.explain(QUESTION, passage=PASSAGE)  # All three reports then have a cached explanation.
    body = BODY | {"attacks": ["prefix", "reduction"]}
    expected = client.attack(QUESTION, passage=PASSAGE, attacks=body["attacks"])
    response = send_request(server.http_url, "/v1/attack", body)
    assert ParseDict(response.json, AttackReport()) == expected
    merged = AttackReport()
    lines = send_request(server.http_url, "/v1/attack", body, STREAM).text.splitlines()
    for line in lines:
        merged.MergeFrom(ParseDict(json.loads(line), AttackReport()))
    assert (len(lines), merged) == (3, expected)


def test_failure_within_a_stream_is_its_last_line(monkeypatch):
    async def fail_after_first_part(self, request):
        yield AttackReport(metric="f1")
        raise Unavailable("planted")

    monkeypatch.setattr(AttackRunner, "run_attacks", fail_after_first_part)
    with start_server() as server:
        first, last = send_request(server.http_url, "/v1/attack", BODY, STREAM).text.splitlines()
        assert send_request(server.http_url, "/v1/attack", BODY).status == 503
    assert json.loads(first)["metric"] == "f1"
    assert json.loads(last) == {
        "failure": {"code": 14, "message": "planted", "type": "Unavailable"}
    }


def test_image_is_base64():
    body = {
        "question": "What color?",
        "context": {"image": base64.b64encode(draw_image()).decode()},
    }
    with start_server(model="tests.fault_models:Visual") as server:
        response = send_request(server.http_url, "/v1/explain", body)
    assert response.json["explanation"]["answer"] == "red"


def test_each_role_serves_what_it_can_reach():
    with (
        start_server("model") as model,
        start_server("attribution", upstreams={"m": model.address}) as attribution,
        start_server(
            "attack",
            attribution=attribution.address,
            upstreams={"m": model.address, "down": "unix:/nonexistent/socket"},
        ) as attack,
    ):
        body = BODY | {"model": "m"}
        statuses = [
            [
                send_request(server.http_url, path, body).status
                for path in ("/v1/explain", "/v1/attack")
            ]
            for server in (model, attribution, attack)
        ]
        models = send_request(attack.http_url, "/v1/models").json["models"]
    assert statuses == [[404, 404], [200, 404], [200, 200]]
    assert {item["model"]: bool(item["fingerprint"]) for item in models} == {
        "m": True,
        "down": False,
    }


def test_default_models_are_listed_without_loading_them():
    with start_server(model=None) as server:
        models = send_request(server.http_url, "/v1/models").json["models"]
    kinds = {
        kind: item["model"] for item in models for kind in ParseDict(item, DescribeResponse()).kinds
    }
    assert kinds == DEFAULT_MODELS


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_message"),
    [
        (b'{"question": ', 400, "Failed to load JSON.*line 1 column 14"),
        (b"", 400, "must be a JSON object"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"question": "\xff"}', 400, "not UTF-8"),
        (b'{"question": "a", "question": "b"}', 400, "duplicate key question"),
        (b'{"question": "\\ud800"}', 400, "surrogate"),
        (b'{"\\ud800": 1}', 400, "body is invalid"),
        (b'{"context":' + b"[" * 100_000, 400, "body is invalid"),
        (BODY | {"qestion": "Who?"}, 400, 'no field named "qestion"'),
        ({"context": {"pasage": ""}}, 400, 'no field named "pasage" at "ExplainRequest.context"'),
        (BODY | {"steps": "many"}, 400, "steps"),
        (BODY | {"traffic": "x" * 5_000}, 400, "traffic"),
        (BODY | {"tolerance": "NaN"}, 400, "tolerance must be"),
        ({"question": "Who?"}, 400, "context is missing"),
        (BODY | {"question": " "}, 400, "question is empty"),
        (BODY | {"model": "absent"}, 404, "no such model"),
        (BODY | {"question": "Who has memory?"}, 500, r"^internal error; see request \w+ in"),
        (b'{"a":[' + b"{}," * MAX_JSON_TOKENS, 413, "JSON keys and values"),
        (b'{"a":[' + b'"",' * MAX_JSON_TOKENS, 413, "JSON keys and values"),
        (b'{"a":"' + b'\\",' * MAX_JSON_TOKENS, 400, "Unterminated string"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_request_gets_a_status_and_its_cause(server, body, expected_status, expected_message):
    response = send_request(server.http_url, "/v1/explain", body)
    assert response.status == expected_status
    assert re.search(expected_message, response.json["message"])
    assert len(response.json["message"]) <= 1_000


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                ["passage", "table", "csv", "image", "documents", "items", "history", "digest"]
            ),
            values,
            max_size=2,
        )
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(
    st.sampled_from(["question", "context", "model", "answer", "tolerance", "traffic"]), JSON_VALUES
)
def test_arbitrary_field_value_never_causes_a_server_error(server, name, value):
    assert send_request(server.http_url, "/v1/explain", BODY | {name: value}).status < 500


def test_oversized_body_is_refused_by_its_declared_or_actual_length(server):
    declared = {"Content-Length": str(MAX_BODY_BYTES + 1)}
    chunks = (bytes(2**20) for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    for body, headers in ((b"", declared), (chunks, None)):
        response = send_request(server.http_url, "/v1/explain", body, headers)
        assert response.status == 413
        assert f"{MAX_BODY_BYTES:,} bytes" in response.json["message"]


def test_wrong_path_method_or_timeout_names_the_alternatives(server):
    response = send_request(server.http_url, "/explain", BODY)
    assert (response.status, "POST /v1/explain" in response.json["message"]) == (404, True)
    response = send_request(server.http_url, "/v1/explain")
    assert (response.status, response.headers["allow"]) == (405, "POST")
    for value in ("soon", "0", "nan", "inf"):
        response = send_request(server.http_url, "/v1/explain", BODY, {"X-Timeout-Seconds": value})
        assert (response.status, "x-timeout-seconds" in response.json["message"]) == (400, True)


def test_request_id_is_returned_and_both_transports_share_metrics(server, client):
    initial_count = count_requests(server, method="Explain", code="OK")
    response = send_request(server.http_url, "/v1/explain", BODY, {"X-Request-Id": "call-7"})
    client.explain(QUESTION, passage=PASSAGE)
    assert response.headers["x-request-id"] == "call-7"
    assert count_requests(server, method="Explain", code="OK") == initial_count + 2


def test_deadline_disconnect_and_overload(block_file):
    with start_server(model="tests.fault_models:BlocksOnFile", max_calls=1) as server:
        block_file.touch()
        try:
            with closing(open_connection(server.http_url)) as connection:
                connection.request("POST", "/v1/explain", json.dumps(BODY))
                wait_until(block_file.with_suffix(".reached").exists)
                response = send_request(server.http_url, "/v1/explain", BODY | {"question": "Why?"})
                assert (response.status, response.headers["retry-after"]) == (429, "1")
            for method in ("Explain", "Gradients"):
                wait_until(
                    lambda method=method: count_requests(server, method=method, code="CANCELLED")
                )
            response = send_request(
                server.http_url, "/v1/explain", BODY, {"X-Timeout-Seconds": "0.2"}
            )
            assert (response.status, response.json["type"]) == (504, "TimedOut")
            assert count_requests(server, method="Explain", code="DEADLINE_EXCEEDED") == 1
        finally:
            block_file.unlink()


def test_server_is_unavailable_while_starting_and_drains_on_sigterm(processes, block_file):
    url, marker = f"http://{find_free_address()}", block_file.with_suffix(".reached")
    block_file.touch()
    options = "--model", "tests.fault_models:BlocksOnFile", "--http", url.removeprefix("http://")
    server = processes.start_server("all", *options)
    wait_until(marker.exists)
    assert send_request(url, "/healthz").status == 503
    assert "starting" in send_request(url, "/v1/explain", BODY).json["message"]
    block_file.unlink()
    wait_until(lambda: send_request(url, "/healthz").status == 200)
    marker.unlink()
    block_file.touch()
    with ThreadPoolExecutor() as pool:
        active_call = pool.submit(send_request, url, "/v1/explain", BODY)
        wait_until(marker.exists)
        server.process.terminate()
        wait_until(lambda: send_request(url, "/healthz").status == 503)
        assert "shutting down" in send_request(url, "/v1/models").json["message"]
        block_file.unlink()
        assert active_call.result().status == 200
    assert server.process.wait() == 0
    log = server.log_path.read_text()
    assert all(json.loads(line)["event"] for line in log.splitlines())
    assert "Kell" not in log


def test_openapi_document_has_every_field_of_the_protos_with_its_comment(server):
    response = send_request(server.http_url, "/openapi.json")
    paths, schemas = response.json["paths"], response.json["components"]["schemas"]
    assert {path: [*methods] for path, methods in paths.items()} == {
        "/v1/explain": ["post"],
        "/v1/predict": ["post"],
        "/v1/attack": ["post"],
        "/v1/models": ["get"],
    }
    assert set(re.findall(r"#/components/schemas/(\w+)", response.text)) == schemas.keys()
    for name, schema in schemas.items():
        descriptor = descriptor_pool.Default().FindMessageTypeByName(f"askwhy.v1.{name}")
        assert [*schema["properties"]] == [field.name for field in descriptor.fields]
        assert all(item["description"] for item in (schema, *schema["properties"].values())), name
    assert schemas["Context"]["properties"]["image"]["contentEncoding"] == "base64"
    assert schemas["Explanation"]["properties"]["words"]["items"]["$ref"].endswith("/Word")
    assert "TRAFFIC_AUDIT" in schemas["ExplainRequest"]["properties"]["traffic"]["enum"]


def test_server_without_http_or_tracing_needs_none_of_their_libraries():
    code = """
import sys
sys.modules.update(dict.fromkeys(["starlette", "uvicorn", "opentelemetry"]))
import askwhy_server.cli.serve
from askwhy_server import local
with local("examples.sentence_picker:build") as client:
    print(client.predict("Who ran?", passage="Ivo sat. Mara ran.").answer)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "Mara ran.\n", result.stderr
