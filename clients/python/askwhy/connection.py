"""The channel and stubs of one address, reopened while that address is unreachable.

After a failed lookup, gRPC's DNS resolver backs off for up to 120 s, and neither a channel option
nor Python's API changes that. A headless Service has no record until a pod is ready, so calls
would keep failing long after that. A new channel resolves the name at once.
"""

import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import grpc

from askwhy.channel import Credentials, open_async_channel, open_channel
from askwhy.errors import ERROR_TYPE_KEY, InvalidInput, translate_rpc_errors
from askwhy.v1.attack_pb2_grpc import AttackServiceStub
from askwhy.v1.attribution_pb2_grpc import AttributionServiceStub
from askwhy.v1.model_pb2_grpc import ModelServiceStub

MIN_REOPEN_SECONDS = 2.0


class Stubs:
    """The stubs of all services on one blocking or asyncio `channel`."""

    def __init__(self, channel: Any) -> None:
        self.channel, self.open_time = channel, time.monotonic()
        self.active_call_count, self.is_unreachable = 0, False
        self.model: Any = ModelServiceStub(channel)
        self.attribution: Any = AttributionServiceStub(channel)
        self.attack: Any = AttackServiceStub(channel)


class _StubPool:
    """Holds the current `Stubs` last, after any replaced ones that still have active calls."""

    def __init__(self, open_new_channel: Callable[[], Any]) -> None:
        self._open_new_channel, self._lock = open_new_channel, threading.Lock()
        self._entries = [Stubs(open_new_channel())]

    def acquire_stubs(self) -> tuple[Stubs, list[Stubs]]:
        """Return the stubs for one call, and the idle replaced ones, for the caller to close."""
        with self._lock:
            if not self._entries:
                raise ValueError("the client is closed")
            latest = self._entries[-1]
            if latest.is_unreachable and time.monotonic() - latest.open_time >= MIN_REOPEN_SECONDS:
                with suppress(InvalidInput):  # The TLS files may have been deleted since.
                    self._entries.append(latest := Stubs(self._open_new_channel()))
            latest.active_call_count += 1
            idle = [entry for entry in self._entries if not entry.active_call_count]
            self._entries = [entry for entry in self._entries if entry.active_call_count]
            return latest, idle

    def release_stubs(self, stubs: Stubs, error: BaseException | None) -> None:
        with self._lock:
            stubs.active_call_count -= 1
            stubs.is_unreachable = _is_transport_failure(error)

    @contextmanager
    def release_on_exit(self, stubs: Stubs) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.release_stubs(stubs, error)
            raise
        self.release_stubs(stubs, None)

    def remove_all(self) -> list[Stubs]:
        with self._lock:
            entries, self._entries = self._entries, []
            return entries


def _is_transport_failure(error: BaseException | None) -> bool:
    """An UNAVAILABLE that a server sent has an error type in its trailing metadata."""
    if not (isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.UNAVAILABLE):
        return False
    trailing_metadata: Any = error.trailing_metadata() or ()
    return ERROR_TYPE_KEY not in dict(tuple(trailing_metadata))


class Connection:
    """A thread-safe, blocking connection to `address`."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self._address = address
        self._pool = _StubPool(lambda: open_channel(address, credentials))

    @contextmanager
    def use_stubs(self) -> Iterator[Stubs]:
        """Yield the stubs for one call, and convert its `grpc.RpcError` to an `AskwhyError`."""
        stubs = self._acquire_stubs()
        with translate_rpc_errors(self._address), self._pool.release_on_exit(stubs):
            yield stubs

    def start_call(self, start: Callable[[Stubs], Any]) -> Any:
        """Return the `grpc.Future` from `start(stubs)`, whose channel stays open until it ends."""
        stubs = self._acquire_stubs()
        future = start(stubs)
        future.add_done_callback(
            lambda call: self._pool.release_stubs(
                stubs, None if call.cancelled() else call.exception()
            )
        )
        return future

    def close(self) -> None:
        for stubs in self._pool.remove_all():
            stubs.channel.close()

    def _acquire_stubs(self) -> Stubs:
        stubs, idle = self._pool.acquire_stubs()
        for replaced in idle:
            replaced.channel.close()
        return stubs


class AsyncConnection:
    """The asyncio version of `Connection`. Create it in a running event loop."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self._address = address
        self._pool = _StubPool(lambda: open_async_channel(address, credentials))

    @asynccontextmanager
    async def use_stubs(self) -> AsyncIterator[Stubs]:
        stubs, idle = self._pool.acquire_stubs()
        with translate_rpc_errors(self._address), self._pool.release_on_exit(stubs):
            for replaced in idle:
                await replaced.channel.close()
            yield stubs

    async def close(self) -> None:
        for stubs in self._pool.remove_all():
            await stubs.channel.close()
