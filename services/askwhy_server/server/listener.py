"""Binds a gRPC server to an address, and enforces authentication on non-loopback addresses."""

from collections.abc import Sequence

import grpc

from askwhy.channel import MESSAGE_OPTIONS, is_loopback_host, read_file
from askwhy.errors import InvalidInput
from askwhy_server.server.config import ServerSettings

_SERVER_OPTIONS = [
    *MESSAGE_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
]
# Clients discover new replicas only when they reconnect. Active calls are not interrupted.
MAX_CONNECTION_AGE_SECONDS = 60
_TCP_SERVER_OPTIONS = [
    *_SERVER_OPTIONS,
    ("grpc.max_connection_age_ms", 1000 * MAX_CONNECTION_AGE_SECONDS),
]


def split_address(address: str) -> tuple[str, int]:
    """Parse "HOST:PORT", removing an IPv6 host's brackets."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InvalidInput(f"invalid address {address!r}; expected HOST:PORT")
    return host.strip("[]"), int(port)


def check_authentication(settings: ServerSettings, address: str) -> None:
    """Raise `InvalidInput` if `settings` would leave a public `address` open by accident."""
    credentials, client_ca = settings.credentials, settings.client_ca
    is_loopback = is_loopback_host(split_address(address)[0])
    if not (is_loopback or credentials.token or client_ca or settings.allow_unauthenticated):
        raise InvalidInput(
            f"refusing to listen on {address} without authentication; "
            "set --token, --tls-client-ca or --allow-unauthenticated"
        )
    if client_ca and not credentials.cert:
        raise InvalidInput("--tls-client-ca requires --tls-cert and --tls-key")


def load_tls_credentials(settings: ServerSettings, address: str) -> grpc.ServerCredentials | None:
    """Check authentication on `address`, and return its TLS credentials or None for plaintext."""
    check_authentication(settings, address)
    credentials, client_ca = settings.credentials, settings.client_ca
    if not (credentials.cert and credentials.key):
        return None
    return grpc.ssl_server_credentials(
        [(read_file(credentials.key), read_file(credentials.cert))],
        root_certificates=read_file(client_ca) if client_ca else None,
        require_client_auth=bool(client_ca),
    )


class Listener:
    """A gRPC server that binds on construction, so a port conflict precedes model loading.

    `self.address` has the assigned port if `address` requests port 0.
    """

    def __init__(
        self,
        address: str,
        interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
        tls: grpc.ServerCredentials | None = None,
        reuse_port: bool = False,
    ) -> None:
        is_unix_socket = address.startswith("unix:")
        host = "" if is_unix_socket else address.removesuffix(f":{split_address(address)[1]}")
        options = _SERVER_OPTIONS if is_unix_socket else _TCP_SERVER_OPTIONS
        # By gRPC's default, two unrelated servers would silently bind the same port.
        options = [*options, ("grpc.so_reuseport", int(reuse_port))]
        self.server = server = grpc.aio.server(interceptors=interceptors, options=options)
        try:
            port = (
                server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
            )
        except RuntimeError:
            causes = "the port is in use, the host is not a local interface"
            causes += " or the TLS files are invalid" if tls else " or the port is privileged"
            raise InvalidInput(f"cannot listen on {address}: {causes}") from None
        self.address = address if is_unix_socket else f"{host}:{port}"

    async def close(self) -> None:
        """Stop and free the server, even if a traceback still references this object."""
        await self.server.stop(0.2)  # Requests have drained; this flushes their responses.
        del self.server
