"""`askwhy serve`"""

from pathlib import Path
from typing import Any, get_args

import click

from askwhy.errors import InvalidInput
from askwhy_server import logs
from askwhy_server.cli import options, output
from askwhy_server.cli.options import create_env_option
from askwhy_server.server.app import serve_until_signal
from askwhy_server.server.config import DEFAULT_PORTS, Role, ServerSettings
from askwhy_server.server.workers import supervise_workers

_COUNT = click.IntRange(1)
_SECONDS = click.FloatRange(0)
_LOG_LEVEL = click.Choice(["info", "warning", "error"], case_sensitive=False)


def _create_numeric_option(name: str, help: str, value_type: object) -> options.Decorator:
    """Declare an option whose default is that of the `ServerSettings` field of the same name."""
    default = getattr(ServerSettings, name.removeprefix("--").replace("-", "_"))
    return create_env_option(name, help, type=value_type, default=default)


@click.command()
@click.argument("role", type=click.Choice(get_args(Role)), default="all")
@create_env_option("--listen", "HOST:PORT. Default: 127.0.0.1:50051; model 50052; attack 50053.")
@create_env_option("--http", "HOST:PORT of the HTTP/JSON API and the web page. Default: none.")
@create_env_option(
    "--allow-host", "A further name that HTTP's Host header may have. Repeatable.", multiple=True
)
@create_env_option("--health", "HOST:PORT of an additional plaintext port, for health probes only.")
@create_env_option("--metrics", "HOST:PORT for Prometheus. Default: none.")
@create_env_option("--redis", "The cache's redis:// or rediss:// URL. Default: an in-memory cache.")
@_create_numeric_option("--cache-seconds", "Time to live of a cached explanation.", _COUNT)
@create_env_option(
    "--upstream", "NAME=HOST:PORT of a model server. Repeat it for each.", multiple=True
)
@create_env_option("--attribution", "HOST:PORT of the attribution service, for the attack service.")
@options.model_options
@options.credential_options
@create_env_option(
    "--tls-client-ca", "Require client certificates from this authority.", type=options.FILE
)
@create_env_option(
    "--allow-unauthenticated", "Listen beyond loopback without authentication.", is_flag=True
)
@_create_numeric_option("--workers", "Processes that share the ports, without a model.", _COUNT)
@_create_numeric_option("--max-calls", "Concurrent requests per model and traffic class.", _COUNT)
@_create_numeric_option("--max-queued-rows", "Rows that may wait for the device.", _COUNT)
@_create_numeric_option("--grace-seconds", "Timeout for active calls after SIGTERM.", _SECONDS)
@_create_numeric_option("--stall-seconds", "A longer batch sets health to NOT_SERVING.", _SECONDS)
@create_env_option(
    "--log-level", "Level of the JSON log on standard error.", type=_LOG_LEVEL, default="info"
)
@options.json_option
def serve(
    role: Role,
    listen: str | None,
    upstream: tuple[str, ...],
    tls_client_ca: Path | None,
    log_level: str,
    as_json: bool,
    **other_settings: Any,
) -> None:
    """Run one service, or all in one process. SIGTERM drains it."""
    logs.start_logging(log_level)
    settings = ServerSettings(
        role=role,
        listen=listen or f"127.0.0.1:{DEFAULT_PORTS[role]}",
        upstreams=_parse_upstreams(upstream),
        client_ca=tls_client_ca,
        **other_settings,
    )

    def print_addresses(address: str, http_url: str | None) -> None:
        if as_json:
            http_fields = {"http": http_url} if http_url else {}
            output.print_json({"role": settings.role, "address": address} | http_fields)

    if settings.workers > 1:
        supervise_workers(settings, log_level, print_addresses)
    else:
        serve_until_signal(
            settings, lambda server: print_addresses(server.address, server.http_url)
        )


def _parse_upstreams(pairs: tuple[str, ...]) -> dict[str, str]:
    addresses = {}
    for pair in pairs:
        name, _, address = pair.partition("=")
        if not (name and address):
            raise InvalidInput(f"--upstream {pair} does not match NAME=HOST:PORT")
        if name in addresses:
            raise InvalidInput(f"--upstream repeats the name {name}; use one DNS name for replicas")
        addresses[name] = address
    return addresses
