"""A `Cache` in Redis, shared by all replicas."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from redis import RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis, SSLConnection
from redis.asyncio.connection import URL_QUERY_ARGUMENT_PARSERS
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from askwhy.errors import InvalidInput
from askwhy_server.attribution.observer import AttributionObserver
from askwhy_server.logs import log

WAIT_SECONDS = 0.2
"""How long a request waits for a command, unless the URL sets `socket_timeout`."""
COOLDOWN_SECONDS = 3.0
# A new connection takes several round trips (TCP, TLS, HELLO, SELECT) before its first command.
_COMMAND_TIMEOUT_FACTOR = 15
_CHECKSUM_BYTES = 16
# redis-py accepts any other option, and then fails or returns `str` on each command.
_TEXT_OPTIONS = {"client_name", "password", "username"}
_SIZE_OPTIONS = {"max_connections", "socket_read_size"}


class RedisCache:
    """A command that fails or is late is a miss.

    A late command continues in the background, so that a slow handshake still yields a connection.
    No command is sent until it ends, or for `COOLDOWN_SECONDS` after a failure.
    """

    def __init__(self, url: str, ttl_seconds: int, observer: AttributionObserver) -> None:
        self._pool = _create_pool(url)
        self._redis = Redis.from_pool(self._pool)
        self._wait_seconds = self._pool.connection_kwargs.get("socket_timeout", WAIT_SECONDS)
        self._timeout_seconds = _COMMAND_TIMEOUT_FACTOR * self._wait_seconds
        self._ttl_seconds, self._observer = ttl_seconds, observer
        self._cooldown_end_time = 0.0
        self._tasks: set[asyncio.Task[Any]] = set()
        self._late_tasks: set[asyncio.Task[Any]] = set()

    async def connect(self) -> None:
        """Open the first connection. Raise `InvalidInput` if Redis rejects a URL option."""
        try:
            async with asyncio.timeout(self._timeout_seconds):
                connection = await self._pool.get_connection()  # type: ignore[no-untyped-call]
                await self._pool.release(connection)
        except ResponseError as error:
            raise InvalidInput(f"Redis rejected an option of --redis: {error}") from None
        except (RedisError, OSError) as error:
            log.warning("cache unavailable", type=type(error).__name__)

    async def get(self, key: str) -> bytes | None:
        payload: bytes | None = await self._execute_command(lambda: self._redis.get(key))
        if payload is None:
            return None
        if _add_checksum(key, value := payload[_CHECKSUM_BYTES:]) != payload:
            self._observer.record_cache_error()
            return None
        return value

    async def put(self, key: str, value: bytes) -> None:
        payload = _add_checksum(key, value)
        await self._execute_command(lambda: self._redis.set(key, payload, ex=self._ttl_seconds))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._redis.aclose()

    async def _execute_command(self, command: Callable[[], Awaitable[Any]]) -> Any:
        if self._late_tasks or time.monotonic() < self._cooldown_end_time:
            return None
        self._tasks.add(task := asyncio.create_task(self._run_command(command)))
        task.add_done_callback(self._tasks.discard)
        await asyncio.wait([task], timeout=self._wait_seconds)
        if not task.done():
            self._late_tasks.add(task)
            task.add_done_callback(self._late_tasks.discard)
        result = task.result() if task.done() else TimeoutError()
        if isinstance(result, Exception):
            self._observer.record_cache_error()
            log.warning("cache unavailable", type=type(result).__name__)
            return None
        return result

    async def _run_command(self, command: Callable[[], Awaitable[Any]]) -> Any:
        """Return the reply to `command`, or its exception."""
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await command()
        except Exception as error:
            if not isinstance(error, ResponseError):  # `ResponseError` concerns only one key.
                self._cooldown_end_time = time.monotonic() + COOLDOWN_SECONDS
            return error


def _create_pool(url: str) -> BlockingConnectionPool:
    """Validate `url` without connecting. No error message quotes it: it may contain a password."""
    try:
        parts = urlsplit(url)
        if parts.scheme not in {"redis", "rediss", "unix"}:
            raise ValueError
        _ = parts.port  # Raises ValueError for an invalid port.
    except ValueError:
        raise InvalidInput(
            "--redis must be a redis://, rediss:// or unix:// URL; percent-encode its password"
        ) from None
    for name, value in parse_qsl(parts.query):
        _check_option(name, value)
    retry = Retry(NoBackoff(), 1)  # Replaces a pooled connection that Redis has closed.
    try:
        pool = BlockingConnectionPool.from_url(url, max_connections=8, retry=retry)
        connection = pool.make_connection()  # type: ignore[no-untyped-call]
        if isinstance(connection, SSLConnection):
            connection.ssl_context.get()
    except (TypeError, ValueError, RedisError, OSError) as error:
        raise InvalidInput(f"an option of --redis is invalid: {error}") from None
    return pool


def _check_option(name: str, value: str) -> None:
    parser = URL_QUERY_ARGUMENT_PARSERS.get(name)
    if not (parser or name in _TEXT_OPTIONS or name.startswith("ssl_")):
        raise InvalidInput(f"--redis has the unsupported option {name[:40]!r}")
    try:
        if parser:
            parser(value)
        if (parser is float or name in _SIZE_OPTIONS) and not float(value) > 0:
            raise ValueError
    except (TypeError, ValueError):
        raise InvalidInput(f"--redis has an invalid value for the option {name!r}") from None


def _add_checksum(key: str, value: bytes) -> bytes:
    """Prefix `value` with a checksum, to detect a corrupt value or one from another `key`."""
    return hashlib.sha256(key.encode() + value).digest()[:_CHECKSUM_BYTES] + value
