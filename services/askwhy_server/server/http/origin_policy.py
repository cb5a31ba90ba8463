"""Keeps pages of other origins from calling the server through a user's browser."""

import ipaddress
import re

from askwhy.channel import is_loopback_host
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.http.errors import Forbidden
from askwhy_server.server.listener import split_address

_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?", re.ASCII)


class OriginPolicy:
    """Checks `Origin` against cross-origin requests, and `Host` against DNS rebinding.

    A rebinding page is its own origin, so only its host name reveals it. It has no credentials,
    so an authenticated server beyond loopback accepts any name.
    """

    def __init__(self, settings: ServerSettings, address: str) -> None:
        host = split_address(address)[0]
        self._allowed_hosts = {name.lower() for name in settings.allow_host}
        self._is_loopback = is_loopback_host(host)
        self._is_authenticated = bool(settings.credentials.token or settings.client_ca)

    def check_headers(self, host_header: str, origin: str | None) -> None:
        """Raise `Forbidden` unless `host_header` is allowed and `origin` is None or matches it."""
        host_header = host_header.lower()
        match = _HOST_HEADER.fullmatch(host_header)
        if not (match and self._is_host_allowed(match["ipv6"] or match["name"])):
            raise Forbidden("the Host header does not name this server; add it with --allow-host")
        # Either scheme is accepted, since a proxy may terminate TLS.
        own_origins = {f"{scheme}://{host_header}" for scheme in ("http", "https")}
        if origin is not None and origin.lower() not in own_origins:
            raise Forbidden("the Origin header differs from Host; other origins are not allowed")

    def _is_host_allowed(self, host: str) -> bool:
        if is_loopback_host(host) or host in self._allowed_hosts:
            return True
        return not self._is_loopback and (self._is_authenticated or _is_ip_address(host))


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
