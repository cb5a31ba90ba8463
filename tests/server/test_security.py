import grpc
import pytest
import trustme
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from askwhy import Client, Credentials, InvalidInput, Unauthenticated, Unavailable
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.listener import load_tls_credentials
from askwhy_server.server.local import serve_in_background
from tests.processes import find_free_address, get_health_status, wait_until
from tests.tiny import PASSAGE, QUESTION

MODEL = ModelSettings("tests.fault_models:FaultFree")
TOKEN = Credentials(token="sesame\n")
INVALID_METADATA = [(), [("authorization", "Bearer no")], [("authorization", "sesame")]]


def start_server(role="all", **settings):
    model = {"model": MODEL} if role in {"all", "model"} else {}
    return serve_in_background(ServerSettings(role, listen="127.0.0.1:0", **model, **settings))


def explain(address, credentials):
    with Client(address, credentials=credentials) as client:
        return client.explain(QUESTION, passage=PASSAGE)


@pytest.fixture
def create_certificates(tmp_path):
    """Return a function that writes a CA, and a loopback certificate and key signed by it."""

    def create_files(name):
        authority, files = (
            trustme.CA(),
            [tmp_path / f"{name}.{extension}" for extension in ("ca", "crt", "key")],
        )
        certificate = authority.issue_cert("127.0.0.1")
        pems = authority.cert_pem, certificate.cert_chain_pems[0], certificate.private_key_pem
        for pem, file in zip(pems, files, strict=True):
            pem.write_to_path(file)
        return dict(zip(("ca", "cert", "key"), files, strict=True))

    return create_files


def test_every_method_except_health_requires_token():
    with (
        start_server("model", credentials=TOKEN) as model,
        start_server(
            "attribution", credentials=TOKEN, upstreams={"m": model.address}
        ) as attribution,
        start_server("attack", credentials=TOKEN, attribution=attribution.address) as attack,
    ):
        rejected_methods = set()
        for server in (model, attribution, attack):
            assert get_health_status(server.address) == "SERVING"
            with grpc.insecure_channel(server.address) as channel:
                for path in list_method_paths(channel):
                    for metadata in INVALID_METADATA:
                        with pytest.raises(grpc.RpcError) as error:
                            list(channel.stream_stream(path)(iter([b""]), metadata=metadata))
                        assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
                    rejected_methods.add(path.rpartition("/")[2])
        assert rejected_methods > {
            "Predict",
            "Gradients",
            "Explain",
            "ExplainBatch",
            "ServerReflectionInfo",
        }
        assert "Attack" in rejected_methods
        assert explain(attribution.address, TOKEN).answer
        with pytest.raises(Unauthenticated, match="ASKWHY_TOKEN"):
            explain(attribution.address, None)


def list_method_paths(channel):
    """Return the path of every method listed by server reflection, except the health methods."""
    reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    (response,) = reflect(iter([request]), metadata=TOKEN.metadata)
    names = {service.name for service in response.list_services_response.service}
    names.remove("grpc.health.v1.Health")
    services = map(descriptor_pool.Default().FindServiceByName, names)
    return [f"/{service.full_name}/{rpc.name}" for service in services for rpc in service.methods]


def test_mutual_tls_on_every_hop_and_redis_tls_with_password(create_certificates, processes):
    files, untrusted_files = create_certificates("trusted"), create_certificates("untrusted")
    cache = processes.start_redis(
        *("--port", 0, "--tls-port", "{port}", "--requirepass", "hush", "--tls-auth-clients", "no"),
        *("--tls-cert-file", files["cert"], "--tls-key-file", files["key"]),
    )
    url = f"rediss://:hush@127.0.0.1:{cache.port}?ssl_ca_certs={files['ca']}"
    tls_settings = {"credentials": Credentials(**files), "client_ca": files["ca"]}
    health_address = find_free_address()
    with (
        start_server("model", **tls_settings) as model,
        start_server(
            "attribution",
            upstreams={"m": model.address},
            redis=url,
            health=health_address,
            **tls_settings,
        ) as attribution,
        start_server("attack", attribution=attribution.address, **tls_settings) as attack,
    ):
        assert not explain(attribution.address, Credentials(**files)).cached
        wait_until(lambda: explain(attribution.address, Credentials(**files)).cached, 20)
        with Client(
            attribution.address, attack_address=attack.address, credentials=Credentials(**files)
        ) as client:
            assert client.attack(QUESTION, passage=PASSAGE, attacks=["reduction"])
        assert get_health_status(health_address) == "SERVING"
        for invalid_files in (
            {},
            {"ca": files["ca"]},
            untrusted_files | {"ca": files["ca"]},
            files | {"ca": untrusted_files["ca"]},
        ):
            with pytest.raises(Unavailable):
                explain(attribution.address, Credentials(**invalid_files))


def test_tls_with_token_needs_no_client_certificate(create_certificates):
    files = create_certificates("trusted")
    with start_server(credentials=Credentials(token="sesame", **files)) as server:
        assert explain(server.address, Credentials(token="sesame", ca=files["ca"])).answer


@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "some-host:1"])
def test_non_loopback_address_requires_authentication_or_opt_out(address, create_certificates):
    for settings in (
        ServerSettings(),
        ServerSettings(credentials=Credentials(**create_certificates("a"))),
    ):
        with pytest.raises(InvalidInput, match="without authentication"):
            load_tls_credentials(settings, address)
    for settings in (ServerSettings(credentials=TOKEN), ServerSettings(allow_unauthenticated=True)):
        assert load_tls_credentials(settings, address) is None


def test_binding_a_used_port_fails():
    with (
        start_server() as first,
        pytest.raises(InvalidInput, match="the port is in use"),
        serve_in_background(ServerSettings(model=MODEL, listen=first.address)),
    ):
        pass


def test_blank_token_is_rejected_and_secrets_are_not_in_repr():
    with pytest.raises(InvalidInput, match="not empty"):
        Credentials(token=" \n")
    assert "sesame" not in repr(ServerSettings(credentials=TOKEN, redis="redis://:sesame@x"))
