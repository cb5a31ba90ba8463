"""Server settings. This module imports no heavy library, so that `askwhy --help` is fast."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal

from askwhy.channel import Credentials, StrPath
from askwhy.errors import InvalidInput
from askwhy_server.inference.config import ModelSettings

Role = Literal["all", "model", "attribution", "attack"]

DEFAULT_PORTS = {"all": 50051, "attribution": 50051, "model": 50052, "attack": 50053}


@dataclass(frozen=True)
class ServerSettings:
    """One field for each option of `askwhy serve`."""

    role: Role = "all"
    model: ModelSettings = field(default_factory=ModelSettings)
    listen: str | None = None
    http: str | None = None
    allow_host: tuple[str, ...] = ()
    health: str | None = None
    metrics: str | None = None
    redis: str | None = field(default=None, repr=False)
    cache_seconds: int = 86_400
    upstreams: dict[str, str] = field(default_factory=dict)
    attribution: str | None = None
    credentials: Credentials = field(default_factory=Credentials)
    client_ca: StrPath | None = None
    allow_unauthenticated: bool = False
    workers: int = 1
    max_calls: int = 128
    max_queued_rows: int = 8_192
    grace_seconds: float = 120
    stall_seconds: float = 300
    reveal_errors: bool = False
    """Send an unexpected exception's message to the caller. Only for an in-process caller."""

    @property
    def loads_model(self) -> bool:
        return self.role in {"all", "model"} and not self.upstreams

    @property
    def shares_ports(self) -> bool:
        return self.workers > 1

    def validate_role(self) -> None:
        """Raise `InvalidInput` if `role` would ignore an option that is set, or lacks one."""
        role = self.role
        self.model.validate_endpoint()
        if self.allow_host and not self.http:
            raise InvalidInput("--allow-host is for --http, which is not set")
        for host in self.allow_host:
            if not re.fullmatch(r"[\w.-]+", host, re.ASCII):
                raise InvalidInput(f"--allow-host takes a host name without a port, not {host!r}")
        if self.attribution and role != "attack":
            raise InvalidInput(f"--attribution is for `serve attack`, not `serve {role}`")
        if self.redis and role in {"model", "attack"}:
            raise InvalidInput(f"--redis is for `serve attribution`, not `serve {role}`")
        if self.upstreams and role == "model":
            raise InvalidInput("`serve model` calls no other server; remove --upstream")
        if self.model != ModelSettings() and not self.loads_model:
            raise InvalidInput(
                "this server loads no model; pass --model and its options to `serve model`, "
                "and that server's address to --upstream NAME=HOST:PORT"
            )
        if self.workers > 1 and self.loads_model:
            raise InvalidInput(
                "--workers is for a server that loads no model; run `serve model`, and "
                "`serve attribution --upstream NAME=HOST:PORT --workers N` in front of it"
            )
        if role == "attack" and not self.attribution:
            raise InvalidInput("set the attribution service's address with --attribution HOST:PORT")
        if role == "attribution" and not self.upstreams:
            raise InvalidInput("set each model server's address with --upstream NAME=HOST:PORT")


def is_tracing_requested() -> bool:
    """Return whether OpenTelemetry's standard variables select an exporter or an endpoint."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    endpoint_names = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    return bool(exporter) or any(map(os.environ.get, endpoint_names))
