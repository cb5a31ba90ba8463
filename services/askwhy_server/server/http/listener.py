"""Runs Uvicorn on the server's event loop, with the gRPC port's authentication and TLS."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from askwhy.errors import InvalidInput
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.http.application import SECURITY_HEADERS
from askwhy_server.server.listener import (
    MAX_CONNECTION_AGE_SECONDS,
    check_authentication,
    split_address,
)


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave SIGTERM to `askwhy serve`, which drains both transports together."""
        yield


class HttpListener:
    """Binds on construction, so a port conflict precedes model loading.

    `self.url` has the assigned port if `address` requests port 0.
    """

    def __init__(self, address: str, settings: ServerSettings, application: ASGIApp) -> None:
        check_authentication(settings, address)
        credentials, client_ca = settings.credentials, settings.client_ca
        config = uvicorn.Config(
            application,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",  # `RequestMiddleware` writes the log, as JSON without user text.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=SECURITY_HEADERS,
            limit_connection_max_age=MAX_CONNECTION_AGE_SECONDS,
            timeout_graceful_shutdown=1,  # Requests have drained; this flushes their responses.
            ssl_certfile=credentials.cert,
            ssl_keyfile=credentials.key,
            ssl_ca_certs=client_ca,
            ssl_cert_reqs=ssl.CERT_REQUIRED if client_ca else ssl.CERT_NONE,
        )
        host, port = split_address(address)
        try:
            config.load()
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server(
                (host, port), family=family, reuse_port=settings.shares_ports
            )
        except OSError as error:
            raise InvalidInput(f"cannot serve HTTP on {address}: {error.strerror}") from None
        # Otherwise a response's body waits 40 ms for the acknowledgement of its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        authority = f"{address.rpartition(':')[0]}:{self._socket.getsockname()[1]}"
        self.url = f"{'https' if config.is_ssl else 'http'}://{authority}"
        self._server = _EmbeddedServer(config)
        self._task = asyncio.create_task(self._server.serve([self._socket]))

    async def close(self) -> None:
        self._server.should_exit = True
        await self._task
