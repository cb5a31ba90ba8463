"""Opens gRPC channels with load balancing, retries, TLS and a bearer token."""

import ipaddress
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from askwhy.errors import InvalidInput
from askwhy.limits import MAX_MESSAGE_BYTES

StrPath = str | os.PathLike[str]
Metadata = tuple[tuple[str, str], ...]

# Every RPC is idempotent, so a call to an unavailable or draining replica is retried.
_SERVICE_CONFIG: dict[str, object] = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "methodConfig": [
        {
            "name": [{}],
            "retryPolicy": {
                "maxAttempts": 5,
                "initialBackoff": "0.05s",
                "maxBackoff": "0.5s",
                "backoffMultiplier": 2,
                "retryableStatusCodes": ["UNAVAILABLE"],
            },
        }
    ],
}
MESSAGE_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
_CHANNEL_OPTIONS = [
    *MESSAGE_OPTIONS,
    ("grpc.per_rpc_retry_buffer_size", MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    # Keepalive pings detect a replica whose host fails without closing its connections.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def read_file(path: StrPath, limit: int = MAX_MESSAGE_BYTES) -> bytes:
    """Return the bytes of `path`. Raise InvalidInput if it is unreadable or over `limit` bytes."""
    try:
        with Path(path).open("rb") as file:
            is_too_large = os.fstat(file.fileno()).st_size > limit
            data = b"" if is_too_large else file.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {os.fspath(path)[:200]!r}: {error.strerror}") from None
    if is_too_large or len(data) > limit:
        raise InvalidInput(f"{path} is larger than the limit of {limit:,} bytes")
    return data


@dataclass(frozen=True)
class Credentials:
    """A bearer token, and PEM files for TLS.

    Attributes:
        token: the bearer token sent with every call. Default: none.
        ca: the certificate authority that signed the server's certificate. Enables TLS.
        cert: this client's certificate, for mutual TLS. Requires `key`.
        key: the private key of `cert`.
        tls: enable TLS with the public certificate authorities. Default: False.
    """

    token: str | None = field(default=None, repr=False)
    ca: StrPath | None = None
    cert: StrPath | None = None
    key: StrPath | None = None
    tls: bool = False

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise InvalidInput("a TLS certificate and its key must be given together")
        if self.token is not None:
            token = self.token.strip()  # A secret created with `echo` ends in a newline.
            if not (token and token.isascii() and token.isprintable()):
                raise InvalidInput("the token must be printable ASCII and not empty")
            object.__setattr__(self, "token", token)

    @property
    def metadata(self) -> Metadata:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def load_tls_credentials(self) -> grpc.ChannelCredentials | None:
        """Read the PEM files and return gRPC's TLS credentials, or None if TLS is disabled."""
        if not (self.tls or self.ca or self.cert):
            return None
        paths = (self.ca, self.key, self.cert)
        return grpc.ssl_channel_credentials(*(read_file(path) if path else None for path in paths))


def is_loopback_host(host: str) -> bool:
    """Return whether `host`, a name or an IP address without a port, is a loopback host."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


def _is_local_target(address: str) -> bool:
    """Return whether the gRPC target `address`, such as "dns:///[::1]:50051", is on this host."""
    endpoint = re.sub(r"^(dns|ipv4|ipv6):", "", address).rpartition("/")[2].partition(",")[0]
    hosts = {host.strip("[]") for host in (endpoint, endpoint.rpartition(":")[0])}
    return address.startswith("unix") or any(
        is_loopback_host(host) or host in {"0.0.0.0", "::"} for host in hosts
    )


def _build_options(address: str, *, is_encrypted: bool) -> list[tuple[str, object]]:
    # Health checks route new calls away from draining or hung replicas. A Unix socket has a single
    # replica, and a draining process still needs it to complete its in-flight requests.
    is_unix_socket = address.startswith("unix:")
    health_config = {} if is_unix_socket else {"healthCheckConfig": {"serviceName": ""}}
    return [
        *_CHANNEL_OPTIONS,
        ("grpc.service_config", json.dumps(_SERVICE_CONFIG | health_config)),
        # gRPC applies https_proxy to every channel, and a proxy can read a plaintext one.
        ("grpc.enable_http_proxy", int(is_encrypted and not _is_local_target(address))),
    ]


def open_channel(address: str, credentials: Credentials) -> grpc.Channel:
    """Open a blocking channel to `address`, with TLS if `credentials` enables it."""
    if tls := credentials.load_tls_credentials():
        return grpc.secure_channel(address, tls, _build_options(address, is_encrypted=True))
    return grpc.insecure_channel(address, _build_options(address, is_encrypted=False))


def open_async_channel(address: str, credentials: Credentials) -> grpc.aio.Channel:
    """Open an asyncio channel to `address`, with TLS if `credentials` enables it."""
    if tls := credentials.load_tls_credentials():
        return grpc.aio.secure_channel(address, tls, _build_options(address, is_encrypted=True))
    return grpc.aio.insecure_channel(address, _build_options(address, is_encrypted=False))
