"""Under default settings nothing leaves the machine, except the download of a named model."""

import hashlib
import json
import os
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

from askwhy import Credentials, Unavailable
from askwhy.channel import _is_local_target
from askwhy.client import Client
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests.processes import ASKWHY, ROOT
from tests.tiny import PASSAGE, QUESTION

LIBRARY_SWITCHES = (
    "ORT_DISABLE_TELEMETRY",
    "HF_HUB_DISABLE_TELEMETRY",
    "DISABLE_SAFETENSORS_CONVERSION",
)
# Exits before ONNX Runtime is imported, so that a missing fix sends nothing either.
IMPORT_PROBE = """
import os, sys

def report_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(report_import)
from askwhy_server import local

with local("model", backend="onnx"):
    pass
"""


def run_with_defaults(command, **variables):
    environment = {name: os.environ[name] for name in os.environ.keys() - LIBRARY_SWITCHES}
    return subprocess.run(
        command, env=environment | variables, cwd=ROOT, capture_output=True, text=True
    )


@contextmanager
def serve_in_thread(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture
def proxy():
    """A proxy's URL, and the first line of each request that it has refused."""
    request_lines = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            request_lines.append(self.rfile.readline().decode())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")

    with serve_in_thread(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)) as url:
        yield url, request_lines


def test_onnx_runtime_telemetry_is_off_before_its_import():
    assert run_with_defaults([sys.executable, "-c", IMPORT_PROBE]).stdout == "1\n"


def test_a_hub_model_with_only_bin_weights_is_refused_without_conversion(
    tiny_model, tmp_path, proxy
):
    files = {path.name: path.read_bytes() for path in Path(tiny_model("distilbert")).iterdir()}
    files["pytorch_model.bin"] = files.pop("model.safetensors")
    request_paths = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            request_paths.append(self.path)
            filename = self.path.rpartition("/")[2]
            body = files.get(filename, b"")
            if filename == "pickled":
                body = json.dumps({"id": "owner/pickled", "sha": "0" * 40}).encode()
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            if not body:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    proxy_url, proxied_requests = proxy
    with serve_in_thread(ThreadingHTTPServer(("127.0.0.1", 0), Hub)) as hub_url:
        result = run_with_defaults(
            [*ASKWHY, "explain", QUESTION, "--passage", PASSAGE, "--model", "owner/pickled"],
            HF_ENDPOINT=hub_url,
            HF_HOME=str(tmp_path),
            https_proxy=proxy_url,
        )
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("askwhy: owner/pickled has only pickled .bin")
    # The conversion looks for an earlier pull request, and then calls an HTTPS service.
    assert not [path for path in request_paths if "/discussions" in path or "/commits" in path]
    assert proxied_requests == []


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_loopback_channel_bypasses_the_proxy(is_encrypted, proxy, tmp_path, monkeypatch):
    proxy_url, proxied_requests = proxy
    monkeypatch.setenv("https_proxy", proxy_url)
    monkeypatch.setenv("no_proxy", "")
    credentials = Credentials()
    if is_encrypted:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(ca_path := tmp_path / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        certificate.write_to_path(key_path := tmp_path / "key.pem")
        credentials = Credentials(ca=ca_path, cert=key_path, key=key_path)
    model = ModelSettings("tests.fault_models:FaultFree")
    settings = ServerSettings("model", model, "127.0.0.1:0", credentials=credentials)
    with (
        serve_in_background(settings) as server,
        Client(server.address, credentials=credentials) as client,
    ):
        assert client.describe().model == model.model
    assert proxied_requests == []


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_only_an_encrypted_remote_channel_may_use_the_proxy(is_encrypted, monkeypatch):
    def record_options(*arguments):
        assert dict(arguments[-1])["grpc.enable_http_proxy"] == is_encrypted
        raise Unavailable("recorded")

    monkeypatch.setattr("grpc.secure_channel", record_options)
    monkeypatch.setattr("grpc.insecure_channel", record_options)
    with pytest.raises(Unavailable, match="recorded"):
        Client("askwhy.example:443", credentials=Credentials(tls=is_encrypted))


def test_local_targets_are_recognized_in_every_spelling():
    local_targets = ["localhost", "LOCALHOST.:1", "dns:///localhost:1", "dns:localhost:1", "::1"]
    local_targets += ["[::1]:1", "ipv4:127.0.0.2:1,127.0.0.3:1", "unix:/a/b", "0.0.0.0:1"]
    assert all(map(_is_local_target, local_targets))
    remote_targets = ["localhost.example:1", "dns://127.0.0.1/askwhy.example:1", "[2001:db8::1]:1"]
    assert not any(map(_is_local_target, remote_targets))
