"""The HTTP adapter of `RequestMiddleware`: headers in, status codes and JSON out."""

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from http import HTTPStatus

from google.protobuf.message import Message
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from askwhy.errors import AskwhyError, InvalidInput, TimedOut, Unavailable
from askwhy.limits import REQUEST_ID_HEADER
from askwhy_server.request_context import RequestContext
from askwhy_server.server.http.bodies import convert_message, read_message
from askwhy_server.server.http.errors import MethodNotAllowed, get_http_status
from askwhy_server.server.http.openapi import STREAM_MEDIA_TYPE, TIMEOUT_HEADER
from askwhy_server.server.http.operations import Operation
from askwhy_server.server.middleware import MAX_ERROR_LENGTH, RequestMiddleware

_ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"retry-after": "1"},
}


class Exchange:
    """One request and its response."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self.context = RequestContext.from_headers(self.request.headers, None)
        self._headers = {REQUEST_ID_HEADER: self.context.request_id, "cache-control": "no-store"}
        self._has_started = False

    @asynccontextmanager
    async def apply_middleware(
        self, middleware: RequestMiddleware, name: str
    ) -> AsyncIterator[None]:
        """Run the block as the call `name`, and send any failure as the response."""
        authorization = self.request.headers.get("authorization", "")
        try:
            with middleware.handle_request(name, self.context, authorization):
                try:
                    yield
                except ClientDisconnect:
                    raise asyncio.CancelledError from None
        except AskwhyError as error:
            await self.send_error(error)
        except asyncio.CancelledError:  # Nothing is sent to a client that has disconnected.
            await self.send_error(Unavailable("the server is shutting down"))

    def check_method(self, expected_method: str) -> None:
        if self.request.method != expected_method:
            self._headers["allow"] = expected_method
            raise MethodNotAllowed(f"this route takes {expected_method}")

    async def run_operation(self, operation: Operation) -> None:
        self.check_method(operation.http_method)
        is_streaming = STREAM_MEDIA_TYPE in self.request.headers.get("accept", "")
        merged, items = operation.response_type(), []
        async with self._enforce_deadline():
            message = operation.request_type()
            if operation.http_method == "POST":
                message = await read_message(self.request, operation.request_type)
            async with self._cancel_on_disconnect(), aclosing(operation.run(message)) as parts:
                async for part in parts:
                    if is_streaming:
                        await self._send_line(convert_message(part), is_last=False)
                    elif operation.list_key:
                        items.append(convert_message(part))
                    else:
                        merged.MergeFrom(part)
        if is_streaming:
            await self._send({"type": "http.response.body"})
        elif operation.list_key:
            await self.send_json({operation.list_key: items})
        else:
            await self.send_json(convert_message(merged))

    async def stream_lines[M: Message](
        self, request_type: type[M], run: Callable[[M], AsyncGenerator[Mapping[str, object], None]]
    ) -> None:
        """Parse the body as a `request_type`, and send each object of `run` as a JSON line."""
        self.check_method("POST")
        async with self._enforce_deadline():
            message = await read_message(self.request, request_type)
            async with self._cancel_on_disconnect(), aclosing(run(message)) as lines:
                async for line in lines:
                    await self._send_line(line, is_last=False)
        await self._send({"type": "http.response.body"})

    async def send_json(
        self, content: Mapping[str, object], status: HTTPStatus = HTTPStatus.OK
    ) -> None:
        body = _encode_line(content)
        self._headers["content-length"] = str(len(body))
        await self._start_response(status, "application/json")
        await self._send({"type": "http.response.body", "body": body})

    async def send_error(self, error: AskwhyError) -> None:
        failure = convert_message(error.to_failure())
        failure["message"] = failure["message"][:MAX_ERROR_LENGTH]
        if self._has_started:
            await self._send_line({"failure": failure}, is_last=True)
        else:
            status = get_http_status(error)
            self._headers |= _ERROR_HEADERS.get(status, {})
            await self.send_json(failure, status)

    async def _send_line(self, content: Mapping[str, object], is_last: bool) -> None:
        if not self._has_started:
            await self._start_response(HTTPStatus.OK, STREAM_MEDIA_TYPE)
        body = _encode_line(content)
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def _start_response(self, status: HTTPStatus, media_type: str) -> None:
        self._headers["content-type"] = media_type
        headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._has_started = True

    @asynccontextmanager
    async def _enforce_deadline(self) -> AsyncIterator[None]:
        seconds = _parse_timeout(self.request.headers.get(TIMEOUT_HEADER))
        if seconds is not None:
            self.context.deadline = time.monotonic() + seconds
        try:
            async with asyncio.timeout(seconds) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise TimedOut(f"the call exceeded its {TIMEOUT_HEADER} of {seconds:g}") from None

    @asynccontextmanager
    async def _cancel_on_disconnect(self) -> AsyncIterator[None]:
        """ASGI servers report a disconnect, but leave the handler running."""
        handler = asyncio.current_task()
        assert handler

        async def cancel_handler() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            handler.cancel()

        watcher = asyncio.create_task(cancel_handler())
        try:
            yield
        finally:
            watcher.cancel()


def _encode_line(content: Mapping[str, object]) -> bytes:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def _parse_timeout(header: str | None) -> float | None:
    if header is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise InvalidInput(f"{TIMEOUT_HEADER} must be a number above 0 and at most 1,000,000")
    return seconds
