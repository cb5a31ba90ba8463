"""The HTTP port's token, TLS, and Host and Origin checks."""

import ssl
from contextlib import ExitStack
from unittest import mock

import pytest
import trustme

from askwhy import Credentials, InvalidInput
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.http import listener
from askwhy_server.server.http.errors import Forbidden
from askwhy_server.server.http.listener import HttpListener
from askwhy_server.server.http.origin_policy import OriginPolicy
from tests.server.http_client import BODY, count_requests, send_request, start_server

TOKEN = Credentials(token="sesame")
AUTHORIZATION = {"Authorization": "Bearer sesame"}
PUBLIC_PATHS = {"/healthz", "/", "/static", "/static/explanation.css"}


@pytest.fixture(scope="module")
def listener_spy():
    """Its arguments have the application of `server`, whose routes a test enumerates."""
    return mock.Mock(wraps=HttpListener)


@pytest.fixture(scope="module")
def server(listener_spy):
    with ExitStack() as stack:
        with mock.patch.object(listener, "HttpListener", listener_spy):
            settings = {"credentials": TOKEN, "allow_host": ("Askwhy.test",)}
            running_server = stack.enter_context(start_server(**settings))
        yield running_server


def test_every_route_except_health_and_the_page_requires_the_token(server, listener_spy):
    application = listener_spy.call_args.args[2]
    paths = {route.path for route in application.router.routes}
    assert paths > PUBLIC_PATHS | {"/v1/attack", "/openapi.json", "/ui/explain", "/ui/rows"}
    for path in (*paths - PUBLIC_PATHS, "/absent", "/v1/explain/"):
        for method in ("GET", "POST", "OPTIONS"):
            for headers in ({}, {"Authorization": "Bearer no"}, {"Authorization": "Bearer é"}):
                response = send_request(server.http_url, path, b"{", headers, method)
                assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer")
    assert send_request(server.http_url, "/v1/explain", BODY, AUTHORIZATION).status == 200
    assert send_request(server.http_url, "/healthz").json == {"status": "SERVING"}
    page = send_request(server.http_url, "/")
    assert (page.status, page.headers.get_content_type()) == (200, "text/html")
    policy = page.headers["content-security-policy"]
    assert "default-src 'self'" in policy and "trusted-types 'none'" in policy
    assert "unsafe" not in policy
    assert send_request(server.http_url, "/static/index.html").text == page.text


@pytest.mark.parametrize("path", ["/static/../app.py", "/static/%2e%2e/app.py"])
def test_static_route_serves_only_the_web_directory(server, path):
    assert send_request(server.http_url, path).status == 404


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "askwhy.test", "Origin": "https://askwhy.test"}, 200),
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "other.test:8080"}, 403),
        ({"Host": "other.test:8080", "Origin": "http://other.test:8080"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
    ],
)
def test_other_origin_or_host_is_forbidden_even_with_the_token(server, headers, expected_status):
    initial_count = count_requests(server, code="PERMISSION_DENIED")
    for path, body in (("/v1/explain", BODY), ("/", None)):
        response = send_request(server.http_url, path, body, headers | AUTHORIZATION)
        assert response.status == expected_status
        assert "access-control-allow-origin" not in response.headers
    if expected_status == 403:
        assert any(name in response.json["message"] for name in headers)
        assert count_requests(server, code="PERMISSION_DENIED") == initial_count + 2


def test_host_names_beyond_loopback_need_authentication_or_allow_host():
    OriginPolicy(ServerSettings(credentials=TOKEN), "[::]:1").check_headers("any.test", None)
    policy = OriginPolicy(ServerSettings(allow_host=("named.test",)), "[::]:1")
    for host in ("192.0.2.1:1", "[2001:db8::1]:1", "named.test:1"):
        policy.check_headers(host, None)
    with pytest.raises(Forbidden, match="--allow-host"):
        policy.check_headers("any.test", None)


def test_invalid_address_or_option_fails_at_startup(server):
    with pytest.raises(InvalidInput, match="without authentication"):
        HttpListener("0.0.0.0:1", ServerSettings(), None)
    for settings, expected_message in (
        ({"http": server.http_url.removeprefix("http://")}, "Address already in use"),
        ({"http": "8080"}, "expected HOST:PORT"),
        ({"allow_host": ("askwhy.test:80",)}, "without a port"),
    ):
        with pytest.raises(InvalidInput, match=expected_message), start_server(**settings):
            pass


def test_mutual_tls_uses_the_certificates_of_the_grpc_port(tmp_path):
    authority = trustme.CA()
    certificate, pem_path, ca_path = (
        authority.issue_cert("127.0.0.1"),
        tmp_path / "pem",
        tmp_path / "ca",
    )
    certificate.private_key_and_cert_chain_pem.write_to_path(pem_path)
    authority.cert_pem.write_to_path(ca_path)
    context = ssl.create_default_context(cafile=ca_path)
    credentials = Credentials(cert=pem_path, key=pem_path)
    with start_server(credentials=credentials, client_ca=ca_path) as server:
        assert server.http_url.startswith("https://")
        for ssl_context in (None, context):
            with pytest.raises(OSError):
                send_request(server.http_url, "/v1/models", ssl_context=ssl_context)
        certificate.configure_cert(context)
        assert send_request(server.http_url, "/v1/models", ssl_context=context).status == 200
