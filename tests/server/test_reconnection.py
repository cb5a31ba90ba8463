"""Calls succeed as soon as a name resolves, and are routed by a replaced model's new kinds."""

import asyncio
import socketserver
import struct
import threading

import pytest

from askwhy import AsyncClient, Client, Credentials, InvalidInput, Unavailable
from askwhy.v1.model_pb2 import DescribeRequest, DescribeResponse
from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE, CONTEXT_KIND_PASSAGE, CONTEXT_KIND_TABLE
from askwhy_server.inference.config import ModelSettings
from askwhy_server.model_client.grpc_client import GrpcModelClient
from askwhy_server.model_client.router import ModelRouter
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests.processes import wait_until
from tests.tiny import PASSAGE, QUESTION

MODEL = "tests.fault_models:FaultFree"


class DnsHandler(socketserver.BaseRequestHandler):
    """Answers NXDOMAIN until `server.has_record`, and then 127.0.0.1 to every A query."""

    def handle(self):
        query, connection = self.request
        question = query[12 : query.index(b"\0", 12) + 5]
        has_answer = self.server.has_record and question.endswith(b"\0\1\0\1")
        flags = 0x8180 if self.server.has_record else 0x8183
        header = query[:2] + struct.pack("!5H", flags, 1, has_answer, 0, 0)
        record = struct.pack("!3HIH4B", 0xC00C, 1, 1, 0, 4, 127, 0, 0, 1) * has_answer
        connection.sendto(header + question + record, self.client_address)


@pytest.fixture(scope="module")
def server():
    settings = ServerSettings(model=ModelSettings(MODEL), listen="127.0.0.1:0")
    with serve_in_background(settings) as running_server:
        yield running_server


@pytest.fixture
def dns(server, monkeypatch):
    """A DNS server on loopback. `dns.target` is the address of `server` through it."""
    monkeypatch.setattr("askwhy.connection.MIN_REOPEN_SECONDS", 0)
    with socketserver.UDPServer(("127.0.0.1", 0), DnsHandler) as dns_server:
        dns_server.has_record, port = False, server.address.rpartition(":")[2]
        dns_server.target = f"dns://127.0.0.1:{dns_server.server_address[1]}/model.test:{port}"
        threading.Thread(target=dns_server.serve_forever, args=[0.01]).start()
        yield dns_server
        dns_server.shutdown()


@pytest.fixture(autouse=True)
def disable_retries(monkeypatch):
    """Without gRPC's retries, the second call is made during the resolver's first backoff."""
    monkeypatch.setattr("askwhy.channel._SERVICE_CONFIG", {})


def test_blocking_call_succeeds_once_the_name_resolves(dns):
    with Client(dns.target) as client:
        with pytest.raises(Unavailable):
            client.describe()
        dns.has_record = True
        assert client.describe().model == MODEL


def test_failed_watch_reopens_the_channel(dns, caplog):
    caplog.set_level("INFO", "askwhy")
    with Client(dns.target) as client:
        assert client.watch(QUESTION, passage=PASSAGE, sample=1)
        wait_until(lambda: "not explained" in caplog.text)
        dns.has_record = True
        assert client.describe().model == MODEL


def test_async_and_upstream_calls_succeed_once_the_name_resolves(dns):
    async def run_calls():
        upstream = GrpcModelClient(dns.target, Credentials())
        async with AsyncClient(dns.target) as client:
            for describe in (client.describe, lambda: upstream.describe(DescribeRequest())):
                dns.has_record = False
                with pytest.raises(Unavailable):
                    await describe()
                dns.has_record = True
                assert (await describe()).model == MODEL
        await upstream.aclose()

    asyncio.run(run_calls())


class ReplaceableModel:
    """A `ModelClient` of one context kind. It is unreachable while `kind` is None."""

    def __init__(self, kind):
        self.kind, self.call_count = kind, 0

    async def describe(self, request):
        self.call_count += 1
        if self.kind is None:
            raise Unavailable("unreachable")
        if request.kind not in {0, self.kind}:
            raise InvalidInput("unsupported kind")
        return DescribeResponse(kinds=[self.kind])


def select_model(router, kind):
    return asyncio.run(router.describe(DescribeRequest(kind=kind))).model


def test_router_follows_replaced_models_before_the_cached_kinds_expire():
    first, second = ReplaceableModel(CONTEXT_KIND_PASSAGE), ReplaceableModel(CONTEXT_KIND_IMAGE)
    router = ModelRouter({"first": first, "second": second})
    assert [select_model(router, CONTEXT_KIND_IMAGE) for _ in range(3)] == ["second"] * 3
    assert first.call_count == 1
    first.kind, second.kind = second.kind, first.kind
    assert select_model(router, CONTEXT_KIND_IMAGE) == "first"
    second.kind = CONTEXT_KIND_TABLE
    assert select_model(router, CONTEXT_KIND_TABLE) == "second"
    with pytest.raises(InvalidInput, match="none of this server's models supports passages"):
        select_model(router, CONTEXT_KIND_PASSAGE)


def test_cached_kinds_expire_and_an_unreachable_model_keeps_its_own(monkeypatch):
    monkeypatch.setattr("askwhy_server.model_client.router.KINDS_TTL_SECONDS", 0)
    first, second = ReplaceableModel(CONTEXT_KIND_PASSAGE), ReplaceableModel(CONTEXT_KIND_IMAGE)
    router = ModelRouter({"first": first, "second": second})
    assert select_model(router, CONTEXT_KIND_IMAGE) == "second"
    first.kind = None
    assert select_model(router, CONTEXT_KIND_IMAGE) == "second"
    with pytest.raises(Unavailable):
        select_model(router, CONTEXT_KIND_PASSAGE)
    first.kind = CONTEXT_KIND_IMAGE
    assert select_model(router, CONTEXT_KIND_IMAGE) == "first"
